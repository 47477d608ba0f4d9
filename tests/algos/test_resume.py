"""Stopping, resuming and fine-tuning lose nothing."""

import errno
import signal
import subprocess
import time
from pathlib import Path

import filelock
import pytest
import torch
from helpers import (
    ALL,
    VECTOR,
    assert_same,
    at,
    checkpoint,
    column,
    command,
    contents,
    on,
    refusal,
    rewritten,
    rows,
    small,
    toy,
    train,
    wait_for,
)

from tools.common.loading import find, load


@pytest.mark.parametrize("name", [*ALL, *VECTOR])
def test_a_resume_restores_every_part_and_goes_on(name):
    train(name, "run", *small(name), *["--norm-reward"] * ("ppo" in name))
    before, log = checkpoint("run"), rows("run")
    module, restored = load(name), {}
    start = module.Run.start
    module.Run.start = lambda run, *inputs, **parts: start(run, *inputs, **parts) or restored.update(checkpoint("run"))
    train(module, "run", "--resume", "--total-timesteps=144")
    assert_same(*[{key: x for key, x in state.items() if key != "run"} for state in (restored, before)])
    assert restored["run"][:2] == before["run"][:2] and restored["run"][2] > before["run"][2]
    assert checkpoint("run")["global_step"] == 144 and rows("run")[: len(log)] == log


def test_no_false_transition_joins_the_parts():
    train("dqn", "run", *toy("dqn"), "--total-timesteps=20")
    train("dqn", "run", "--resume", "--total-timesteps=24")
    assert checkpoint("run")["replay"]["rows"][18:, [0, -2]].tolist() == [
        [0, 1],
        [1, 2],
        [0, 1],
        [1, 2],
        [2, 3],
        [0, 1],
    ]


def test_extending_a_run_never_raises_epsilon():
    train("dqn", "run", *toy("dqn"), "--log-every=12")
    for total in (480, 960):
        train("dqn", "run", "--resume", f"--total-timesteps={total}")
    assert column("run", "charts/epsilon")[2:] == pytest.approx([0.05] * 78)


@pytest.mark.parametrize(
    ("name", "said"), [("ppo", "from 6.25e-05 to 0.000167"), ("ppo_vector", "from 0.003 to 0.0015")]
)
def test_extending_ppo_says_how_its_rate_moves(name, said, capsys):
    train(name, "run", *small(name))
    train(name, "run", "--resume", "--total-timesteps=144")
    assert said in capsys.readouterr().out


def test_a_finished_run_stays_as_it_is(tmp_path):
    train("dqn", "run", *toy("dqn"))
    before = contents("run")
    train(rewritten("dqn", tmp_path, ("nn.ReLU\\(\\)", "nn.Tanh()")), "run", "--resume")
    assert contents("run") == before


def test_a_resume_keeps_the_run_s_flags_and_its_earlier_script(tmp_path):
    train("ppo", "run", *toy("ppo", n=4), "--no-norm-adv", "--hidden-sizes", "4", "6", "--no-batched-values")
    args = train(rewritten("ppo", tmp_path, (r"\Z", "# new")), "run", "--resume", "--total-timesteps=60").args
    assert (args.norm_adv, args.hidden_sizes, args.env_kwargs, args.batched_values) == (False, (4, 6), {"n": 4}, True)
    assert Path("run/script-until-48.py").read_text() + "# new" == Path("run/script.py").read_text()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ([], "Add --resume"),
        (["--resume", "--gamma=0.5"], "gamma = 0.99"),
        (["--resume", '--env-kwargs={"n": 9}'], "env_kwargs = {}"),
    ],
)
def test_a_refusal_destroys_nothing(flags, named):
    train("dqn", "run", *toy("dqn"))
    before = contents("run")
    assert named in refusal("dqn", *flags, "--total-timesteps=60", folder="run") and contents("run") == before


def test_a_damaged_or_missing_checkpoint_destroys_nothing():
    train("dqn", "run", *toy("dqn"))
    for damage in (lambda path: path.write_bytes(path.read_bytes()[:999]), Path.unlink):
        damage(Path("run/checkpoint.pt"))
        before = contents("run")
        assert "--init-from" in refusal("dqn", "--resume", "--total-timesteps=60", folder="run")
        assert contents("run") == before


