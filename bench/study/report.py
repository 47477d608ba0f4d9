"""Learning curves and a table of returns, from run folders or from an earlier report's summary.json."""

import dataclasses
import json
import os
from collections import defaultdict
from pathlib import Path

import gymnasium as gym
import numpy as np
import tyro
from scipy import stats

from .. import output, scripts
from ..output import Row
from ..scripts import UserError
from . import charts, settings

POINTS = 50  # per curve


@dataclasses.dataclass
class Options:
    runs: tyro.conf.Positional[tuple[Path, ...]]  # run folders, folders that hold them, or summary.json files
    targets: tuple[str, ...] = ()  # returns to reach, as Pendulum-v1=-200; the env's reward_threshold by default
    out: Path = Path("results/report")


def read_run(folder: Path) -> Row:
    try:
        config = scripts.read_config(folder)
        log = folder / "metrics.jsonl"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []  # a live run may be mid-row
        rows = [json.loads(line) for line in lines]
        total, code = config["total_timesteps"], settings.code(folder)
        run = {"env": config["env_id"], "script": config["exp_name"], "mode": settings.mode(config)}
        run |= {"seed": config["seed"], "device": config["device"], "settings": settings.settings(config), "code": code}
    except (ValueError, KeyError, SyntaxError) as error:
        raise UserError(f"{folder} isn't a readable run ({error}). Leave it out, or mend it.") from None
    episodes = [row for row in rows if "charts/episodic_return" in row]
    step = max((row["global_step"] for row in rows), default=0)
    if step < total or not episodes:
        return run | {"left_out": f"{folder}: " + (f"unfinished, {step}/{total}" if step < total else "no episode")}
    keys = ("global_step", "charts/wall_time", "charts/episodic_return")
    steps, seconds, returns = (np.array([row[key] for row in episodes]) for key in keys)
    bins = np.minimum(steps * POINTS // step, POINTS - 1)
    for name, values in (("steps", steps), ("seconds", seconds), ("returns", returns)):
        run[name] = [values[bins == i].mean() for i in np.unique(bins)]
    late = returns[steps >= min(0.9 * step, steps[-1])][-100:]  # the last 100 episodes, within the last tenth
    greedy = [row["eval/return_mean"] for row in rows if "eval/return_mean" in row and row["global_step"] == step]
    return run | {"final": late.mean(), "greedy": greedy[-1] if greedy else None, "wall": rows[-1][keys[1]]}


def run_folders(path: Path) -> set[Path]:
    """Through links too, each folder once."""
    seen, found = set(), set()
    for name, subfolders, files in os.walk(path, followlinks=True):
        folder = Path(name).resolve()
        if folder in seen:
            subfolders.clear()
        elif "config.json" in files:
            found.add(folder)
        seen.add(folder)
    return found


def read_all(paths: tuple[Path, ...]) -> list[Row]:
    summarised, folders = [], set()
    for path in paths:
        if path.is_file() and path.suffix == ".json":
            try:
                summarised += json.loads(path.read_bytes())["runs"]
            except (ValueError, KeyError) as error:
                raise UserError(f"{path} isn't a report's summary.json. Give that, or run folders.") from error
        elif found := run_folders(path):
            folders |= found
        else:
            raise UserError(f"No runs in {path}. Give run folders, folders that hold them, or a summary.json.")
    return once_each([read_run(folder) for folder in sorted(folders)] + summarised)


def once_each(runs: list[Row]) -> list[Row]:
    """Drops copies of a run, and leaves out a second run of one seed, which is no new sample."""
    kept: list[Row] = []
    for run in runs:
        twins = [x for x in kept if "final" in x and all(x[k] == run[k] for k in ("env", "script", "mode", "seed"))]
        if "final" in run and any(outcome(x) == outcome(run) and not contradict(x, run) for x in twins):
            continue
        if "final" in run and any(kind(x) == kind(run) for x in twins):
            run = {"left_out": f"a second run of {run['script']} on {run['env']} with seed {run['seed']}"}
        kept.append(run)
    return kept


def outcome(run: Row) -> list:
    return output.rounded([run["wall"], run["returns"]])


def contradict(a: Row, b: Row) -> bool:
    """A summary.json may hold fewer facts about a run than its folder does."""
    a, b = (output.rounded(dict(run["settings"])) | ({"code": run["code"]} if "code" in run else {}) for run in (a, b))
    return any(a[name] != b[name] for name in a.keys() & b.keys())


def kind(run: Row) -> Row:
    """All that must agree for two runs of a script to be averaged."""
    return run["settings"] | {"code": run.get("code"), "device": run["device"].split(":")[0]}


def grouped(runs: list[Row]) -> dict[str, dict[str, list[Row]]]:
    """By env, then by script, mode and whatever else differs, so that only seeds are ever averaged."""
    groups: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        kin = [kind(other) for other in runs if (other["env"], other["script"]) == (run["env"], run["script"])]
        varied = [f"{k}={v}" for k, v in kind(run).items() if any(k not in other or other[k] != v for other in kin)]
        groups[run["env"]][" ".join([run["script"], run["mode"], *varied])].append(run)
    return groups


def summarise(runs: list[Row], target: float | None) -> Row:
    finals, greedy = np.array([run["final"] for run in runs]), [run["greedy"] for run in runs]
    row: Row = {"seeds": len(runs), "mean": finals.mean(), "std": finals.std(), "IQM": stats.trim_mean(finals, 0.25)}
    if len(runs) > 1:
        interval = stats.bootstrap([finals], np.mean, method="percentile", rng=0).confidence_interval
        row["95% interval"] = " to ".join(output.cell(float(x)) for x in interval)
    row |= {"greedy": None if None in greedy else np.mean(greedy), "wall s": np.median([run["wall"] for run in runs])}
    if target is not None:
        times = [next((t for t, r in zip(run["seconds"], run["returns"]) if r >= target), np.inf) for run in runs]
        median = f"{np.median(times):.0f}" if np.isfinite(np.median(times)) else "never"
        row |= {"target": target, "s to target": f"{median} ({np.isfinite(times).sum()}/{len(runs)})"}
    return row | {"by seed": " ".join(f"{run['final']:.4g}" for run in sorted(runs, key=lambda run: run["seed"]))}


def main(options: Options) -> None:
    try:
        given = {env: float(value) for env, value in (target.rsplit("=", 1) for target in options.targets)}
    except ValueError:
        raise UserError("Write each of --targets as ENV=RETURN, such as Pendulum-v1=-200.") from None
    targets = {name: spec.reward_threshold for name, spec in gym.registry.items()} | given
    runs = read_all(options.runs)
    left_out, runs = [run["left_out"] for run in runs if "left_out" in run], [run for run in runs if "final" in run]
    notes = "".join(f"\nLeft out: {note}" for note in left_out)
    if not runs:
        raise UserError(f"No run has finished yet.{notes}")
    groups = grouped(runs)
    if unknown := given.keys() - groups.keys():
        raise UserError(f"--targets names {min(unknown)}, which no finished run has. Choose from {', '.join(groups)}.")
    rows = [
        {"env": env, "setting": name} | summarise(seeds, targets.get(env))
        for env, group in groups.items()
        for name, seeds in group.items()
    ]
    print(output.table(rows) + notes)
    output.write_json(options.out / "summary.json", "cpu", rows=rows, runs=runs)
    (options.out / "table.md").write_text("\n".join([output.table(rows), *map(output.escaped, notes.splitlines())]))
    charts.curves(groups, "steps", "env steps", options.out / "steps.png")
    charts.curves(groups, "seconds", "wall time (s)", options.out / "time.png")
