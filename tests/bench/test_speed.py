"""The timing commands. These check what is reported, never how fast anything is."""

import io
import json
import math
from pathlib import Path

import pytest
from helpers import edited, wandb_records

from bench import clock, micro, peer_models, peers, race, solve
from bench.__main__ import main
from briskrl.common.arguments import mode_flags, parse
from briskrl.common.errors import UserError
from briskrl.common.loading import load


def test_ablate_writes_its_table_chart_and_wandb_group(tmp_path):
    script = edited("dqn", tmp_path, ("if not args.compile and not args.cudagraphs:", "if True:"))
    main(["ablate", script, "--no-each", "--track", "--rounds=2", "--seconds=0.05", "--", "--hidden-sizes=8"])
    result = json.loads((tmp_path / "results" / "ablate.json").read_text())
    assert [(row["mode"], len(row["_rates"])) for row in result["rows"]] == [("baseline", 2), ("compile", 2)]
    assert result["rows"][0]["ratio"] == 1 and {"cold compile s", "warm pays at step"} < result["rows"][1].keys()
    assert {"cpu", "torch", "gymnasium"} < result["machine"].keys()
    assert (tmp_path / "results" / "ablate.png").read_bytes().startswith(b"\x89PNG")
    groups = [wandb_records(run, "run")[0].run_group for run in tmp_path.glob("runs/*/wandb/offline-run-*")]
    assert len(groups) == 2 and groups[0] == groups[1]


def test_contestants_that_start_together_each_run_every_window():
    jobs = {mode: race.script_job("dqn", "--hidden-sizes=8", *mode_flags(mode)) for mode in ("baseline", "eager")}
    field = race.race(jobs, rounds=2, seconds=0.02, cores=0, together=True)
    assert [len(run.rates) for run in field.values()] == [2, 2]
    assert all(run.process.returncode == 0 and min(run.rates) > 1 for run in field.values())


@pytest.mark.parametrize("flags", ["", "--no-numpy-policy"])
def test_the_parts_of_a_step_fit_in_its_total(flags):
    parts = micro.profile("dqn", f"--total-timesteps 1600 {flags}", "cpu")
    assert parts.keys() == {"env", "acting", "update", "other"} and min(parts.values()) > 0  # none is counted twice


def test_peers_refuses_a_copy_that_would_do_less_work(tmp_path):
    script = edited("dqn", tmp_path, ("batch_size: int = 128", "batch_size: int = 8"))
    with pytest.raises(UserError, match="batch_size 8, and the peers 128"):
        peers.require_equal_settings(script, [], {"batch_size": 128})


@pytest.mark.parametrize(("target", "steps"), [(3, 30), (3.1, math.inf)])
def test_a_task_is_solved_at_the_tenth_good_episode_or_never(target, steps, tmp_path):
    flags = ["--env-id=toys:Counter-v0", "--total-timesteps=48", "--learning-starts=12"]
    job = {"target": target} | race.script_job("dqn", *flags)
    assert solve.launch(job, str(tmp_path))["steps"] == steps


def test_an_unsolved_seed_counts_as_the_slowest():
    runs = [{"seconds": x, "steps": 1000 * x} for x in (9, math.inf, 5)]
    assert solve.summarise(list(zip(runs, runs)))["cold s"] == "9 (9; never; 5)"


def test_rltools_gets_our_amount_of_work():
    args = parse(load("ppo"), ["--env-id=Pendulum-v1"])
    wanted = {"BATCH_SIZE": 64, "N_EPOCHS": 10, "ON_POLICY_RUNNER_STEPS_PER_ENV": 2048, "CRITIC_NUM_LAYERS": 3}
    assert peer_models._rltools_settings("ppo", args).items() >= wanted.items()


def test_cases_that_start_together_keep_their_own_contestants(monkeypatch):
    def timed(jobs, *_, **__):
        field = {key: race.Contestant.__new__(race.Contestant) for key in jobs}
        for key, contestant in field.items():
            case, name = key.split(": ")
            contestant.rates = [rates[case][name]]
            contestant.peak_mb = 1
        return field

    rates = {"dqn-cartpole": {"sb3": 2, "sbx": 4, "ours": 12}, "ppo-cartpole": {"sb3": 10, "sbx": 5, "ours": 20}}
    monkeypatch.setattr(race, "race", timed)
    rows = peers.measure(tuple(rates), peers.Options(baseline=False, together=True))
    assert [(row["case"], row["ours/best peer"]) for row in rows] == [("dqn-cartpole", 3), ("ppo-cartpole", 2)]


def test_a_window_lasts_until_the_gpu_has_done_its_work(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    monkeypatch.setattr("torch.cuda.synchronize", lambda: now.insert(0, 4.0))
    monkeypatch.setattr("sys.stdin", io.StringIO("1\n"))
    with open("answers", "w") as answers:
        timer = clock.Clock(answers.fileno())
        timer.steps = 100
        timer.tick(0)
    assert json.loads(Path("answers").read_text())["sps"] == 25