def test_two_runs_cannot_share_a_folder():
    with filelock.FileLock("refused/.lock"):
        assert "another run" in refusal("dqn", *toy("dqn"))


def test_an_env_that_raises_loses_nothing():
    with pytest.raises(OSError, match="the simulator broke"):
        train("dqn", "run", *toy("dqn", fault="raise"))
    assert checkpoint("run")["global_step"] == checkpoint("run")["replay"]["count"] == 29


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_the_step_finish_and_saves(number, tmp_path):
    with pytest.raises(SystemExit) as stop:
        train(rewritten("dqn", tmp_path, at(20, f"signal.raise_signal({number})")), "run", *toy("dqn"))
    assert (stop.value.code, checkpoint("run")["global_step"]) == (128 + number, 20)


def test_sigkill_loses_only_what_came_after_the_last_checkpoint(tmp_path):
    script = rewritten("dqn", tmp_path, ("saved_at \\+ 600", "saved_at + 0.3"))
    with subprocess.Popen(command(script, *toy("dqn"), "--total-timesteps=1e9", "--run-dir=run")) as process:
        try:
            wait_for(lambda: Path("run/config.json").exists() and checkpoint("run")["global_step"])
            time.sleep(0.1)
        finally:
            process.kill()
    total = checkpoint("run")["global_step"] + 30
    train(script, "run", "--resume", f"--total-timesteps={total}")
    steps = [row["global_step"] for row in rows("run", "charts/episodic_return")]
    assert steps == sorted(set(steps)) and total - 3 < steps[-1] <= total
    assert "+ 600" in find("dqn").read_text()  # ten minutes, with no flag


def test_training_goes_on_through_a_full_disk(tmp_path, monkeypatch, capsys):
    save, full = torch.save, []

    def torn(state, path):
        save(state, path)
        if full:
            path.write_bytes(b"torn")
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", torn)
    fill = "FULL.append(run.file); run.file = open('/dev/full', 'wb', buffering=0); run.saved_at = 0"
    free = "SEEN.append(torch.load('run/checkpoint.pt')['global_step']); run.file.close(); run.file = FULL.pop()"
    module = load(rewritten("dqn", tmp_path, at(20, fill), at(30, free)))
    module.FULL, module.SEEN = full, []
    train(module, "run", *toy("dqn"), "--save-every=12")
    assert capsys.readouterr().out.count("Training goes on") == 2 and module.SEEN == [0]
    assert sorted(path.name for path in Path("run/snapshots").iterdir()) == ["12.pt", "36.pt", "48.pt"]
    assert column("run", "charts/episodic_return") == [3] * 16 and checkpoint("run")["global_step"] == 48


def test_a_full_disk_at_the_start_gets_one_line(monkeypatch):
    monkeypatch.setattr(torch, "save", lambda *_: Path("/dev/full").write_text("x"))
    assert "Free some disk space" in refusal("dqn", *toy("dqn"))


@pytest.mark.parametrize("name", ["sac", "ppo", "ppo_vector"])
def test_init_from_takes_weights_and_normalisers_and_nothing_else(name):
    flags = [*small(name), *["--norm-obs"] * ("ppo" in name)]
    train(name, "old", *flags)
    module, first = load(name), {}
    start = module.Run.start
    module.Run.start = lambda run, *inputs, **parts: start(run, *inputs, **parts) or first.update(checkpoint("new"))
    train(module, "new", *flags, "--init-from=old", "--seed=2", "--gamma=0.5")
    for key, x in first["agent"].items():
        if "optimizer." not in key:
            assert_same(x, checkpoint("old")["agent"][key])
        elif not key.endswith(".lr"):
            assert not x.any()
    assert_same(first.get("obs_norm"), checkpoint("old").get("obs_norm"))
    assert first["global_step"] == 0


def test_init_from_refuses_weights_that_would_mean_something_else(monkeypatch):
    flags = [*toy("ppo"), *on("toys:Keyed-v0")]
    train("ppo", "old", *flags)
    assert "norm_obs = True" in refusal("ppo", *flags, "--init-from=old", "--no-norm-obs")
    assert "same networks" in refusal("ppo", *flags, "--init-from=old", "--hidden-sizes=9")
    monkeypatch.setenv("KEYS", "ba")
    assert "observation_space" in refusal("ppo", *flags, "--init-from=old")
