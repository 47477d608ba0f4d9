"""Each script stands alone, and the copies between scripts stay identical."""

import ast
import collections
import io
import shutil
import sys
import tokenize
import tomllib

import pytest
from helpers import ALL, VECTOR, checkpoint, launch

from bench import sync
from briskrl.common import loading
from briskrl.common.loading import HOME as ROOT
from briskrl.common.loading import find

MOST_TOKENS = {"sac": 11_400, "td3": 11_100, "dqn": 10_900, "ppo": 13_000, "ppo_vector": 14_900, "sac_vector": 14_700}
MOST_TOKENS |= {"dqn_atari": 13_300, "ppo_atari": 14_500, "ppo_lstm": 13_800}


def tokens_by_line(source):
    """Names, numbers, strings and operators. Comments and docstrings are free, and an f-string is one token."""
    nodes = list(ast.walk(ast.parse(source)))
    prose = [node for node in nodes if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)]
    free = {line for node in prose for line in range(node.lineno, node.end_lineno + 1)}
    counts, depth = collections.Counter(), 0
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        kind = tokenize.tok_name[token.type]
        counted = kind in ("NAME", "NUMBER", "STRING", "OP", "FSTRING_START") and not depth
        counts[token.start[0]] += counted and token.start[0] not in free
        depth += (kind == "FSTRING_START") - (kind == "FSTRING_END")
    return +counts


@pytest.mark.parametrize("name", [*ALL, *VECTOR])
def test_a_script_is_neither_long_nor_packed(name):
    source = find(name).read_text()
    counts = tokens_by_line(source)
    assert counts.total() <= MOST_TOKENS[name]
    assert round(counts.total() / len(counts), 1) <= 11 and sum(count > 30 for count in counts.values()) <= 3
    classes = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
    assert max(node.end_lineno - node.lineno + 1 for node in classes) <= 125


def test_shared_text_is_the_same():
    """After editing one copy, run python -m bench.sync SCRIPT."""
    assert sorted(map(find, sync.ALL.split())) == sorted((ROOT / "algos").glob("[a-z]*.py"))
    assert sync.differences() == []


def test_sync_names_a_copy_that_differs_and_spreads_the_one_that_it_is_given(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "ALGOS", shutil.copytree(ROOT / "algos", tmp_path / "algos"))
    find("td3").write_text(find("td3").read_text() + "# an edit\n")
    assert sync.differences() == ["the run differs in td3_fast.py"]
    sync.main("td3")
    assert find("sac_vector").read_text().endswith("# an edit\n")


@pytest.mark.parametrize("name", [*ALL, *VECTOR])
def test_a_script_needs_only_what_it_declares(name):
    source = find(name).read_text()
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    imported = {(getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in nodes}
    assert imported - sys.stdlib_module_names - {"ale_py"} == {
        "torch",
        "gymnasium",
        "numpy",
        "tyro",
        "wandb",
        "filelock",
    }
    declared = tomllib.loads("\n".join(line[2:] for line in source.split("# ///")[1].splitlines()[1:]))["dependencies"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert declared == project["dependencies"][:6] + project["optional-dependencies"]["atari"] * ("atari" in name)


@pytest.mark.parametrize("name", [*ALL, *VECTOR])
@pytest.mark.quick("sac", "ppo_vector")
def test_a_renamed_lone_copy_trains(name, tmp_path):
    shutil.copy(find(name), "mine.py")
    flags = ["--total-timesteps=64", "--eval-max-steps=5", *["--buffer-size=99"] * ("ppo" not in name)]
    result = launch("mine.py", *flags, env={"PYTHONPATH": "", "PYTHONPROFILEIMPORTTIME": "1"})
    (folder,) = (tmp_path / "runs").glob("*__mine__1__*")
    assert checkpoint(folder)["global_step"] >= 64 and "greedy return" in result.stdout
    assert "gymnasium" in result.stderr and "wandb" not in result.stderr  # which only --track imports
