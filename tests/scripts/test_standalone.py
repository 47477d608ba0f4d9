"""Each script stands alone, and the copies between scripts stay identical."""

import ast
import shutil
import subprocess
import sys
import tomllib

import pytest
from helpers import ALL, MINIS, VECTOR, checkpoint, launch, rows, toy, toy_updates

from bench import scripts, sync


def test_the_foot_is_identical():
    """After editing one, run python -m bench.sync SCRIPT."""
    assert sorted(ALL) == sorted(path.stem.removesuffix("_fast") for path in (scripts.ROOT / "algos").glob("*_fast.py"))
    assert len({scripts.find(name).read_text().split(scripts.FOOT)[1] for name in ALL}) == 1


def test_shared_definitions_are_the_same_text():
    assert sync.differences() == []


def test_sync_overwrites_nothing_until_it_is_told_the_source(tmp_path):
    for folder in ("algos", "bench"):
        shutil.copytree(scripts.ROOT / folder, folder)
    td3, sac = tmp_path / "algos/td3_fast.py", tmp_path / "algos/sac_fast.py"
    td3.write_text(td3.read_text() + "# an edit\n")

    def run(*words):
        return subprocess.run([sys.executable, "-m", "bench.sync", *words], capture_output=True, text=True, timeout=60)

    for words in ([], ["sac", "--check"]):
        result = run(*words)
        assert result.returncode == 1 and "the foot differs in td3_fast.py" in result.stderr
        assert td3.read_text().endswith("# an edit\n") and not sac.read_text().endswith("# an edit\n")
    assert run("td3").returncode == 0 and sac.read_text().endswith("# an edit\n")


def test_the_mini_s_normaliser_is_the_full_script_s_less_its_loader():
    mini, full = (sync.definition(scripts.find(name).read_text(), "Normalizer") for name in ("ppo_mini", "ppo"))
    assert full.startswith(mini)


@pytest.mark.parametrize("name", [*ALL, *MINIS, *VECTOR])
def test_no_script_hides_code_from_its_reader(name):
    assert not any(word in scripts.find(name).read_text() for word in ("exec(", "fmt:"))


@pytest.mark.parametrize("name", [*MINIS, *VECTOR])
def test_a_mini_declares_its_few_imports(name):
    source = scripts.find(name).read_text()
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    imported = {(getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in nodes}
    assert imported - sys.stdlib_module_names == {"torch", "gymnasium", "numpy", "tyro", "wandb", "threadpoolctl"}
    declared = tomllib.loads("\n".join(line[2:] for line in source.split("# ///")[1].splitlines()[1:]))["dependencies"]
    assert declared == tomllib.loads((scripts.ROOT / "pyproject.toml").read_text())["project"]["dependencies"][:6]


@pytest.mark.parametrize("name", ALL)
def test_inline_metadata_lists_the_project_s_dependencies(name):
    block = scripts.find(name).read_text().split("# ///")[1].splitlines()[1:]
    project = tomllib.loads((scripts.ROOT / "pyproject.toml").read_text())["project"]
    wanted = project["dependencies"] + project["optional-dependencies"]["atari"] * ("atari" in name)
    assert tomllib.loads("\n".join(line[2:] for line in block))["dependencies"] == wanted


@pytest.mark.parametrize("name", ALL)
@pytest.mark.quick("sac", "dqn_atari")
def test_a_renamed_lone_copy_trains_past_a_truncation(name, tmp_path):
    shutil.copy(scripts.find(name), "mine.py")
    env = "PongNoFrameskip-v4" if "atari" in name else "Acrobot-v1" if name == "dqn" else "Pendulum-v1"
    limit = "{'max_num_frames_per_episode': 100}" if "atari" in name else "{'max_episode_steps': 20}"
    result = launch("mine.py", *toy(name), f"--env-id={env}", f"--env-kwargs={limit}", env={"PYTHONPATH": ""})
    assert result.returncode == 0, result.stderr
    (folder,) = (tmp_path / "runs").glob(f"{env}__mine-eager__1__*")
    assert checkpoint(folder)["updates"] == toy_updates(name)
    assert rows(folder, "charts/episodic_length")[0]["charts/episodic_length"] <= 25
    assert "steps/s" in result.stdout and "greedy return" in result.stdout
