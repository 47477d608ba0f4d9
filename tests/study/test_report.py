"""report averages seeds, and nothing else."""

import json
import re
import resource
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import benchmark, contents

from briskrl import command as cli
from briskrl.common.loading import HOME as ROOT
from briskrl.study import aggregate, charts, results


def fake_run(folder, seed, final, steps=1000, gamma=0.9, code="x = 1", **more):
    """The return climbs to `final` by step 500, and a step takes 0.1 s."""
    folder.mkdir(parents=True)
    config = {"env_id": "Toy-v0", "seed": seed, "total_timesteps": 1000, "gamma": gamma, "baseline": False}
    (folder / "config.json").write_text(json.dumps(config | {"exp_name": "x", "mode": "eager", "device": "cpu"} | more))
    (folder / "script.py").write_text(code)
    log = [
        {"global_step": t, "charts/wall_time": t / 10, "charts/episodic_return": final * min(t / 500, 1)}
        for t in range(20, steps + 1, 20)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in log))


def test_report_averages_only_finished_seeds_of_one_setting(tmp_path, capsys):
    for seed, final in enumerate([10, 20, 30, 100]):
        fake_run(tmp_path / "runs" / str(seed), seed, final)
    fake_run(tmp_path / "runs" / "short", 5, 999, steps=600)
    fake_run(tmp_path / "runs" / "other", 1, 7, gamma=3e-5)
    cli.main(["report", "runs", "--targets", "Toy-v0=12", "--out=a"])
    assert "short: unfinished, 600/1000" in capsys.readouterr().out
    cli.main(["report", "a/summary.json", "--targets", "Toy-v0=12", "--out=b"])
    for out in "ab":
        other, main = json.loads((tmp_path / out / "summary.json").read_text())["rows"]
        assert (main["seeds"], main["mean"], main["IQM"], main["s to target"]) == (4, 40, 25, "25 (3/4)")
        low, high = map(float, main["95% interval"].split(" to "))
        assert 10 < low < 40 < high < 100
        assert (other["setting"], other["mean"], other["s to target"]) == ("x eager gamma=3e-05", 7, "never (0/1)")
        assert all((tmp_path / out / name).stat().st_size for name in ("steps.png", "time.png", "table.md"))


def test_a_return_of_five_digits_is_written_out_for_each_seed(tmp_path):
    for seed, final in enumerate([11_004, 8_334, -0.125]):
        fake_run(tmp_path / "runs" / str(seed), seed, final)
    report("runs")
    assert "| 11,004 8,334 -0.125 " in (tmp_path / "out" / "table.md").read_text()


@pytest.fixture
def figures(monkeypatch):
    """Each figure drawn, with its panels."""
    drawn, panels = [], charts.panels
    monkeypatch.setattr(charts, "panels", lambda *sizes: drawn.append(panels(*sizes)) or drawn[-1])
    return drawn


def report(*words):
    cli.main(["report", *words, "--out=out"])
    with open("out/summary.json") as file:
        return {row["setting"]: (row["seeds"], row["mean"]) for row in json.load(file)["rows"]}


def test_a_full_disk_gets_one_line_and_the_old_files_stay(tmp_path):
    fake_run(tmp_path / "run", 1, 10)
    words = ("report", "run", "--format=pdf", "--out=out")
    benchmark(*words, check=True)  # a process like the next, so that one finds matplotlib's font cache
    before = contents("out")
    env = {"PYTHONDONTWRITEBYTECODE": "1"}  # or the limit would cut the libraries' .pyc files short
    result = benchmark(*words, env=env, preexec_fn=files_of_1000_bytes)
    assert re.fullmatch(r"error: Can't write out/[^\n]*\n", result.stderr) and contents("out") == before


def files_of_1000_bytes():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


def test_other_code_gets_its_own_row_and_a_comment_does_not(tmp_path):
    for seed, code in enumerate(["x = 1", "x = 1  # why", "x = -1"]):
        fake_run(tmp_path / "runs" / str(seed), seed, 10 * seed, code=code)
    assert sorted(report("runs").values()) == [(1, 20), (2, 5)]


