"""Each run as one curve and its final value, counted once and grouped with the other seeds of its setting."""

import json
import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from ..common import records
from ..common.errors import UserError
from ..common.tables import Row
from ..runs import logs, modules
from . import settings

POINTS = 50  # per curve
RETURN = "charts/episodic_return"
GREEDY = "eval/return_mean"
SO_FAR = "charts/return_so_far"  # what a run logs until an episode ends
STOPPED = "charts/stopped_early"  # a run that logs it has finished

Groups = dict[str, dict[str, list[Row]]]  # the runs, by env and then by setting


def read_run(folder: Path, metric: str = RETURN) -> Row:
    """Its curve is `returns` against `steps` and `seconds`, whatever the metric. Or `left_out` says why it has none."""
    try:
        config = logs.read_config(folder)
        total = config["total_timesteps"]
        run = {
            "env": config["env_id"],
            "script": config["exp_name"],
            "mode": settings.mode(config),
            "seed": config["seed"],
            "device": config["device"],
            "machine": config.get("versions", {})
            | {name: config[name] for name in ("device", "gpu") if config.get(name)},
            "settings": settings.settings(config),
            "switches": settings.switches(config),
            "code": settings.code(folder),
            "metric": metric,
            "label": logs.label(folder),
            "modules": modules.recorded(folder, config),
        }
    except (ValueError, KeyError, SyntaxError) as error:
        raise UserError(f"{folder} isn't a readable run ({error}). Leave it out, or mend it.") from None
    log = logs.read(folder / "metrics.jsonl", {metric, GREEDY, STOPPED})
    step, wall = log.last
    if step < total and not len(log.points[STOPPED]):
        return run | {"left_out": f"{folder}: unfinished, {step:.0f}/{total}"}
    if _save_was_cut(folder, step):
        return run | {"left_out": f"{folder}: unfinished, as its last save was cut short"}

    points = _with_kept_evaluations(log.points[metric], folder, metric)
    if not len(points):
        missing = f"episode, so see --metric {SO_FAR}" if metric == RETURN else metric
        return run | {"left_out": f"{folder}: no {missing}", "lacks": folder}
    if _is_evaluation(metric) and points[-1, 0] < step:
        return run | {"left_out": f"{folder}: its last step isn't evaluated"}
    greedy = _with_kept_evaluations(log.points[GREEDY], folder, GREEDY)
    greedy = greedy[greedy[:, 0] == step, 2]
    run |= _curve(points, step, metric)
    gaps = np.diff([0, *points[:, 0], step])
    if metric == RETURN and gaps[-1] > max(0.1 * step, 2 * gaps[:-1].max()):
        late = f"no episode ended after step {points[-1, 0]:.0f} of {step:.0f}"
        run["stale"] = f"{folder}: {late}, so its final value is from then. Give the env a time limit."
    return run | {"greedy": greedy[-1] if len(greedy) else None, "wall": wall, "skipped": log.skipped}


def _save_was_cut(folder: Path, step: float) -> bool:
    """Whether the log has reached a step that the weights or the checkpoint haven't."""
    files = [path for path in (folder / "weights.pt", folder / "checkpoint.pt") if path.exists()]
    if not files:
        return (folder / "weights.partial").exists()
    return not all(zipfile.is_zipfile(path) and logs.saved_step(path, step) >= step for path in files)


def _is_evaluation(metric: str) -> bool:
    return metric.startswith(("eval/", "eval-"))


def _with_kept_evaluations(points: np.ndarray, folder: Path, metric: str) -> np.ndarray:
    """In order of step. At a step that both have, what `evaluate` kept replaces the run's own."""
    kept = logs.evaluations(folder, metric) if _is_evaluation(metric) else {}
    rows = [(step, row[logs.TIME], row[metric]) for step, row in kept.items()]
    own = points[~np.isin(points[:, 0], list(kept))]
    points = np.concatenate([own, np.reshape(rows, (-1, 3))])
    return points[np.argsort(points[:, 0], kind="stable")]


