"""sweep never skips, mixes or repeats a run."""

import json
import signal
import subprocess
from unittest import mock

import filelock
import gymnasium as gym
import pytest
import tyro
from helpers import benchmark, checkpoint, contents, edited, rows, toy, wait_for, wandb_records

from briskrl import command as cli
from briskrl.common.arguments import parse
from briskrl.common.loading import CORE, load
from briskrl.common.loading import HOME as ROOT
from briskrl.runs.logs import read_config
from briskrl.study import sweep as sweeping
from briskrl.study import tuned


def test_sweep_goes_on_after_a_failure_and_skips_what_has_finished(tmp_path, capsys):
    words = ["sweep", "--scripts", "sac", "dqn", "--modes=eager", "--seeds=3", "--jobs=1", "--track", "--out=study"]
    for finished in (0, 1):
        with pytest.raises(SystemExit, match="1 of 2 runs failed"):
            cli.main([*words, "--", *toy("dqn")])  # SAC can't take its Discrete actions
        out, good = capsys.readouterr().out, tmp_path / "study/dqn_fast/default/eager/seed-3"
        assert f"{finished} finished" in out and "sac_fast/default/eager/seed-3/log.txt" in out and "Discrete" in out
        assert contents(good)["log.txt"].count(b"from step") == 1
    assert wandb_records(next(good.glob("wandb/offline-run-*")), "run")[0].run_group.startswith("study/dqn_fast/")


def test_a_stopped_sweep_resumes(tmp_path):
    words = ["sweep", "--scripts=dqn", "--modes=eager", "--seeds=1", "--", *toy("dqn"), "--save-every=30"]
    folder = tmp_path / "runs/sweep/dqn_fast/default/eager/seed-1"
    with subprocess.Popen([ROOT / "benchmark.sh", *words, "--total-timesteps=1e9"]) as sweep:
        try:
            wait_for((folder / "snapshots").exists)
        finally:
            sweep.send_signal(signal.SIGTERM)
    saved = checkpoint(folder)["global_step"]
    cli.main([*words, f"--total-timesteps={saved + 30}"])
    assert f"from step {saved}" in (folder / "log.txt").read_text()
    assert rows(folder)[-1]["global_step"] == saved + 30


def sweep(script, *flags, options=()):
    cli.main(["sweep", "--scripts", script, "--modes=eager", "--seeds=1", "--out=study", *options, "--", *flags])


