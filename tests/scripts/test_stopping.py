"""However a run ends, what it learnt is saved, and nothing hangs."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from helpers import ALL, checkpoint, command, contents, launch, rows, toy, train, wait_for

from bench import scripts


def alive(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


def makers():
    return {int(line.split()[0]) for line in Path("made.txt").read_text().splitlines()}


@pytest.mark.parametrize("name", ALL)
def test_an_env_that_raises_loses_nothing(name, tmp_path):
    with pytest.raises(OSError, match="the simulator broke"):
        train(name, tmp_path, *toy(name, fault="raise"))
    assert (checkpoint(tmp_path)["global_step"], checkpoint(tmp_path)["updates"]) == (29, 8)
    train(name, tmp_path, "--resume")
    assert rows(tmp_path, "eval/return_mean")[0]["global_step"] >= 48


@pytest.mark.parametrize(("where", "saved"), [("periodic evaluation", 24), ("logging", 3), ("final evaluation", 48)])
def test_an_error_in_a_chore_loses_nothing(where, saved, tmp_path):
    def broken(*_):
        raise ZeroDivisionError

    module = scripts.load("dqn")
    setattr(*((module.Run, "log") if where == "logging" else (module.Agent, "greedy")), broken)
    with pytest.raises(ZeroDivisionError):
        train(module, tmp_path, *toy("dqn"), f"--eval-every={24 * ('periodic' in where)}")
    assert checkpoint(tmp_path)["global_step"] == saved
    before = contents(tmp_path)
    train("dqn", tmp_path, "--resume")
    assert rows(tmp_path, "eval/return_mean")[-1]["global_step"] == 48
    assert saved < 48 or contents(tmp_path) | {"metrics.jsonl": ""} == before | {"metrics.jsonl": ""}


@pytest.mark.parametrize("habit", ["dies", "stillborn"])
def test_a_dead_worker_ends_the_run_and_leaves_no_process(habit, tmp_path):
    flags = [*toy("dqn", "Habit", habit=habit), "--async-envs", "--num-envs=3", "--run-dir=run"]
    result = launch("dqn", *flags, timeout=60)
    assert result.returncode == 1 and "An env's process died" in result.stderr.splitlines()[-1]
    assert checkpoint(tmp_path / "run")["global_step"] == 27 if habit == "dies" else "no licence" in result.stderr
    wait_for(lambda: not any(map(alive, makers())), 10)


@pytest.mark.parametrize(
    ("total", "signals", "saved"),
    [(48, [signal.SIGTERM], 19), (48, [signal.SIGHUP, signal.SIGINT], 19), (16, [signal.SIGUSR1, signal.SIGUSR1], 16)],
    ids=["a hung step", "a hung step, twice", "a hung final evaluation"],
)
def test_a_signal_ends_a_hang(total, signals, saved, tmp_path):
    flags = [*toy("dqn", "Habit", habit="hangs"), f"--total-timesteps={total}", "--run-dir=run"]
    with subprocess.Popen(command("dqn", *flags), stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for((tmp_path / "hung").exists)
            process.send_signal(signals[0])
            assert "Stopping" in process.stderr.readline()
            for number in signals[1:]:
                process.send_signal(number)
            assert process.wait(30) == 128 + signals[0]
        finally:
            process.kill()
    assert checkpoint(tmp_path / "run")["global_step"] == saved


def test_ctrl_c_that_kills_the_compiler_and_the_output_s_reader_still_saves(tmp_path):
    compiler = tmp_path / "slow-compiler"
    compiler.write_text(
        '#!/bin/sh\ncase "$*" in *.cpp*) touch compiling; sleep 60;; esac\nexec g++ "$@"\n'.replace(
            "compiling", str(tmp_path / "compiling")
        )
    )
    compiler.chmod(0o755)
    env = os.environ | {"CXX": str(compiler), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    words = command("dqn", *toy("dqn"), "--compile", "--run-dir=run")
    with subprocess.Popen(
        words, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    ) as run:
        try:
            wait_for((tmp_path / "compiling").exists)
            run.stdout.close()
            os.killpg(run.pid, signal.SIGINT)
            assert run.wait(30) == 130
        finally:
            run.kill()
    assert checkpoint(tmp_path / "run")["global_step"] == 14


def test_async_envs_may_start_processes_and_none_outlives_the_run(tmp_path):
    train("dqn", "run", *toy("dqn", "Habit", habit="child"), "--async-envs", "--num-envs=2")
    children = [int(path.name.split("-")[1]) for path in tmp_path.glob("child-*")]
    assert len(children) == 2 and checkpoint(tmp_path / "run")["global_step"] == 48
    wait_for(lambda: not any(map(alive, children)), 10)
