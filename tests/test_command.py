"""`copy`, and what the command says when it can't go on."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ALL, RECIPES, VECTOR

from bench.__main__ import main
from briskrl.common.loading import HOME as ROOT
from briskrl.common.loading import find


@pytest.mark.parametrize("words", ["nope", "check nope", "check dqn --modes nope", "report .", "peers --cases nope"])
def test_bad_commands_get_a_message(words):
    with pytest.raises(SystemExit, match="^error: "):
        main(words.split())


@pytest.mark.parametrize(("words", "module", "extra"), [("report .", "scipy", "bench"), ("export .", "onnx", "export")])
def test_a_missing_extra_is_named(words, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SystemExit, match=re.escape(f"pip install 'briskrl[{extra}]'")):
        main(words.split())


def test_a_copy_is_the_script_and_never_replaces_a_file(capsys):
    main(["copy", "ppo_vector"])
    assert Path("my_ppo_vector.py").read_bytes() == find("ppo_vector").read_bytes()
    assert capsys.readouterr().out.endswith("    python my_ppo_vector.py --compile\n")
    Path("link.py").symlink_to("nowhere.py")
    for name in ("my_ppo_vector.py", "link.py"):
        with pytest.raises(SystemExit, match="File exists"):
            main(["copy", "sac", name])
    assert Path("my_ppo_vector.py").read_bytes() == find("ppo_vector").read_bytes()


@pytest.mark.parametrize("words", ["droq redq", "DroQ,REDQ", "droq --recipe redq --recipe droq"])
def test_a_copy_has_each_recipe_and_prints_their_flags(words, capsys):
    main(["copy", "sac_fast.py", "my work/a.py", "--recipe", *words.split()])
    source = Path("my work/a.py").read_text()
    assert source.count("nn.Dropout(0.01)") == source.count("[pair].amin(0)") == 1
    command = "python 'my work/a.py' --compile --gradient-steps 20 --policy-frequency 20 --num-critics 10\n"
    assert capsys.readouterr().out.endswith(command)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sac a.py --recipe crossq redq", "crossq and redq clash"),
        ("dqn a.py --recipe rainbow muon", "noisy-dueling and muon clash"),
        ("td3 a.py --recipe crossq", "td3 has no recipe crossq. Choose from activation"),
        ("a2c a.py", "No script a2c. Choose from dqn"),
        ("sac torch.py", "hide a module"),
        ("sac a", "must end in .py"),
    ],
)
def test_a_copy_that_is_refused_writes_nothing(words, message):
    with pytest.raises(SystemExit, match=message):
        main(["copy", *words.split()])
    assert not [*Path().iterdir()]


def test_the_listing_and_the_manual_have_every_script_and_recipe(capsys):
    main(["copy"])
    assert {*ALL, *VECTOR, *RECIPES} <= {*re.findall(r"(?m)^\S+", capsys.readouterr().out)}
    assert sorted(re.findall(r"\| \[.*recipes/([\w-]+)\.diff", (ROOT / "docs/recipes.md").read_text())) == sorted(
        RECIPES
    )


def mine(old="3.5 * log_std", new="3.0 * log_std", encode=str.encode):
    Path("my_sac.py").write_bytes(encode(find("sac").read_text().replace(old, new)))


def test_a_recipe_applies_to_an_edited_copy_once_and_knows_its_earlier_ones():
    mine()
    main(["copy", "my_sac.py", "next.py", "--recipe", "droq"])
    main(["copy", "next.py", "last.py", "--recipe", "n-step"])
    source = Path("last.py").read_text()
    assert all(
        text in source for text in ("3.0 * log_std", "nn.Dropout(0.01)", "class NStep", "# Recipes: droq n-step\n")
    )
    for name, message in [("droq", "has the recipe droq already"), ("crossq", "crossq and droq clash")]:
        with pytest.raises(SystemExit, match=message):
            main(["copy", "last.py", "more.py", "--recipe", name])


def test_a_hunk_that_no_longer_fits_is_shown_and_nothing_is_written():
    mine("new_q = self.critics(", "new_q = 2 * self.critics(")
    with pytest.raises(SystemExit, match=r"(?s)hunk of redq fits no places.*\n\+ +new_q = .*mean\(0\)$"):
        main(["copy", "my_sac.py", "next.py", "--recipe", "redq"])
    assert [path.name for path in Path().iterdir()] == ["my_sac.py"]


@pytest.mark.parametrize(
    "encode",
    [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), lambda text: text.rstrip().encode()],
    ids=["plain", "Windows", "no last newline"],
)
def test_git_applies_the_diff_to_give_the_same_copy(encode, capsys):
    mine(encode=encode)
    main(["copy", "my_sac.py", "--recipe", "redq", "prioritised", "--diff"])
    subprocess.run(["git", "apply"], input=capsys.readouterr().out.encode(), check=True)
    patched = Path("my_sac.py").read_bytes()
    mine(encode=encode)
    main(["copy", "my_sac.py", "next.py", "--recipe", "redq", "prioritised"])
    assert Path("next.py").read_bytes() == patched and b"class Priorities" in patched


def test_a_user_s_recipe_is_a_patch_or_has_our_form(capsys):
    mine()
    Path("My idea.diff").write_bytes(
        subprocess.run(["diff", "-u", find("sac"), "my_sac.py"], capture_output=True).stdout
    )
    Path("bound.diff").write_text(
        "Flags: --gamma 0.9\r\n\r\n--- sac\r\n-        return mean, 3.5 * ...\r\n+        return mean, -log_std\r\n"
    )
    main(["copy", "sac_vector", "a.py", "--recipe", "My idea.diff", "schedule"])
    main(["copy", "sac", "b.py", "--recipe", "bound.diff"])
    assert "3.0 * log_std" in Path("a.py").read_text() and "return mean, -log_std\n" in Path("b.py").read_text()
    assert capsys.readouterr().out.endswith("python b.py --compile --gamma 0.9\n")
    with pytest.raises(SystemExit, match="bound.diff is for sac, and this script is a td3"):
        main(["copy", "td3", "c.py", "--recipe", "bound.diff"])
