"""Find run folders, and read chosen columns of their logs."""

import array
import contextlib
import dataclasses
import io
import json
import math
import os
import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..common.errors import UserError

FORMAT = 3  # of the folders that today's scripts write
EVALUATIONS = "evaluations.jsonl"  # where `evaluate --snapshots` keeps its results
LABEL = "label.txt"
TAGS = "wandb/tags.txt"  # those that a sweep gave the run
STEP = "global_step"
TIME = "charts/wall_time"


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return config | {"env_id": config["env_id"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder} is no run: it has no readable config.json. Give a run's own folder.") from error


class _Anything:
    """Stands for a tensor, or any other object in a checkpoint."""

    def __init__(self, *_: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = __init__


class _Outline(pickle.Unpickler):
    """Reads Python's own types, and imports and calls nothing."""

    def find_class(self, module: str, name: str) -> type:
        return _Anything

    def persistent_load(self, storage: Any) -> None:
        return None


def saved_step(path: Path, default: Any) -> Any:
    """The step of a .pt file, read without torch or its tensors."""
    with zipfile.ZipFile(path) as archive:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        state = _Outline(io.BytesIO(archive.read(name))).load()
    return state.get(STEP, default) if isinstance(state, dict) else default


def run_folders(path: Path) -> set[Path]:
    """Through links too, each folder once."""
    seen = set()
    found = set()
    for name, subfolders, files in os.walk(path, followlinks=True):
        folder = Path(name).resolve()
        if folder in seen:
            subfolders.clear()
        elif "config.json" in files:
            found.add(folder)
        seen.add(folder)
    return found


@dataclasses.dataclass
class Columns:
    points: dict[str, np.ndarray]  # for each metric, [rows, 3]: the step, the seconds and the value
    last: tuple[float, float]  # the step and seconds of the last row
    skipped: list[str]  # notes on values that aren't finite numbers


def read(path: Path, metrics: Iterable[str]) -> Columns:
    """Streams the file, and parses only the rows that name one of the metrics."""
    points = {metric: array.array("d") for metric in metrics}
    spellings = {json.dumps(metric, ensure_ascii=plain) for metric in points for plain in (True, False)}
    bad: dict[str, list[int]] = {}
    tail = ["", ""]  # the last two lines: a live run may be in the middle of the last
    number = 0
    try:
        with open(path if path.exists() else os.devnull, encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if line.isspace():
                    continue
                tail = [tail[1], line]
                row = _parse(line) if any(spelling in line for spelling in spellings) else {}
                for metric in points.keys() & row.keys():
                    value = row[metric]
                    if isinstance(value, int | float) and math.isfinite(row[STEP] + row[TIME] + value):
                        points[metric].extend((row[STEP], row[TIME], value))
                    else:
                        bad.setdefault(metric, []).append(number)
        row = _parse(tail[1]) or _parse(tail[0]) or {STEP: 0, TIME: 0}
        last = (float(row[STEP]), float(row[TIME]))
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"Line {number} of {path} isn't a row with {STEP} and {TIME}. Mend it, or delete it."
        ) from error
    skipped = [
        f"{path}: {metric} isn't a finite number on line {lines[0]}" + f" and {len(lines) - 1} more" * (len(lines) > 1)
        for metric, lines in bad.items()
    ]
    return Columns({metric: np.reshape(x, (-1, 3)) for metric, x in points.items()}, last, skipped)


def _parse(line: str) -> dict:
    """Empty for a last line that is still being written."""
    try:
        return dict(json.loads(line))
    except ValueError:
        if line.endswith("\n"):
            raise
        return {}


def _kept_rows(folder: Path) -> list[dict]:
    """A torn row is passed over, so that its step is played again."""
    path = folder / EVALUATIONS
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError, TypeError):
            rows.append(dict(json.loads(line)))
    return rows


def evaluations(folder: Path, metric: str) -> dict[int, dict]:
    """The kept evaluations that have this metric, by step, less those of weights that a resume has trained again."""
    rows = {row[STEP]: row for row in _kept_rows(folder) if row.keys() >= {metric, STEP, TIME}}
    now = {step: checksum(folder, step) for step, row in rows.items() if "checksum" in row}
    return {step: row for step, row in rows.items() if now.get(step) in (None, row.get("checksum"))}


def checksum(folder: Path, step: int) -> int | None:
    """Of the tensors that the run has for this step, if it has any."""
    for path in (folder / f"snapshots/{step}.pt", folder / "weights.pt"):
        with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            if path.name != "weights.pt" or saved_step(path, None) == step:
                return sum(entry.CRC for entry in archive.infolist() if "/data/" in entry.filename)
    return None


def label(folder: Path) -> str | None:
    """What a study calls this run's method."""
    path = folder / LABEL
    return path.read_text("utf-8") if path.exists() else None


def metric_names(folder: Path) -> list[str]:
    """All that the run has logged or kept."""
    names = {name for row in _kept_rows(folder) for name in row}
    path = folder / "metrics.jsonl"
    with open(path if path.exists() else os.devnull, encoding="utf-8-sig") as file:
        for line in filter(str.strip, file):
            names.update(_parse(line))
    return sorted(name for name in names if "/" in name)
