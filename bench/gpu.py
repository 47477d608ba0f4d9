"""The GPU tests, then the GPU speed table. Needs the dev, peers and playground-cuda extras."""

import dataclasses
import subprocess
import sys
from pathlib import Path

from briskrl.common import extras, loading

from . import peers

CASES: tuple[str, ...] = ("sac-cheetah", "td3-cheetah", "dqn-cartpole", "ppo-cartpole", "ppo-cheetah")
CASES += ("ppo-vector", "ppo-vector-plain", "sac-vector", "ppo-large", "ppo-robot", "sac-large")
CASES += ("ppo-pong", "dqn-pong", "ppo-pong-64", "dqn-pong-8", "playground-large")


@dataclasses.dataclass
class Options:
    tests: bool = True
    cases: tuple[str, ...] = CASES  # of `peers`. All their contestants run at once, and each takes about 1 GB
    rounds: int = 5  # timed windows per contestant
    out: Path = Path("results/gpu.json")


def main(options: Options) -> None:
    extras.require("cuda")
    tests = [sys.executable, "-m", "pytest", "-m", "gpu", "--all", "-n", "auto"]
    if options.tests and subprocess.run(tests, cwd=loading.HOME).returncode:
        sys.exit("The GPU tests failed, so a speed would mean nothing.")
    table = peers.Options(options.cases, cores=0, rounds=options.rounds, seconds=0.25, device="cuda", out=options.out)
    table.modes = ("compile+no_cudagraphs", "cudagraphs", "cpu")
    table.together = True
    peers.main(table)
