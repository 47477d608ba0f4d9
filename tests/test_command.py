"""`copy`, and what the command says when it can't go on."""

import re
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
        ("dqn a.py --recipe n-step prioritised", "prioritised and n-step clash"),
        ("td3 a.py --recipe crossq", "td3 has no recipe crossq. Choose from between-episodes"),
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
    assert sorted(re.findall(r"recipes/([\w-]+)\.diff", (ROOT / "docs/recipes.md").read_text())) == sorted(RECIPES)
