"""evaluate plays snapshots and folders of runs, keeps what it finds, and picks the best."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import first_return, on, toy, train

from briskrl import command as cli
from briskrl.common.errors import UserError
from briskrl.policy.policy import Policy

PENDULUM = [*toy("td3"), *on("Pendulum-v1"), "--learning-rate=0.05", "--save-every=16"]


def kept(folder, metric="eval/return_mean"):
    rows = map(json.loads, Path(folder, "evaluations.jsonl").read_text().splitlines())
    return {row["global_step"]: row[metric] for row in rows if metric in row}


def test_snapshots_are_played_once_and_the_best_is_loaded_and_exported(capsys):
    for seed in "12":
        train("td3", f"study/{seed}", *PENDULUM, f"--seed={seed}")
    with pytest.raises(UserError, match="evaluate --snapshots"):
        Policy("study/1", step="best")
    words = ["evaluate", "study", "--snapshots", "--episodes=1"]
    cli.main([*words, "--jobs=2"])
    cli.main(words)
    out = capsys.readouterr().out
    assert "6 saved steps: 0 evaluated, 6 to go" in out and "6 evaluated, 0 to go" in out

    returns = {step: first_return(Policy("study/1", step=step)) for step in (16, 32, 48)}
    assert kept("study/1") == pytest.approx(returns) and len(set(returns.values())) == 3
    best = max(returns, key=returns.get)
    weights = Policy("study/1", step="best").run.agent.state_dict()
    torch.testing.assert_close(weights, torch.load(f"study/1/snapshots/{best}.pt")["agent"])
    cli.main(["export", "study/1", "--step=best", "--steps=2"])
    assert f"from step {best}." in capsys.readouterr().out
    with pytest.raises(SystemExit, match="Choose best, or from 16, 32, 48"):
        cli.main(["evaluate", "study/1", "--step=17"])

    cli.main(["report", "study", "--metric=eval/return_mean", "--out=figure"])
    runs = json.loads(Path("figure/summary.json").read_text())["runs"]
    assert runs[0]["steps"] == [16, 32, 48] and runs[0]["returns"] == pytest.approx(list(returns.values()), rel=1e-4)
    assert runs[1]["final"] == runs[1]["greedy"] == pytest.approx(kept("study/2")[48], rel=1e-4)


def test_another_env_is_kept_apart_and_one_that_does_not_fit_is_named():
    train("dqn", "run", *toy("dqn"))
    cli.main(["evaluate", "run", "--snapshots", "--episodes=1"])
    cli.main(["evaluate", "run", "--snapshots", "--episodes=1", '--env-kwargs={"n": 7}'])
    cli.main(["evaluate", "run", "--snapshots", "--episodes=1", "--env-id=toys:Uneven-v0"])
    names = ["eval", "eval-n=7", "eval-toys:Uneven-v0"]
    assert [kept("run", f"{name}/return_mean") for name in names] == [{48: 3}, {48: 7}, {48: 1}]
    with pytest.raises(SystemExit, match="in training, and is now"):
        cli.main(["evaluate", "run", "--env-id=CartPole-v1"])


def test_a_long_episode_is_cut_aloud_and_a_flag_lifts_the_cut(capsys):
    train("dqn", "run", *toy("dqn", n=10_001))
    cli.main(["evaluate", "run", "--episodes=1"])
    cli.main(["evaluate", "run", "--episodes=1", "--max-steps=20000"])
    cut, whole = capsys.readouterr().out.splitlines()[-2:]
    assert "return 10000 " in cut and "1 cut off at 10,000 steps" in cut
    assert "return 10001 " in whole and "cut" not in whole


def test_success_is_given_at_the_end_and_at_any_step(capsys):
    train("dqn", "run", *toy("dqn", "Informer", says="midway"))
    cli.main(["evaluate", "run"])
    assert "success rate 0.00 at the end, 1.00 at any step" in capsys.readouterr().out


def test_a_script_s_own_evaluations_feed_the_report():
    train("dqn", "run", *toy("dqn"), "--eval-every=16")
    cli.main(["report", "run", "--metric=eval/return_mean", "--out=figure"])
    (run,) = json.loads(Path("figure/summary.json").read_text())["runs"]
    assert (run["steps"], run["returns"]) == ([16, 32, 48], [3, 3, 3])


def test_a_broken_run_does_not_stop_the_others():
    for name in "ab":
        train("dqn", f"study/{name}", *toy("dqn"))
    Path("study/a/weights.pt").write_bytes(b"")
    with pytest.raises(SystemExit, match="a/weights.pt is cut off"):
        cli.main(["evaluate", "study", "--snapshots"])
    assert kept("study/b") == {48: 3}


def test_snapshots_that_a_resume_has_trained_again_are_played_again(capsys):
    train("td3", "run", *PENDULUM, "--total-timesteps=16")
    shutil.copy("run/checkpoint.pt", "early.pt")
    train("td3", "run", "--resume", "--total-timesteps=24")
    train("td3", "run", "--resume", "--total-timesteps=48")
    words = ["evaluate", "run", "--snapshots", "--episodes=1", "--jobs=1"]
    cli.main(words)
    stale = kept("run")[32]
    shutil.copy("early.pt", "run/checkpoint.pt")  # as after a kill
    train("td3", "run", "--resume")
    with pytest.raises(UserError, match="aren't evaluated"):
        Policy("run", step="best")
    cli.main(words)
    assert kept("run")[32] == pytest.approx(first_return(Policy("run", step=32))) != stale
    assert "3 saved steps: 1 evaluated, 2 to go" in capsys.readouterr().out
