"""Steady steps a second of the baseline, each switch alone, and all together, in fresh processes that take turns."""

import dataclasses
import os
import tempfile
import time
from pathlib import Path
from typing import Annotated

import tyro

from .. import arguments, extras, loading, output
from ..errors import UserError
from ..interface import describe
from . import race


@dataclasses.dataclass
class Options:
    scripts: Annotated[tuple[str, ...], tyro.conf.Positional] = loading.CORE  # paths, or names such as sac_mini
    each: bool = True  # time each switch alone too
    rounds: int = 7  # timed windows per mode
    seconds: float = 0.3  # least length of a window
    cores: int = 1  # cores that every run is pinned to; 0 for no pinning
    device: str = "cpu"
    track: bool = False  # log the runs to one wandb group; they then run one after another
    out: Path = Path("results/ablate.json")  # the chart goes beside it


def measure(script: str, options: Options, flags: list[str], group: str) -> list[output.Row]:
    module = loading.load(script)
    arguments.parse(module, flags)  # refuse bad flags before any process starts
    best = "compile+cudagraphs" if options.device.startswith("cuda") else "compile"
    modes = ["baseline"]
    if options.each:
        modes += [f"baseline+{name}" for name in describe(module).eager_switches(options.device)]
        modes += ["baseline+compile"]
        if best != "compile":
            modes += ["baseline+cudagraphs"]
        elif "fuse_thin" in arguments.fields(module):
            modes += ["baseline+compile+fuse_thin"]
        modes += ["eager"]
    flags = [*flags, "--device", options.device]
    tracking = ["--track", *arguments.flags_for(module, wandb_group=group)] * options.track
    os.environ["WANDB_RUN_GROUP"] = group  # for a mini
    with tempfile.TemporaryDirectory() as cache:
        cold = race.Contestant(race.script_job(script, *flags, *arguments.mode_flags(best)), options.cores, cache)
        cold.close()
        jobs = {m: race.script_job(script, *flags, *arguments.mode_flags(m), *tracking) for m in [*modes, best]}
        field = race.race(jobs, options.rounds, options.seconds, options.cores, cache, turns=not options.track)
    base, rows = field["baseline"], []
    for mode, run in field.items():
        row = {"script": loading.find(script).stem, "mode": mode, "steps/s": run.sps, "range": run.spread}
        rows.append(row | {"ratio": run.over(base), "peak MB": run.peak_mb, "_rates": run.rates})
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
    print(output.table([{k: v for k, v in row.items() if k not in timing} for row in rows]), end="\n\n")
    print(output.table([{k: row[k] for k in ("script", *timing)} for row in rows if timing[0] in row]))


def write(rows: list[output.Row], options: Options) -> None:
    output.write_json(options.out, options.device, rows=rows)
    try:
        extras.need("The chart", "matplotlib")
    except UserError as error:
        return print(error)
    from . import charts

    charts.ablation(rows, output.machine(options.device), options.out.with_suffix(".png"))
