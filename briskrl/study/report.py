"""Figures and tables of any logged metric, from run folders or from an earlier report's summary.json."""

import dataclasses
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Literal

import gymnasium as gym
import numpy as np
import tyro

from ..common import files, records, tables
from ..common.errors import UserError
from ..common.tables import Row
from ..runs import logs
from . import aggregate, atari, charts, labels, paper
from .results import GREEDY, RETURN, SO_FAR, grouped, read_all

EXAMPLES = {"targets": "Toy-v0=-200", "ranges": "CartPole-v1=22,500"}
_AXIS_NAMES = {RETURN: "training return", GREEDY: "evaluation return"}


@dataclasses.dataclass
class Options:
    runs: tyro.conf.Positional[tuple[Path, ...]]  # run folders, folders that hold them, or summary.json files
    targets: tuple[str, ...] = ()  # values to reach, as Pendulum-v1=-200; for a return, the env's reward_threshold
    out: Path = Path("results/report")
    metric: str = RETURN  # any that the runs logged, or that `evaluate --snapshots` kept
    format: Literal["png", "pdf", "svg"] = "png"
    labels: tuple[str, ...] = ()  # pairs of a setting's words and its label: learning_rate=1e-3 "High rate"
    y_label: str | None = None  # the metric's name by default
    smooth: int = 1  # points in a moving average of each curve, in the figures only
    ranges: tuple[str, ...] = ()  # the values that score 0 and 1 across envs, as CartPole-v1=22,500
    against: str | None = None  # words of the setting that the others are compared with; the first by default
    band: Literal["interval", "stderr", "seeds", "none"] = "interval"  # how a figure shows the spread over seeds
    decimals: int | None = None  # in paper.md and paper.tex; by default, enough for each mean and interval
    lower_is_better: bool = False  # which end is bold there


def summarise(runs: list[Row], target: float | None) -> Row:
    finals = np.array([run["final"] for run in runs])
    row: Row = {"seeds": len(runs), "mean": finals.mean(), "std": finals.std(), "IQM": aggregate.iqm(finals)}
    if len(runs) > 1:
        row["95% interval"] = aggregate.spelled(aggregate.interval(np.mean, [finals]))
    greedy = [run["greedy"] for run in runs]
    row["greedy"] = None if None in greedy else np.mean(greedy)
    row["wall s"] = np.median([run["wall"] for run in runs])
    if target is not None:
        times = [next((t for t, r in zip(run["seconds"], run["returns"]) if r >= target), np.inf) for run in runs]
        median = f"{np.median(times):.0f}" if np.isfinite(np.median(times)) else "never"
        row |= {"target": target, "s to target": f"{median} ({np.isfinite(times).sum()}/{len(runs)})"}
    return row | {"by seed": " ".join(tables.cell(run["final"]) for run in sorted(runs, key=lambda run: run["seed"]))}


def by_env(flag: str, words: tuple[str, ...], example: str, groups: Collection[str]) -> dict:
    """Each ENV=NUMBERS of a flag, with as many different numbers as the example has."""
    found = {}
    for word in words:
        env, _, text = word.rpartition("=")
        try:
            found[env] = tuple(map(float, text.split(",")))
        except ValueError:
            found[env] = ()
        wanted = example.count(",") + 1
        if not env or not len(found[env]) == len({*filter(math.isfinite, found[env])}) == wanted:
            raise UserError(f"Can't read {flag} {word}. Write it as in {example}.")
        if env not in groups:
            raise UserError(f"{flag} names {env}, which no run with this metric has. Choose from {', '.join(groups)}.")
    return found


def _nothing_to_report(runs: list[Row], metric: str, notes: list[str]) -> UserError:
    folder = next((run["lacks"] for run in runs if "lacks" in run), None)
    if not folder:
        return UserError("\n".join(["No run has finished yet.", *notes]))
    if metric == GREEDY:
        return UserError(f"No run has {metric}. Run briskrl evaluate --snapshots on them first.")
    return UserError(f"No run has numbers for {metric}. Choose from {', '.join(logs.metric_names(folder))}.")


def _was_evaluated_whole(folder: Path) -> bool:
    """Whether the run's last evaluation played every episode to its end."""
    cut = logs.read(folder / "metrics.jsonl", ["eval/cut"]).points["eval/cut"]
    return len(cut) > 0 and cut[-1, 2] == 0


