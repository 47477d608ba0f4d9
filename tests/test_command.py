"""The command, from a checkout and from a wheel."""

import ast
import graphlib
import importlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

from bench import FOLDERS, scripts
from bench import __main__ as cli


@pytest.mark.parametrize("words", ["nope", "check nope", "check dqn --modes nope", "report .", "peers --cases nope"])
def test_bad_commands_get_a_message(words):
    with pytest.raises(SystemExit, match="^error: "):
        cli.main(words.split())


@pytest.mark.parametrize(("words", "module", "extra"), [("report .", "scipy", "bench"), ("export .", "onnx", "export")])
def test_a_missing_extra_is_named(words, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SystemExit, match=re.escape(f"pip install 'briskrl[{extra}]'")):
        cli.main(words.split())


def test_a_tool_imports_by_its_short_name_too():
    for name, folder in FOLDERS.items():
        assert importlib.import_module(f"bench.{name}") is importlib.import_module(f"bench.{folder}.{name}")


def test_the_tools_have_no_import_cycle_and_the_folders_keep_apart():
    graph = {}
    for path in (scripts.ROOT / "bench").rglob("*.py"):
        parts = path.relative_to(scripts.ROOT / "bench").with_suffix("").parts
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if getattr(node, "level", 0)]
        bases = [(node, (*parts[: -node.level], *filter(None, [node.module]))) for node in nodes]
        graph[parts] = {found for node, base in bases for name in node.names for found in (base, (*base, name.name))}
    assert ("loading",) in graph["verify", "check"]
    graphlib.TopologicalSorter(graph).prepare()
    folders = {*FOLDERS.values()}
    crossing = {a for a in graph for b in graph[a] if b and b[0] in folders and b[0] != a[0]}
    assert crossing == {("verify", "gpu")}
    assert not any(("scripts",) in imported for imported in graph.values())


def test_the_documented_walk_runs_from_the_wheel(tmp_path):
    for name in ("algos", "bench"):
        shutil.copytree(scripts.ROOT / name, f"source/{name}")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(scripts.ROOT / name, "source")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", ".", "source"], check=True)
    subprocess.run([sys.executable, "-m", "venv", "venv"], check=True)  # with its own pip, as ours may have none
    install = ["install", "--no-deps", "--no-index", next(tmp_path.glob("*.whl"))]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(["venv/bin/python", "-m", "pip", *install], check=True, env=env)
    # Our libraries, but not our editable install, which lives in .pth files that a plain path doesn't run.
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree("source")

    page = (scripts.ROOT / "docs" / "your-project.md").read_text()
    page = page.replace("--seeds 1 2 3", "--seeds 1")  # for time
    _, *steps = re.findall(r"```(sh|python)\n(.*?)```", page, re.S)  # the first installs
    steps.append(("sh", "python -m briskrl.dqn_mini --compile --total-timesteps 200 --learning-starts 100"))
    steps.append(("sh", "python -m briskrl tuned dqn CartPole-v1"))
    (project := tmp_path / "project").mkdir()
    env["PATH"], output = f"{tmp_path / 'venv/bin'}{os.pathsep}{env['PATH']}", ""
    for language, code in steps:
        words = ["bash", "-ec", code] if language == "sh" else [tmp_path / "venv/bin/python", "-c", code]
        result = subprocess.run(words, cwd=project, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        output += result.stdout
    assert "weight_decay=0.01" in next(project.glob("study/**/script.py")).read_text()
    assert "12 saved steps: 0 evaluated, 12 to go" in output and "--gradient-steps=64" in output
    table = (project / "figure" / "table.tex").read_text()
    assert re.findall(r"rate=(\S+) & 1 &", table) == ["0.0003", "0.001"] and (project / "figure/steps.pdf").exists()
    assert float(re.search(r"^return (\S+)", output, re.M)[1]) > 50
    assert {path.name for path in project.iterdir()} == {
        "my_dqn.py",
        "results",
        "runs",
        "study",
        "figure",
        "policy.onnx",
    }
