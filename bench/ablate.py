"""Steady steps a second of the baseline, each switch alone, and all together, in fresh processes that take turns."""

import dataclasses
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Annotated

import tyro

from briskrl.common import arguments, extras, loading, records, tables
from briskrl.common.errors import UserError
from briskrl.runs.interface import describe

from . import race


@dataclasses.dataclass
class Options:
    scripts: Annotated[tuple[str, ...], tyro.conf.Positional] = loading.CORE  # paths, or names such as sac
    each: bool = True  # time each switch too: alone over the baseline, and left out of the fastest mode
    alone: bool = True  # with --no-alone, only left out: much quicker at a large size
    rounds: int = 7  # timed windows per mode
    seconds: float = 0.3  # least length of a window
    cores: int = 1  # cores that every run is pinned to; 0 for no pinning
    device: str = "cpu"
    track: bool = False  # log the runs to one wandb group; they then run one after another
    peers: Path | None = None  # the JSON of `peers`, for a panel of the chart
    out: Path = Path("results/ablate.json")  # the chart goes beside it


def measure(script: str, options: Options, flags: list[str], group: str) -> list[tables.Row]:
    module = loading.load(script)
    best = "compile+cudagraphs" if options.device.startswith("cuda") else "compile"
    flags = [*flags, "--device", options.device]
    fastest = arguments.parse(module, [*flags, *arguments.mode_flags(best)])  # bad flags stop here
    modes = ["baseline"]
    if options.each and options.alone:
        modes += [f"baseline+{name}" for name in [*describe(module).eager_switches(options.device), *best.split("+")]]
        modes += ["eager"]
    if options.each:
        lesser = [name for name in describe(module).switches if name not in best.split("+")]
        modes += [f"{best}+no_{name}" for name in lesser if getattr(fastest, name)]
        modes += ["compile+no_cudagraphs"] * fastest.cudagraphs
    tracking = ["--track"] * options.track
    os.environ["WANDB_RUN_GROUP"] = group
    with tempfile.TemporaryDirectory() as cache:
        cold = race.Contestant(race.script_job(script, *flags, *arguments.mode_flags(best)), options.cores, cache)
        cold.close()
        jobs = {m: race.script_job(script, *flags, *arguments.mode_flags(m), *tracking) for m in [*modes, best]}
        field = race.race(jobs, options.rounds, options.seconds, options.cores, cache, turns=not options.track)
    base, rows = field["baseline"], []
    for mode, run in field.items():
        row = {"script": loading.find(script).stem, "mode": mode, "steps/s": run.sps, "range": run.spread}
        row |= {"ratio": run.over(base), "peak MB": run.peak_mb, "_rates": run.rates}
        rows.append(row | ({"its gain": field[best].over(run)} if "+no_" in mode else {}))
    gain = 1 / base.sps - 1 / field[best].sps  # seconds saved per step
    for cache_state, run in (("cold", cold), ("warm", field[best])):
        compiling = run.startup - base.startup
        rows[-1][f"{cache_state} start s"] = run.startup
        rows[-1][f"{cache_state} compile s"] = compiling
        rows[-1][f"{cache_state} pays at step"] = round(max(compiling, 0) / gain) if gain > 0 else "never"
    return rows


def main(options: Options, flags: list[str]) -> None:
    extras.require(options.device)
    group, rows = f"ablate-{int(time.time())}", []
    for script in options.scripts:
        rows += measure(script, options, flags, group)
        write(rows, options)
    timing = [key for key in rows[-1] if key.startswith(("cold", "warm"))]
    print(tables.table([{k: v for k, v in row.items() if k not in timing} for row in rows]), end="\n\n")
    print(tables.table([{k: row[k] for k in ("script", *timing)} for row in rows if timing[0] in row]))


def write(rows: list[tables.Row], options: Options) -> None:
    records.write_json(options.out, options.device, rows=rows)
    try:
        extras.need("The chart", "matplotlib")
    except UserError as error:
        return print(error)
    from . import charts

    peers = json.loads(options.peers.read_bytes())["rows"] if options.peers else []
    charts.ablation(rows, peers, records.machine(options.device), options.out.with_suffix(".png"))
