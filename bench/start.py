"""Seconds from launch to exit of a very short compiled run, with an empty cache, a warm one, and after an edit."""

import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import tyro

from briskrl.common import arguments, loading, records, tables
from briskrl.common.errors import UserError

from . import race


@dataclasses.dataclass
class Options:
    scripts: tyro.conf.Positional[tuple[str, ...]]  # paths, or names such as sac; they take turns
    rounds: int = 1
    out: Path = Path("results/start.json")


def seconds(script: str, cache: str, *flags: str) -> float:
    module = loading.load(script)
    short = arguments.flags_for(module, total_timesteps=140, learning_starts=100, eval_episodes=0)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, module.__file__, "--compile", *short, *flags, "--run-dir", folder]
        env, began = os.environ | race.cache_variables(cache), time.perf_counter()
        result = subprocess.run(command, env=env, capture_output=True, text=True, preexec_fn=lambda: race.pin(1))
    if result.returncode:
        raise UserError(f"{script} failed:\n{result.stderr[-1000:].strip()}")
    return time.perf_counter() - began


def main(options: Options, flags: list[str]) -> None:
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for script in options.scripts * options.rounds:
        with tempfile.TemporaryDirectory() as cache:
            for column, edit in {"cold s": [], "warm s": [], "edited s": ["--hidden-sizes", "72", "72"]}.items():
                times[script][column].append(seconds(script, cache, *flags, *edit))
    rows = [{"script": script} | {k: statistics.median(x) for k, x in row.items()} for script, row in times.items()]
    print(tables.table(rows))
    records.write_json(options.out, "cpu", rows=rows)
