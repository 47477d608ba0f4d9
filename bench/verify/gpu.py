"""The GPU tests of the four algorithms in both sizes, then their speed table. Needs the dev extra."""

import dataclasses
import subprocess
import sys
from pathlib import Path

from .. import scripts
from ..speed import ablate


@dataclasses.dataclass
class Options:
    out: Path = Path("results/gpu.json")


def main(options: Options) -> None:
    scripts.require("cuda")
    if not (scripts.ROOT / "tests").is_dir():
        raise scripts.UserError("The GPU tests aren't installed. Run ./benchmark.sh gpu in a checkout.")
    tests = [sys.executable, "-m", "pytest", "-m", "gpu", "-k", "not atari and not lstm", "-n", "8"]
    failed = subprocess.run(tests, cwd=scripts.ROOT).returncode
    names = (*[f"{name}_mini" for name in scripts.CORE], *scripts.CORE)
    ablate.main(ablate.Options(names, each=False, cores=0, device="cuda", out=options.out), [])
    if failed:
        sys.exit("The GPU tests failed, so don't trust the table.")
