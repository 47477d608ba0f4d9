"""Format 2 run folders and the minis', from commit 6bc6fd1, some less their script.py. Never regenerate them."""

import shutil

import pytest
import torch
from helpers import ALL, MINIS, assert_same, checkpoint, rows, train

from bench import __main__ as cli
from bench import evaluate, scripts
from bench.policy import Policy

pytestmark = pytest.mark.filterwarnings("ignore:.*(stands in|has changed since)")

RETURNS = {  # of the first evaluation episode, by that commit's own `evaluate`
    "sac": -1146.2235,
    "td3": -1352.2668,
    "dqn": 82,
    "ppo": -864.0697,
    "ppo_lstm": -864.4268,
    "ppo_atari": 3,
    "dqn_atari": 3,
}


def released(name, folder):
    return shutil.copytree(scripts.ROOT / "tests" / "format-2" / name, folder / name)


@pytest.mark.parametrize("name", ALL)
def test_a_format_2_folder_opens_whole_and_resumes(name, tmp_path):
    folder = released(name, tmp_path)
    old, log = checkpoint(folder), rows(folder)
    module = scripts.load(name)
    module.Run.steps = lambda run: run.save() or []  # load everything, and write it back
    train(module, folder, "--resume")
    for part in old.keys() - {"wall_time", "random", "log_bytes"}:
        assert_same(checkpoint(folder)[part], old[part])
    train(name, folder, "--resume", "--total-timesteps=72")
    assert checkpoint(folder)["updates"] == (24 if "ppo" in name else 30)
    assert rows(folder)[: len(log)] == log


@pytest.mark.parametrize("name", [*ALL, *MINIS])
def test_a_released_policy_acts_as_it_did_in_its_own_script_and_in_today_s(name, tmp_path):
    folder = released(name, tmp_path)
    for script in (None, name):
        ((total, _),) = evaluate.play(Policy(folder, script=script), 1)
        assert total == pytest.approx(RETURNS[name.removesuffix("_mini")], rel=1e-4)


@pytest.mark.parametrize("name", ["sac_mini", "ppo_mini"])
def test_a_released_mini_exports_and_starts_a_full_run(name, tmp_path, capsys):
    folder = released(name, tmp_path)
    cli.main(["export", name, "--steps=5"])
    assert "acted as the policy does" in capsys.readouterr().out
    module = scripts.load(name.removesuffix("_mini"))
    module.Run.steps = lambda run: []
    agent = train(module, "new", f"--init-from={folder}", "--env-id=Pendulum-v1", "--hidden-sizes=8")
    weights = torch.load(folder / "weights.pt")["agent"]
    assert_same(agent.actor.net[0].weight.data, next(x for key, x in weights.items() if key.endswith("0.weight")))


def test_released_runs_are_reported(tmp_path, capsys):
    for name in ("dqn", "dqn_mini"):
        released(name, tmp_path / "runs")
    cli.main(["evaluate", "runs", "--snapshots", "--episodes=1", "--jobs=1"])
    cli.main(["report", "runs", "--metric=eval/return_mean"])
    lines = [line.split("|") for line in capsys.readouterr().out.splitlines() if line.startswith("| CartPole")]
    assert [(line[2].strip(), line[4].strip()) for line in lines] == [
        ("dqn_fast eager", "82"),
        ("dqn_mini eager", "82"),
    ]