def test_each_run_counts_once_however_it_is_given(tmp_path, capsys):
    fake_run(tmp_path / "runs" / "1", 1, 10, gamma=0.9000001)
    fake_run(tmp_path / "elsewhere", 2, 20, gamma=0.9000001)
    fake_run(tmp_path / "runs" / "3", 3, 99)
    (tmp_path / "runs" / "link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "runs" / "loop").symlink_to(tmp_path / "runs")
    config = tmp_path / "runs" / "3" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), sort_keys=True))
    wanted = {"x eager gamma=0.9000001": (2, 15), "x eager gamma=0.9": (1, 99)}
    assert report("runs") == wanted
    shutil.copytree(tmp_path / "elsewhere", "copy")
    fake_run(tmp_path / "z-again", 3, 50)
    assert report("out/summary.json", "runs", "copy", "z-again") == wanted
    assert "a second run of x on Toy-v0 with seed 3" in capsys.readouterr().out


def test_users_text_stays_text_and_a_script_keeps_its_colour(tmp_path, figures):
    fake_run(tmp_path / "runs" / "1", 1, 10, exp_name="_a|b", env_kwargs={"pay": "$5_$"})
    fake_run(tmp_path / "runs" / "2", 1, 10, exp_name="_a|b", env_kwargs={})
    fake_run(tmp_path / "runs" / "3", 1, 10)
    fake_run(tmp_path / "runs" / "4", 1, 10, env_id="$Other_$")
    report("runs")
    lines = (tmp_path / "out" / "table.md").read_text().splitlines()
    assert len({len(re.findall(r"(?<!\\)\|", line)) for line in lines}) == 1
    figure, (first, second) = figures[-1]
    assert figure.legends[0].get_texts()[0].get_text() == "_a|b eager env_kwargs={'pay': '$5_$'}"
    assert first.lines[2].get_color() == second.lines[0].get_color() != first.lines[0].get_color()
    with pytest.raises(SystemExit, match="Toy-v9"):
        report("runs", "--targets", "Toy-v9=3")


@pytest.mark.parametrize(
    "spoil",
    [lambda text: "\ufeff" + text, lambda text: text + "\n\n", str.strip, lambda text: text.replace("\n", "\r\n")],
)
def test_a_log_as_an_editor_saves_it_gives_the_clean_result(spoil, tmp_path):
    fake_run(tmp_path / "run", 1, 10)
    log = tmp_path / "run" / "metrics.jsonl"
    greedy = json.dumps({"global_step": 1000, "charts/wall_time": 100, "eval/return_mean": 7})
    log.write_bytes(spoil(f"{log.read_text()}{greedy}\n").encode())
    run = results.read_run(tmp_path / "run")
    assert (run["final"], run["greedy"], run["steps"][0]) == (10, 7, 20)


def test_a_null_is_named_and_so_is_a_broken_row(tmp_path, capsys):
    fake_run(tmp_path / "run", 1, 10)
    log = tmp_path / "run" / "metrics.jsonl"
    log.write_text(log.read_text().replace(": 0.8}", ": null}"))
    assert report("run") == {"x eager": (1, 10)}
    assert "isn't a finite number on line 2" in capsys.readouterr().out
    log.write_text(log.read_text().replace(": null}", ":"))
    with pytest.raises(SystemExit, match="Line 2 of"):
        report("run")


