"""The GPU tests of the four core scripts, then their speed table. Needs the dev extra."""

import dataclasses
import subprocess
import sys
from pathlib import Path

from bench import ablate, race, scripts


@dataclasses.dataclass
class Options:
    out: Path = Path("results/gpu.json")


def main(options: Options) -> None:
    race.require("cuda")
    tests = [sys.executable, "-m", "pytest", "-m", "gpu", "-k", "not atari and not lstm", "-n", "8"]
    failed = subprocess.run(tests, cwd=scripts.ROOT).returncode
    ablate.main(ablate.Options(each=False, cores=0, device="cuda", out=options.out), [])
    if failed:
        sys.exit("The GPU tests failed, so don't trust the table.")
