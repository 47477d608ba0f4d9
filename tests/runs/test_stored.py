"""Folders that the releases wrote. Never regenerate them. Some of the earliest have no script.py."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same, checkpoint, column, contents, first_return, refusal, rows, train

from briskrl import command as cli
from briskrl import simulators
from briskrl.common.loading import HOME as ROOT
from briskrl.common.loading import load
from briskrl.policy.policy import Policy
from briskrl.runs import legacy, logs

pytestmark = pytest.mark.filterwarnings("ignore:.*stands in")

STORED = ROOT / "tests/stored"
FOLDERS = sorted(path.relative_to(STORED).as_posix() for path in STORED.glob("*/*"))
RESUMABLE = [name for name in FOLDERS if (STORED / name / "checkpoint.pt").exists()]
FORMAT_3 = [name for name in FOLDERS if name.startswith("5-format-3")]
FORMAT_2_RETURNS = {  # of the first evaluation episode, by that release's own `evaluate`
    "sac": -1146.2235,
    "td3": -1352.2668,
    "dqn": 82,
    "ppo": -864.0697,
    "ppo_lstm": -864.4268,
    "ppo_atari": 3,
    "dqn_atari": 3,
}


def stored(name):
    return Path(shutil.copytree(STORED / name, "old"))


def first_episode(name):
    """Its return, as the release that wrote the folder played it."""
    folder = STORED / name
    if name.startswith("2-format-2"):
        return FORMAT_2_RETURNS[folder.name.removesuffix("_mini")]
    evaluations = logs.evaluations(folder, "eval/return_mean")
    return evaluations[max(evaluations)]["eval/return_mean"] if evaluations else column(folder, "eval/return_mean")[-1]


@pytest.mark.parametrize("name", FOLDERS)
def test_a_stored_policy_acts_as_it_did_before_and_after_converting(name):
    before = contents(stored(name))
    cli.main(["convert", "old", "new"])
    for folder in ("old", "new"):
        assert first_return(Policy(folder)) == pytest.approx(first_episode(name), rel=1e-4)
    assert contents("old") == before and rows("new") == rows("old")


@pytest.mark.parametrize("name", FOLDERS)
@pytest.mark.quick("*1/sac", "*2/ppo_mini", "*snapshots/ppo_lstm", "*vector/sac_vector", "5-format-3/[ds]*")
def test_a_stored_run_exports(name, capsys):
    cli.main(["export", str(stored(name)), "--steps=5"])
    assert "acted as the policy does for 5 steps" in capsys.readouterr().out


def test_stored_runs_are_reported():
    for name in FOLDERS:
        shutil.copytree(STORED / name, Path("runs", name))
        Path("runs", name, "label.txt").write_text(name)
    cli.main(["evaluate", "runs/2-format-2", "--snapshots", "--episodes=1", "--jobs=1"])
    cli.main(["report", "runs", "--metric=eval/return_mean", "--band=none"])
    found = {run["label"]: run["final"] for run in json.loads(Path("results/report/summary.json").read_text())["runs"]}
    assert found == pytest.approx({name: first_episode(name) for name in FOLDERS}, rel=1e-3)


@pytest.mark.parametrize("name", [name for name in RESUMABLE if (STORED / name / "script.py").exists()])
def test_its_own_script_resumes_it_and_today_s_says_so(name, monkeypatch):
    for module in ("bench.envs", "briskrl.bench.envs"):  # where some of their env ids point
        monkeypatch.setitem(sys.modules, module, simulators)
    before = contents(stored(name))
    if name not in FORMAT_3:
        message = refusal(legacy.algorithm(logs.read_config(Path("old"))), "--resume", folder="old")
        assert "Use its script.py" in message and contents("old") == before
    train(load("old/script.py"), "old", "--resume", "--total-timesteps=72")
    assert checkpoint("old")["global_step"] == 72


@pytest.mark.parametrize("name", FORMAT_3)
def test_today_s_script_opens_and_resumes_format_3(name):
    script, before = Path(name).name, contents(stored(name))
    assert first_return(Policy("old", script=script)) == pytest.approx(first_episode(name), rel=1e-4)
    finished = train(script, "old", "--resume")
    assert_same(finished.state_dict(), checkpoint("old")["agent"])
    assert contents("old") == before
    returns = column("old", "charts/episodic_return")
    assert not returns or finished.recent_return == pytest.approx(np.mean(returns[-20:]))
    log = rows("old")
    train(script, "old", "--resume", "--total-timesteps=72")
    assert checkpoint("old")["global_step"] == 72 and rows("old")[: len(log)] == log


@pytest.mark.parametrize("name", [name for name in RESUMABLE if name not in FORMAT_3])
def test_a_converted_run_is_whole_and_resumes(name):
    old = checkpoint(stored(name))
    cli.main(["convert", "old", "new"])
    new = checkpoint("new")
    for part in old.keys() & {"obs_norm", "return_norm", "global_step"}:
        assert_same(new[part], old[part])
    numbers = [[x.flatten() for key, x in state["agent"].items() if not key.endswith(".t")] for state in (old, new)]
    assert_same(*[torch.cat(parts).sort().values for parts in numbers])
    if "replay" in old:
        rewards = (
            old["replay"]["rows"][:, -2 if "atari" in name else 0],
            new["replay"]["rows"][:, 2 * ("atari" in name)],
        )
        assert rewards[0].tolist()[-len(rewards[1]) :] == rewards[1].tolist() != []
    log = rows("new")
    train("new/script.py", "new", "--resume", "--total-timesteps=72")
    assert checkpoint("new")["global_step"] == 72 and rows("new")[: len(log)] == log


def test_converted_moments_follow_their_parameters():
    old = checkpoint(stored("2-format-2/ppo_lstm"))["agent"]
    cli.main(["convert", "old", "new"])
    before_it = sum(x.numel() for key, x in old.items() if key.startswith("memory."))
    assert checkpoint("new")["agent"]["optimizer.m"][0] == old["optimizer.m"][before_it] != 0  # log_std's


def test_a_converted_frame_replay_holds_the_same_stacks():
    stored("4-vector/dqn_atari_fast")
    cli.main(["convert", "old", "new"])
    batches = []
    for folder in ("old", "new"):
        run = Policy(folder).run
        env = run.make_env()
        spaces = (env.observation_space, env.action_space) if folder == "old" else (env.observation_space.shape,)
        replay = run.module.Replay(run.args, *spaces)
        replay.load_state_dict(checkpoint(folder)["replay"])
        replay.flush()
        torch.manual_seed(0)
        batches.append(np.hstack([x.reshape(64, -1) for x in replay.sample(64)]))
    assert np.array_equal(*batches)


def test_a_stored_study_file_s_names_are_today_s(capsys):
    Path("old.toml").write_text("""
        seeds = [1]
        envs = ["bench.envs:Cue-v0", "briskrl.bench.envs:BlindCartPole-v0"]
        methods = [{ label = "PPO", script = "ppo_mini" }]
    """)
    cli.main(["study", "old.toml", "--dry-run"])
    assert capsys.readouterr().out.count(".simulators:") == 2


@pytest.mark.parametrize("name", ["4-vector/sac_mini", "4-vector/ppo_vector"])
def test_a_run_without_a_checkpoint_is_sent_to_init_from(name):
    script = legacy.algorithm(config := logs.read_config(stored(name)))
    cli.main(["convert", "old", "new"])
    for folder in ("old", "new"):
        assert "only --init-from applies" in refusal(script, "--resume", folder=folder)
    flags = ["--hidden-sizes", *config["hidden_sizes"], "--total-timesteps=1", "--eval-episodes=0"]
    assert train(script, "run", *flags, "--init-from=new").args.init_from == "new"