def test_any_metric_in_any_format_with_labels_and_smoothing(tmp_path, figures):
    for gamma in (0.5, 0.9):
        fake_run(tmp_path / "runs" / str(gamma), 1, 10, gamma=gamma)
    with pytest.raises(SystemExit, match="Choose from charts/episodic_return, charts/wall_time"):
        report("runs", "--metric=loss")
    labels = ["--labels", "gamma=9e-1", "50% & $up_", "x eager gamma=0.5", "Low"]
    words = ["runs", "--metric=charts/wall_time", "--smooth=3", "--y-label=Clock", *labels]
    assert list(report(*words, "--format=pdf").items()) == [("50% & $up_", (1, 95)), ("Low", (1, 95))]
    figure, (axis,) = figures[0]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["50% & $up_", "Low"]
    assert axis.get_ylabel() == "Clock" and axis.lines[0].get_ydata()[:2] == pytest.approx([8 / 3, 4])
    assert figure.legends[0].get_window_extent().y1 < axis.get_window_extent().y0
    pdf = (tmp_path / "out/steps.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf
    assert r"Toy-v0 & 50\% \& \$up\_ & 1 & 95 & 0 & 95 & 100 \\" in (tmp_path / "out/table.tex").read_text()
    with pytest.raises(SystemExit, match="Two settings would be"):
        report("runs", "--labels", "eager", "Same")


def test_scores_across_envs_are_normalised_pooled_and_compared(tmp_path, capsys):
    finals = {"A-v0": {"x": [10, 20, 30, 40], "y": [20, 50, 60, 90]}, "B-v0": {"x": [1, 2, 3, 9], "y": [5, 6, 7, 8]}}
    for env, settings in finals.items():
        for name, seeds in settings.items():
            for seed, final in enumerate(seeds):
                fake_run(tmp_path / "runs" / env / name / str(seed), seed, final, env_id=env, exp_name=name)
    fake_run(tmp_path / "runs" / "z", 1, 5, env_id="A-v0", exp_name="z")
    report("runs", "--ranges", "A-v0=0,100", "B-v0=0,10", "--format=svg")
    x, y = json.loads((tmp_path / "out/summary.json").read_text())["aggregate"]
    assert (x["IQM"], y["IQM"]) == (0.25, 0.6)
    assert y["P(higher)"] == pytest.approx((13.5 / 16 + 12 / 16) / 2, abs=1e-4)
    assert x["_IQM"][0] < 0.25 < x["_IQM"][1] and y["_P(higher)"][0] < y["P(higher)"] < y["_P(higher)"][1]
    out = capsys.readouterr().out
    assert "A-v0 0 to 100; B-v0 0 to 10" in out and "z eager didn't run on every env" in out
    assert b"<svg" in (tmp_path / "out/aggregate.svg").read_bytes()


def test_the_bootstrap_keeps_each_env_s_seeds_to_itself():
    assert aggregate.interval(aggregate.iqm, [np.zeros(4), np.ones(4)]) == (0.5, 0.5)


@pytest.mark.parametrize("band", ["interval", "stderr", "seeds", "none"])
def test_a_band_is_the_table_s_measure_at_each_step_and_the_figure_names_it(band, tmp_path, figures):
    finals = [10, 20, 90]
    for seed, final in enumerate(finals):
        fake_run(tmp_path / "runs" / str(seed), seed, final)
    cli.main(["report", "runs", "--band", band, "--out=out"])
    figure, (axis, *_) = figures[0]
    title = figure.legends[0].get_title().get_text()
    assert title.startswith("Mean of 3 seeds") and len(axis.lines) == (4 if band == "seeds" else 1)
    if band in ("seeds", "none"):
        assert not axis.collections
        return
    (row,) = json.loads((tmp_path / "out/summary.json").read_text())["rows"]
    error = np.std(finals, ddof=1) / np.sqrt(3)
    ends = [float(x) for x in row["95% interval"].split(" to ")] if band == "interval" else [40 - error, 40 + error]
    points = axis.collections[0].get_paths()[0].vertices
    for step, share in [(1000, 1), (100, 0.2)]:
        nearest = points[np.argmin(abs(points[:, 0] - step)), 0]
        found = points[points[:, 0] == nearest, 1]
        assert [found.min(), found.max()] == pytest.approx(share * np.array(ends), rel=0.01)
    assert ("95% bootstrap" if band == "interval" else "standard error") in title


def test_the_paper_s_table_has_one_precision_the_best_in_bold_and_labels_as_text(tmp_path):
    for label, finals in {"a_b | 50% $x$": [1, 1], "**ours**": [200, 300]}.items():
        for seed, final in enumerate(finals):
            fake_run(folder := tmp_path / "runs" / f"{final}-{seed}", seed, final, gamma=finals[0])
            (folder / "label.txt").write_text(label)
    cli.main(["report", "runs", "--out=out"])
    head, _, row = [" ".join(x.split()) for x in (tmp_path / "out/paper.md").read_text().splitlines()[:3]]
    assert head == r"| env | a_b \| 50% \$x\$ | \*\*ours\*\* |"
    assert row == "| Toy-v0 | 1.00 [1.00, 1.00] | **250.00** [200.00, 300.00] |"
    latex = (tmp_path / "out/paper.tex").read_text()
    assert r"a\_b" in latex and r"50\% \$x\$" in latex and r"& $\mathbf{250.00}\ [200.00, 300.00]$" in latex


def test_a_final_return_from_long_ago_gets_a_note(tmp_path, capsys):
    fake_run(tmp_path / "run", 1, 10, steps=200)
    with open(tmp_path / "run/metrics.jsonl", "a") as log:
        print(json.dumps({"global_step": 1000, "charts/wall_time": 100}), file=log)
    cli.main(["report", "run"])
    assert "no episode ended after step 200 of 1000" in capsys.readouterr().out


def test_a_seed_that_compiled_for_long_doesn_t_hide_the_curve_against_time(tmp_path, figures):
    for seed in range(3):
        fake_run(tmp_path / "runs" / str(seed), seed, 10)
    log = tmp_path / "runs/0/metrics.jsonl"
    log.write_text(re.sub(r'(?<=wall_time": )[\d.]+', lambda t: str(float(t[0]) + 500), log.read_text()))
    cli.main(["report", "runs"])
    seconds, returns = figures[1][1][0].lines[0].get_data()
    assert np.interp([10, 25, 90], seconds, returns) == pytest.approx([2, 5, 10])


def test_the_files_are_written_though_nobody_reads_the_output(tmp_path):
    fake_run(tmp_path / "run", 1, 10)
    words = [ROOT / "benchmark.sh", "report", "run", "--out=out"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        assert "Traceback" not in process.stderr.read()
    assert contents("out").keys() >= {"summary.json", "steps.png", "paper.tex"}


def test_a_summary_names_the_runs_own_device_and_libraries(tmp_path):
    for seed in (1, 2):
        fake_run(tmp_path / "runs" / str(seed), seed, 10, device="cuda:0", gpu="H100", versions={"torch": "2.11"})
    for source in ("runs", "out/summary.json"):
        assert report(source) == {"x eager": (2, 10)}
        machine = json.loads((tmp_path / "out/summary.json").read_text())["machine"]
        assert machine.items() >= {"device": "cuda:0", "gpu": "H100", "torch": "2.11"}.items()


def test_the_paper_s_table_gives_a_lopsided_or_narrow_interval_as_it_is(tmp_path):
    for gamma, finals in {1: [-147, -150, -645], 2: [-150.1, -150.3, -150.2]}.items():
        for seed, final in enumerate(finals):
            fake_run(tmp_path / "runs" / f"{gamma}-{seed}", seed, final, gamma=gamma)
    report("runs")
    assert (
        r"$-314.00\ [-645.00, -147.00]$ & $\mathbf{-150.20}\ [-150.30, -150.10]$" in Path("out/paper.tex").read_text()
    )


def test_the_measures_across_envs_are_those_worked_out_by_hand():
    scores = [np.array([0.0, 0.5]), np.array([0.5, 1.5]), np.array([2.0, 6.0])]  # the envs' means: 0.25, 1 and 4
    measures = (aggregate.iqm, aggregate.median, aggregate.mean, aggregate.optimality_gap)
    assert [measure(*scores) for measure in measures] == pytest.approx([4.5 / 4, 1, 5.25 / 3, (1 + 0.5 + 0.5) / 6])
    curve = aggregate.profile(scores, np.array([-1, 0, 0.5, 1.9, 6]))
    assert curve["share"] == pytest.approx([1, 5 / 6, 3 / 6, 2 / 6, 0])
    assert (curve["low"][2], curve["high"][2]) == pytest.approx((1 / 3, 2 / 3))  # only the second env's seeds differ


def test_atari_games_are_human_normalised_unless_ranges_are_given(tmp_path, capsys):
    fake_run(tmp_path / "runs/a", 1, 14.6, env_id="ALE/Pong-v5")  # random play has -20.7, and a human 14.6
    fake_run(tmp_path / "runs/b", 1, 8645.2, env_id="BeamRiderNoFrameskip-v4")  # 363.9 and 16,926.5
    for words, mean in [([], (1 + 0.5) / 2), (["--ranges", "ALE/Pong-v5=0,29.2"], 0.5)]:
        cli.main(["report", "runs", "--out=out", *words])
        (row,) = json.loads((tmp_path / "out/summary.json").read_text())["aggregate"]
        assert (row["mean"], row["gap"]) == pytest.approx((mean, 1 - mean))
    assert "human-normalised" in capsys.readouterr().out and (tmp_path / "out/profile.png").stat().st_size
