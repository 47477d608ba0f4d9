"""The GPU tests of the four algorithms and the vector scripts, then their speed tables. Needs the dev extra."""

import dataclasses
import subprocess
import sys
from pathlib import Path

from tools.common import extras, loading, output

from . import ablate, race

FEWER_LAUNCHES = {"combo_kernels": True, "split_reductions": False}  # Inductor's options, not yet timed on a GPU


@dataclasses.dataclass
class Options:
    out: Path = Path("results/gpu.json")


def fewer_launches(device: str, rounds: int = 7) -> list[output.Row]:
    """Whether SAC gains from launching fewer, larger kernels."""
    rows = []
    for mode in dict.fromkeys([("--compile",), tuple(race.fastest(device))]):
        flags = [*mode, "--device", device]
        fused = race.script_job("sac", *flags) | {"inductor": FEWER_LAUNCHES}
        usual, fewer = race.race({"usual": race.script_job("sac", *flags), "fewer": fused}, rounds, 0.3, 0).values()
        rows.append(
            {"mode": " ".join(mode), "usual": usual.sps, "fewer launches": fewer.sps, "ratio": fewer.over(usual)}
        )
    return rows


def main(options: Options) -> None:
    extras.require("cuda")
    tests = [sys.executable, "-m", "pytest", "-m", "gpu", "-k", "not atari and not lstm", "-n", "8"]
    failed = subprocess.run(tests, cwd=loading.ROOT).returncode
    names = (*loading.CORE, "ppo_vector", "sac_vector")
    ablate.main(ablate.Options(names, each=False, cores=0, device="cuda", out=options.out), [])
    print(output.table(rows := fewer_launches("cuda")))
    output.write_json(options.out.with_stem(f"{options.out.stem}-launches"), "cuda", rows=rows)
    if failed:
        sys.exit("The GPU tests failed, so don't trust the table.")