def test_other_code_or_flags_never_pass_for_finished(tmp_path, capsys):
    name = "dqn"
    flags, script = ["--total-timesteps=6e1", "--learning-starts=10"], edited(name, tmp_path)
    sweep(script, *flags, "--learning-rate=0.01")
    before = contents(folder := tmp_path / "study/edited/default/eager/seed-1")
    sweep(script, "--learning-rate", "1e-2", *flags)
    assert "1 finished, 0 to go" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="learning_rate 0.01, and this sweep 0.00025"):
        sweep(script, *flags)
    edited(name, tmp_path, ("loss = losses", "loss = -losses"))
    with pytest.raises(SystemExit, match="another version"):
        sweep(script, *flags, "--learning-rate=0.01")
    assert contents(folder) | {"finished": ""} == before | {"finished": ""}


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        ([], ["--device", "cuda"], "give --device before"),
        ([], ["--seed=7"], "give --seeds before"),
        (["--envs=CartPole-v1"], ["--env_id=Acrobot-v1"], "give --envs before"),
        (["--modes", "eager", "compile"], ["--compile"], "would repeat"),
        (["--envs", "a/b-v0", "a:b-v0"], [], "one name"),
        (["--gpus=1"], [], "Add --slurm"),
    ],
)
def test_a_flag_that_would_be_lost_is_refused(options, flags, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        sweep("dqn", *flags, options=options)
    assert not (tmp_path / "study").exists()


def planned(*words):
    options, flags = words[: words.index("--")], list(words[words.index("--") + 1 :])
    tasks = sweeping.plan(tyro.cli(sweeping.Options, args=["--seeds=1", *options]), flags)
    return {task.folder.parent.name: parse(load(task.command[0]), task.command[1:]) for task in tasks}


@pytest.mark.parametrize(
    ("flags", "cores"), [("--gamma=0.9", 1), ("--num-threads=8", 8), ('--env-kwargs={"num_threads":6}', 6)]
)
def test_a_run_asks_slurm_for_the_cores_that_it_uses(flags, cores, monkeypatch):
    executor = mock.MagicMock()
    executor.update_parameters.side_effect = InterruptedError
    monkeypatch.setattr("submitit.SlurmExecutor", lambda *_, **__: executor)
    monkeypatch.setattr("shutil.which", lambda name: name)
    with pytest.raises(InterruptedError):
        sweep("ppo_vector", flags, options=["--slurm", "--envs=briskrl.simulators:envpool/CartPole-v1"])
    assert executor.update_parameters.call_args.kwargs["cpus_per_task"] == cores


def test_a_grid_crosses_flags_of_every_type():
    grid = ["learning_rate=1e-3,3e-4", "--grid", "hidden-sizes=[8,8],[16]", "norm_adv=false", 'env_kwargs={"g":1}']
    runs = planned("--scripts=ppo", "--envs=Pendulum-v1", "--grid", *grid, "--")
    found = [(a.learning_rate, a.hidden_sizes, a.norm_adv, a.env_kwargs) for a in runs.values()]
    assert found == [(rate, sizes, False, {"g": 1}) for rate in (1e-3, 3e-4) for sizes in ((8, 8), (16,))]


def test_a_wider_grid_skips_the_points_that_have_run(tmp_path, capsys):
    flags = ["--total-timesteps=60", "--learning-starts=10"]
    sweep("dqn", *flags, options=["--grid", "learning_rate=1e-3"])
    sweep("dqn", *flags, options=["--grid", "learning_rate=0.001,0.01"])
    assert "2 runs: 1 finished, 1 to go" in capsys.readouterr().out
    config = read_config(tmp_path / "study/dqn_fast/default/eager/learning_rate=0.01/seed-1")
    assert (config["learning_rate"], config["num_threads"]) == (0.01, 1)


@pytest.mark.parametrize(
    ("grid", "message"),
    [("rate=1", "lacks"), ("gamma", "Write it as"), ("seed=1,2", "--seeds"), ("gamma=0.9,7", "--gamma is 7")],
)
def test_a_bad_grid_is_refused_before_any_run(grid, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        sweep("dqn", options=["--grid", grid])
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize("algorithm", CORE)
def test_tuned_flags_reach_the_script(algorithm, capsys):
    module = load(algorithm)
    for env, values in tuned.table()[algorithm].items():
        assert env in gym.registry
        cli.main(["tuned", algorithm, env])
        flags = capsys.readouterr().out.split()
        args = json.loads(json.dumps(vars(module.parse_args(flags))))
        assert args.items() >= (values | {"env_id": env}).items()


def test_tuned_lists_its_tasks_and_yields_to_flags_and_a_grid(capsys):
    cli.main(["tuned"])
    assert [len(line.split()) - 1 for line in capsys.readouterr().out.splitlines()] == [8, 4, 9, 9, 28, 2]
    with pytest.raises(SystemExit, match="Choose from CartPole-v1"):
        cli.main(["tuned", "dqn", "Pong"])
    (args,) = planned("--scripts=ppo", "--tuned", "--grid", "gamma=0.5", "--", "--num-envs=2").values()
    assert (args.update_epochs, args.gamma, args.num_envs) == (20, 0.5, 2)


def test_a_folder_in_use_is_refused_and_a_killed_sweep_s_run_ends_with_it(tmp_path):
    words = ["sweep", "--scripts=dqn", "--modes=eager", "--seeds=1", "--", "--total-timesteps=1e9"]
    folder = tmp_path / "runs/sweep/dqn_fast/default/eager/seed-1"
    with subprocess.Popen([ROOT / "benchmark.sh", *words]) as first:
        try:
            wait_for(lambda: (folder / "metrics.jsonl").exists() and (folder / "metrics.jsonl").stat().st_size)
            with pytest.raises(SystemExit, match="is in use"):
                cli.main(words)
        finally:
            first.kill()
    filelock.FileLock(folder / ".lock").acquire(timeout=30)  # which the run holds until it ends
    assert [path.name for path in folder.parent.iterdir()] == ["seed-1"] and not (folder / "finished").exists()


def test_an_env_that_is_edited_between_seeds_is_refused_by_sweep_and_kept_apart_by_report(tmp_path, capsys):
    source = "import gymnasium, toys\ngymnasium.register('Mine-v0', toys.Counter, kwargs={'n': N})"
    flags = ["--env-id=mine:Mine-v0", "--total-timesteps=60", "--learning-starts=50"]
    (tmp_path / "mine.py").write_text(source.replace("N", "3"))
    assert benchmark("sweep", "--scripts=dqn", "--modes=eager", "--seeds=1", "--", *flags).returncode == 0
    (tmp_path / "mine.py").write_text(source.replace("N", "10"))
    again = benchmark("sweep", "--scripts=dqn", "--modes=eager", "--seeds", "1", "2", "--", *flags)
    assert again.returncode == 1 and "another version of" in again.stderr and "mine.py" in again.stderr
    assert benchmark("sweep", "--scripts=dqn", "--modes=eager", "--seeds=2", "--", *flags).returncode == 0
    cli.main(["report", "runs"])
    summary = json.loads((tmp_path / "results/report/summary.json").read_text())
    assert [(row["seeds"], row["mean"]) for row in summary["rows"]] == [(1, 3), (1, 10)]


def test_a_grid_s_list_of_lists_is_several_networks():
    options = sweeping.Options(("dqn",), seeds=(1,), grid=(("hidden_sizes=[[64,64],[256,256]]",),))
    names = [task.folder.parent.name for task in sweeping.plan(options, [])]
    assert names == ["hidden_sizes=64x64", "hidden_sizes=256x256"]


@pytest.mark.parametrize("axis", ["learning_rate=0,001", "batch_size=1,024"])
def test_a_comma_inside_a_number_is_refused(axis):
    with pytest.raises(SystemExit, match="ambiguous"):
        cli.main(["sweep", "--scripts=dqn", "--grid", axis])
