"""The commands of benchmark.sh. These check what is reported, never how fast anything is."""

import json
import signal
import subprocess

import pytest
from helpers import benchmark, checkpoint, contents, edited, rows, toy, train, wait_for, wandb_records

from bench import __main__ as cli
from bench import micro, race, scripts


def test_ablate_writes_its_table_chart_and_wandb_group(tmp_path):
    script = edited("dqn", tmp_path, ("fn = torch.compile(fn, fullgraph=True, dynamic=False, options=options)", "pass"))
    cli.main(["ablate", script, "--no-each", "--track", "--rounds=2", "--seconds=0.05", "--", "--hidden-sizes=8"])
    result = json.loads((tmp_path / "results" / "ablate.json").read_text())
    assert [(row["mode"], len(row["_rates"])) for row in result["rows"]] == [("baseline", 2), ("compile", 2)]
    assert result["rows"][0]["ratio"] == 1 and {"cold compile s", "warm pays at step"} < result["rows"][1].keys()
    assert {"cpu", "torch", "gymnasium"} < result["machine"].keys()
    assert (tmp_path / "results" / "ablate.png").read_bytes().startswith(b"\x89PNG")
    groups = [wandb_records(run, "run")[0].run_group for run in tmp_path.glob("runs/*/wandb/offline-run-*")]
    assert len(groups) == 2 and groups[0] == groups[1]


def test_contestants_that_start_together_each_run_every_window():
    jobs = {
        mode: race.script_job("dqn", "--hidden-sizes=8", *scripts.mode_flags(mode)) for mode in ("baseline", "eager")
    }
    field = race.race(jobs, rounds=2, seconds=0.02, cores=0, together=True)
    assert [len(run.rates) for run in field.values()] == [2, 2]
    assert all(run.process.returncode == 0 and min(run.rates) > 1 for run in field.values())


def test_check_exits_non_zero_and_names_the_line(tmp_path):
    line = "        loss = (q - target).square().mean()\n"
    script = edited("dqn", tmp_path, (line, f"{line}        loss.item()\n"))
    result = benchmark("check", script, "--modes", "eager", "cudagraphs")
    assert result.returncode == 1
    assert "edited.py:" in result.stderr and "loss.item()" in result.stderr and "Traceback" not in result.stderr


def test_the_parts_of_a_step_fit_in_its_total():
    parts = micro.profile("dqn", "--total-timesteps 1600", "cpu")
    assert min(parts.values()) > 0


def test_evaluate_films_a_saved_run(tmp_path, capsys):
    train("td3", "run", *toy("td3"))
    cli.main(["evaluate", "run", "--episodes=2", "--video=film"])
    assert "greedy return 3.0 +/- 0.0, 2 episodes" in capsys.readouterr().out
    assert list((tmp_path / "film").glob("*.mp4"))


@pytest.mark.parametrize("words", ["nope", "check nope", "report .", "evaluate .", "peers --cases nope"])
def test_bad_commands_get_a_message(words):
    with pytest.raises(SystemExit, match="^error: "):
        cli.main(words.split())


def test_sweep_goes_on_after_a_failure_and_skips_what_has_finished(tmp_path, capsys):
    words = ["sweep", "--scripts", "sac", "dqn", "--modes=eager", "--seeds=3", "--jobs=1", "--track", "--out=study"]
    for finished in (0, 1):
        with pytest.raises(SystemExit, match="1 of 2 runs failed"):
            cli.main([*words, "--", *toy("dqn")])  # SAC can't take its Discrete actions
        out, good = capsys.readouterr().out, tmp_path / "study/dqn_fast/default/eager/seed-3"
        assert f"{finished} finished" in out and "sac_fast/default/eager/seed-3/log.txt" in out and "can't act" in out
        assert contents(good)["log.txt"].count(b"from step") == 1
    assert wandb_records(next(good.glob("wandb/offline-run-*")), "run")[0].run_group == "study"


def test_a_stopped_sweep_resumes(tmp_path):
    words = ["sweep", "--scripts=dqn", "--modes=eager", "--seeds=1", "--", *toy("dqn"), "--save-every=30"]
    folder = tmp_path / "runs/sweep/dqn_fast/default/eager/seed-1"
    with subprocess.Popen([scripts.ROOT / "benchmark.sh", *words, "--total-timesteps=1e9"]) as sweep:
        try:
            wait_for((folder / "checkpoint.pt").exists)
        finally:
            sweep.send_signal(signal.SIGTERM)
    saved = checkpoint(folder)["global_step"]
    cli.main([*words, f"--total-timesteps={saved + 30}"])
    assert f"from step {saved}" in (folder / "log.txt").read_text()
    assert rows(folder)[-1]["global_step"] == saved + 30


def fake_run(folder, seed, final, steps=1000, gamma=0.9):
    """The return climbs to `final` by step 500, and a step takes 0.1 s."""
    folder.mkdir(parents=True)
    config = {"env_id": "Toy-v0", "seed": seed, "total_timesteps": 1000, "gamma": gamma, "baseline": False}
    (folder / "config.json").write_text(json.dumps(config | {"exp_name": "x", "mode": "eager", "device": "cpu"}))
    log = [
        {"global_step": t, "charts/wall_time": t / 10, "charts/episodic_return": final * min(t / 500, 1)}
        for t in range(20, steps + 1, 20)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in log))


def test_report_averages_only_finished_seeds_of_one_setting(tmp_path, capsys):
    for seed, final in enumerate([10, 20, 30, 100]):
        fake_run(tmp_path / "runs" / str(seed), seed, final)
    fake_run(tmp_path / "runs" / "short", 5, 999, steps=600)
    fake_run(tmp_path / "runs" / "other", 1, 7, gamma=0.5)
    cli.main(["report", "runs", "--targets", "Toy-v0=12", "--out=a"])
    assert "short: unfinished, 600/1000" in capsys.readouterr().out
    cli.main(["report", "a/summary.json", "--targets", "Toy-v0=12", "--out=b"])
    for out in "ab":
        main, other = json.loads((tmp_path / out / "summary.json").read_text())["rows"]
        assert (main["seeds"], main["mean"], main["IQM"], main["s to target"]) == (4, 40, 25, "25 (3/4)")
        low, high = map(float, main["95% interval"].split(" to "))
        assert 10 < low < 40 < high < 100
        assert (other["setting"], other["mean"], other["s to target"]) == ("x eager gamma=0.5", 7, "never (0/1)")
        assert all((tmp_path / out / name).stat().st_size for name in ("steps.png", "time.png", "table.md"))
