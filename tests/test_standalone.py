"""Each script stands alone, and the copies between scripts stay identical."""

import ast
import shutil
import subprocess
import sys
import tomllib

import pytest
from helpers import ALL, checkpoint, launch, rows, toy

from bench import scripts

SHARED = {  # definitions above the foot, and the scripts that share them
    "polyak mlp": "sac td3 dqn dqn_atari",
    "Batch Replay": "sac td3 dqn",
    "QNetwork make_env": "sac td3",
    "pick epsilon_at": "dqn dqn_atari",
    "Categorical Gaussian gae discounted Normalizer linear": "ppo ppo_atari ppo_lstm",
    "Actor Critic mlp make_env": "ppo ppo_lstm",
    "Encoder AtariRules atari_settings make_envs": "ppo_atari dqn_atari",
}


def test_the_foot_is_identical():
    """After editing one, run python -m bench.sync SCRIPT."""
    assert sorted(ALL) == sorted(path.stem.removesuffix("_fast") for path in (scripts.ROOT / "algos").glob("*_fast.py"))
    assert len({scripts.find(name).read_text().split(scripts.FOOT)[1] for name in ALL}) == 1


@pytest.mark.parametrize("definitions", SHARED)
def test_shared_definitions_are_identical(definitions):
    copies = set()
    for name in SHARED[definitions].split():
        nodes = {getattr(node, "name", ""): node for node in ast.parse(scripts.find(name).read_text()).body}
        copies.add(tuple(ast.unparse(nodes[definition]) for definition in definitions.split()))
    assert len(copies) == 1


@pytest.mark.parametrize("name", ALL)
def test_inline_metadata_lists_the_project_s_dependencies(name):
    block = scripts.find(name).read_text().split("# ///")[1].splitlines()[1:]
    project = tomllib.loads((scripts.ROOT / "pyproject.toml").read_text())["project"]
    wanted = project["dependencies"] + project["optional-dependencies"]["atari"] * ("atari" in name)
    assert tomllib.loads("\n".join(line[2:] for line in block))["dependencies"] == wanted


@pytest.mark.parametrize("name", ALL)
def test_a_renamed_lone_copy_trains_past_a_truncation(name, tmp_path):
    shutil.copy(scripts.find(name), "mine.py")
    env = "PongNoFrameskip-v4" if "atari" in name else "Acrobot-v1" if name == "dqn" else "Pendulum-v1"
    limit = "{'max_num_frames_per_episode': 100}" if "atari" in name else "{'max_episode_steps': 20}"
    result = launch("mine.py", *toy(name), f"--env-id={env}", f"--env-kwargs={limit}", env={"PYTHONPATH": ""})
    assert result.returncode == 0, result.stderr
    (folder,) = (tmp_path / "runs").glob(f"{env}__mine-eager__1__*")
    assert checkpoint(folder)["updates"] > 0
    assert rows(folder, "charts/episodic_return")
    assert "steps/s" in result.stdout and "greedy return" in result.stdout


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    shutil.copytree(scripts.ROOT / "algos", "source/algos")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(scripts.ROOT / name, "source")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", ".", "source"], check=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), ".", "zip")
    flags = [*toy("sac"), "--env-id=Pendulum-v1", "--env-kwargs={}", "--run-dir=run"]
    subprocess.run([sys.executable, "-m", "briskrl.sac_fast", *flags], check=True)
    assert checkpoint(tmp_path / "run")["updates"] > 0
    assert {path.stem for path in tmp_path.glob("briskrl/*_fast.py")} == {f"{name}_fast" for name in ALL}