def _curve(points: np.ndarray, last_step: float, metric: str) -> Row:
    steps, seconds, values = points.T
    if _is_evaluation(metric):  # each evaluation is a point, and the last is the result
        bins = steps
        late = values[steps == steps[-1]]
    else:
        bins = np.minimum(steps * POINTS // last_step, POINTS - 1)
        late = values[steps >= min(0.9 * last_step, steps[-1])][-100:]  # the last 100, within the last tenth
    _, index, counts = np.unique(bins, return_inverse=True, return_counts=True)
    columns = {"steps": steps, "seconds": seconds, "returns": values}
    curve = {name: (np.bincount(index, column) / counts).tolist() for name, column in columns.items()}
    return curve | {"final": late.mean()}


def read_all(paths: tuple[Path, ...], metric: str = RETURN) -> list[Row]:
    summarised = []
    folders: dict[Path, None] = {}  # in the order given, which a study's methods and envs keep
    for path in paths:
        if path.is_file() and path.suffix == ".json":
            summarised += _read_summary(path, metric)
        elif found := logs.run_folders(path):
            folders |= dict.fromkeys(sorted(found))
        else:
            raise UserError(f"No runs in {path}. Give run folders, folders that hold them, or a summary.json.")
    runs = [read_run(folder, metric) for folder in folders] + summarised
    _mark_edited_modules(runs)
    return once_each(runs)


def _mark_edited_modules(runs: list[Row]) -> None:
    """Where runs have had different versions of a module, its checksum becomes one of their settings."""
    versions = defaultdict(set)
    for run in runs:
        for name, checksum in run.get("modules", {}).items():
            versions[name].add(checksum)
    for run in runs:
        run["edited"] = {
            f"{name}.py": f"{x:x}" for name, x in run.get("modules", {}).items() if len(versions[name]) > 1
        }


def _read_summary(path: Path, metric: str) -> list[Row]:
    try:
        runs = json.loads(path.read_bytes())["runs"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} isn't a report's summary.json. Give that, or run folders.") from error
    if others := {run.get("metric", RETURN) for run in runs} - {metric}:
        raise UserError(f"{path} holds only {min(others)}. Give that as --metric, or give the run folders.")
    return runs


def once_each(runs: list[Row]) -> list[Row]:
    """Drops copies of a run, and leaves out a second run of one seed, which is no new sample."""
    kept = []
    alike: dict[tuple, list[Row]] = defaultdict(list)
    seen = set()
    for run in runs:
        if "final" not in run:
            kept.append(run)
            continue
        name = (run["env"], run["script"], run["mode"], run["seed"])
        copies = alike[*name, repr(outcome(run))]
        if any(not contradict(copy, run) for copy in copies):
            continue
        setting = (*name, json.dumps([kind(run), run.get("label")], sort_keys=True))
        if setting in seen:
            kept.append({"left_out": f"a second run of {run['script']} on {run['env']} with seed {run['seed']}"})
            continue
        seen.add(setting)
        copies.append(run)
        kept.append(run)
    return kept


def outcome(run: Row) -> list:
    return records.rounded([run["wall"], run["returns"]])


def contradict(a: Row, b: Row) -> bool:
    """A summary.json may hold fewer facts about a run than its folder does."""
    a, b = (records.rounded(dict(run["settings"])) | ({"code": run["code"]} if "code" in run else {}) for run in (a, b))
    return any(a[name] != b[name] for name in a.keys() & b.keys())


def kind(run: Row) -> Row:
    """All that must agree for two runs of a script to be averaged."""
    machine = {"code": run.get("code"), "device": run["device"].split(":")[0]}
    return run["settings"] | run.get("switches", {}) | run.get("edited", {}) | machine


def varied(runs: list[Row]) -> set[str]:
    """The names of what these runs don't all share."""
    first, *rest = kinds = [kind(run) for run in runs]
    shared = {name for name in first if all(name in other and other[name] == first[name] for other in rest)}
    return set().union(*kinds) - shared


def grouped(runs: list[Row]) -> Groups:
    """By env, then by label or script, mode and whatever else differs, so that only seeds are ever averaged."""
    kin = defaultdict(list)
    trainers = defaultdict(set)
    for run in runs:
        kin[run["env"], run["script"], run.get("label")].append(run)
        trainers[run["env"], run.get("label")].add((run["script"], run["mode"]))
    groups: Groups = defaultdict(lambda: defaultdict(list))
    differences = {key: varied(family) for key, family in kin.items()}
    within_modes = {
        (key, mode): varied([run for run in family if run["mode"] == mode])
        for key, family in kin.items()
        for mode in {run["mode"] for run in family}
    }
    for run in runs:
        key = (run["env"], run["script"], run.get("label"))
        name = [run["script"], run["mode"]]
        if run.get("label"):
            name = [run["label"], *name] if len(trainers[run["env"], run["label"]]) > 1 else [run["label"]]
        told_by_mode = run.get("switches", {}).keys() - within_modes[key, run["mode"]]
        named = differences[key] - told_by_mode
        words = [f"{k}={v}" for k, v in kind(run).items() if k in named]
        groups[run["env"]][" ".join(name + words)].append(run)
    return groups
