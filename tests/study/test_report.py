"""report averages seeds, and nothing else."""

import json
import re
import shutil

import pytest

from bench import __main__ as cli
from bench.study import charts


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


def report(*words):
    cli.main(["report", *words, "--out=out"])
    with open("out/summary.json") as file:
        return {row["setting"]: (row["seeds"], row["mean"]) for row in json.load(file)["rows"]}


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


def test_users_text_stays_text_and_a_script_keeps_its_colour(tmp_path, monkeypatch):
    fake_run(tmp_path / "runs" / "1", 1, 10, exp_name="_a|b", env_kwargs={"pay": "$5_$"})
    fake_run(tmp_path / "runs" / "2", 1, 10, exp_name="_a|b", env_kwargs={})
    fake_run(tmp_path / "runs" / "3", 1, 10)
    fake_run(tmp_path / "runs" / "4", 1, 10, env_id="$Other_$")
    figures, panels = [], charts.panels
    monkeypatch.setattr(charts, "panels", lambda *sizes: figures.append(panels(*sizes)) or figures[-1])
    report("runs")
    lines = (tmp_path / "out" / "table.md").read_text().splitlines()
    assert len({len(re.findall(r"(?<!\\)\|", line)) for line in lines}) == 1
    first, second = figures[0][1]
    assert first.get_legend().get_texts()[0].get_text() == "_a|b eager env_kwargs={'pay': '$5_$'} (n=1)"
    assert first.lines[2].get_color() == second.lines[0].get_color() != first.lines[0].get_color()
    with pytest.raises(SystemExit, match="Toy-v9"):
        report("runs", "--targets", "Toy-v9=3")
