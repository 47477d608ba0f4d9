"""Seconds from launch to a solved task, compiling included, for our scripts, Stable-Baselines3 and SBX.

A task is solved when the last 10 training episodes average its target. Each run is a fresh process on one core.
"""

import dataclasses
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Literal, NamedTuple

from briskrl.common import arguments, extras, loading, records, tables
from briskrl.common.errors import UserError
from briskrl.common.tables import Row

from . import race


class Case(NamedTuple):
    algo: str
    target: float
    flags: str  # where the defaults ask for something that a peer lacks


CASES = {
    "dqn-cartpole": Case("dqn", 475, "--hidden-sizes 120 120"),  # SBX has one width
    "ppo-cartpole": Case("ppo", 475, "--no-anneal-lr --no-clip-vloss --vf-coef 1"),  # we halve the value loss
    "sac-pendulum": Case("sac", -200, "--policy-lr 1e-3"),  # SB3 has one rate
}


@dataclasses.dataclass
class Options:
    cases: tuple[str, ...] = tuple(CASES)
    seeds: tuple[int, ...] = (1, 2, 3, 4, 5)
    contestants: tuple[Literal["ours", "ours, eager", "sb3", "sbx"], ...] = ("ours", "ours, eager", "sb3", "sbx")
    warm: bool = True  # run each seed again, on the cache that it filled
    out: Path = Path("results/solve.json")


def launch(job: Row, cache: str) -> Row:
    """The seconds and env steps that it took, which are infinite if training ended first."""
    env = race.environment(1, cache) | {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-m", f"{__package__}.finish_line", json.dumps(job)]
    began = time.perf_counter()
    result = subprocess.run(command, env=env, capture_output=True, text=True, preexec_fn=lambda: race.pin(1))
    seconds = time.perf_counter() - began
    if result.returncode:
        raise UserError(f"A timed run failed:\n{result.stderr[-1000:].strip()}")
    _, solved, steps = result.stdout.rpartition("Solved at step ")
    return {"seconds": seconds, "steps": int(steps)} if solved else {"seconds": math.inf, "steps": math.inf}


def _job(case: Case, contestant: str, seed: int) -> Row:
    flags = [*case.flags.split(), f"--seed={seed}"]
    if contestant.startswith("ours"):
        return {"target": case.target} | race.script_job(case.algo, *flags, *["--compile"] * (contestant == "ours"))
    config = dataclasses.asdict(arguments.parse(loading.load(case.algo), flags))
    return {"target": case.target, "peer": contestant, "algo": case.algo, "config": config}


def measure(name: str, options: Options) -> list[Row]:
    """Each seed runs on an empty compile cache, then on the one that it filled. One that has none runs once."""
    runs: dict[str, list[tuple[Row, Row]]] = {contestant: [] for contestant in options.contestants}
    for seed in options.seeds:
        for contestant in options.contestants:
            job = _job(CASES[name], contestant, seed)
            with tempfile.TemporaryDirectory() as cache:
                cold = launch(job, cache)
                cacheless = contestant in ("sb3", "ours, eager")
                again = options.warm and not cacheless and not math.isinf(cold["seconds"])  # it would fail again
                warm = launch(job, cache) if again else cold
            runs[contestant].append((cold, warm))
            print(f"  {name}, {contestant}, seed {seed}: {cold['seconds']:.0f} s", file=sys.stderr, flush=True)
    rows = [{"case": name, "contestant": contestant} | summarise(pairs) for contestant, pairs in runs.items()]
    return [{key: x for key, x in row.items() if options.warm or key != "warm s"} for row in rows]


def summarise(pairs: list[tuple[Row, Row]]) -> Row:
    def spelled(values: list[float]) -> str:
        median, *each = ["never" if math.isinf(x) else f"{x:,.0f}" for x in [statistics.median(values), *values]]
        return f"{median} ({'; '.join(each)})"

    cold, warm = zip(*pairs)
    return {
        "cold s": spelled([run["seconds"] for run in cold]),
        "warm s": spelled([run["seconds"] for run in warm]),
        "env steps": spelled([run["steps"] for run in cold]),
    }


def main(options: Options) -> None:
    if unknown := set(options.cases) - CASES.keys():
        raise UserError(f"No case {', '.join(unknown)}. Choose from {', '.join(CASES)}.")
    if not options.seeds:
        raise UserError("--seeds is empty. Give at least one.")
    extras.need("`solve`", "stable_baselines3", "sbx")
    rows = []
    for name in options.cases:
        rows += measure(name, options)
        records.write_json(options.out, "cpu", rows=rows)  # a later case may fail
    print("The median, then each seed.")
    print(tables.table(rows))