def _write_tables(path: Path, rows: list[Row], notes: list[str]) -> str:
    """Returns them as text, for when all files are written: whoever reads the output may stop early."""
    markdown = "\n\n".join([tables.table(rows), *map(tables.escaped, notes)])
    files.write(path.with_suffix(".md"), markdown + "\n")
    printed = [{k: x for k, x in row.items() if k not in ("by seed", "target", "s to target")} for row in rows]
    files.write(path.with_suffix(".tex"), tables.latex(printed, notes))
    return "\n".join([tables.table(rows), *notes])


def refuse_nonsense(options: Options) -> None:
    if not 0 <= (options.decimals or 0) <= 12:
        raise UserError(f"--decimals is {options.decimals}. Choose from 0 to 12.")
    if not 1 <= options.smooth <= 1000:
        raise UserError(f"--smooth is {options.smooth}. Give a number of points, from 1 to 1000.")
    if options.out.is_file():
        raise UserError(f"{options.out} is a file. Give --out a folder.")


def main(options: Options) -> None:
    refuse_nonsense(options)
    everything = read_all(options.runs, options.metric)
    runs = [run for run in everything if "final" in run]
    notes = [f"Left out: {run['left_out']}" for run in everything if "left_out" in run]
    notes += [f"Skipped: {note}" for run in runs for note in run.pop("skipped", [])]
    notes += [f"Note: {run.pop('stale')}" for run in runs if "stale" in run]
    if not runs and options.metric == RETURN and any("lacks" in run for run in everything):
        played_out = all(_was_evaluated_whole(run["lacks"]) for run in everything if "lacks" in run)
        metric = GREEDY if played_out else SO_FAR
        main(dataclasses.replace(options, metric=metric))
        return print(f"Too few training episodes have ended in these runs, so this report is of {metric}.")
    if not runs:
        raise _nothing_to_report(everything, options.metric, notes)
    groups = labels.renamed(grouped(runs), options.labels)

    targets = {}
    if options.metric in _AXIS_NAMES:
        targets = {name: spec.reward_threshold for name, spec in gym.registry.items()}
    targets |= {
        env: value for env, (value,) in by_env("--targets", options.targets, EXAMPLES["targets"], groups).items()
    }
    ranges = by_env("--ranges", options.ranges, EXAMPLES["ranges"], groups)
    rows = [
        {"env": env, "setting": name} | summarise(seeds, targets.get(env, targets.get(env.rpartition(":")[2])))
        for env, group in groups.items()
        for name, seeds in group.items()
    ]
    is_return = options.metric == RETURN or re.fullmatch(r"eval.*/(return_mean|episodic_return)", options.metric)
    games = atari.ranges(groups.keys() - ranges.keys()) if is_return else {}
    compares = len(groups) > 1 or options.against or ranges or games
    scores, method = aggregate.compare(groups, games | ranges, options.against) if compares else ([], [])
    if scores and games:
        method.insert(0, f"Atari scores are human-normalised: 0 is random play and 1 a human's, from {atari.SOURCE}.")

    out = options.out
    texts = [_write_tables(out / "table", rows, notes if scores else notes + method)]
    paper.write(groups, out / "paper", options.decimals, options.lower_is_better)
    if scores:
        texts.append(_write_tables(out / "aggregate", scores, method))
        charts.intervals(groups, scores, out / f"aggregate.{options.format}")
        charts.profiles(groups, scores, out / f"profile.{options.format}")
    y_label = options.y_label or _AXIS_NAMES.get(options.metric, options.metric)
    for name, x, label in [("steps", "steps", "env steps"), ("time", "seconds", "median wall time (s)")]:
        charts.curves(groups, x, label, out / f"{name}.{options.format}", y_label, options.smooth, options.band)
    own = [run.get("machine", {"device": run["device"]}) for run in runs]
    machine = {name: ", ".join(sorted({x[name] for x in own if name in x})) for name in sorted(set().union(*own))}
    summary: Row = {"machine": records.machine("cpu") | machine, "rows": rows, "aggregate": scores, "runs": runs}
    records.write_json(out / "summary.json", "cpu", "\n\n".join(texts), **summary)
