"""./benchmark.sh: the benchmarks, and every command of `briskrl`."""

import sys

from briskrl import command

USAGE = f"""{command.USAGE}
  ablate [SCRIPT]   steps a second of the baseline, of each switch, and of all; the default command
  peers             speed beside Stable-Baselines3, SBX, RLtools, rsl_rl and pure JAX
  chart FILE        draw the JSON that peers wrote
  solve             seconds from launch to a solved task, beside Stable-Baselines3 and SBX
  start SCRIPTS...  seconds from launch to exit of a very short compiled run
  micro             where a step's time goes
  pixels            on Pong, our own Python in a step, and Rainbow's update beside DQN's
  predict           microseconds for a loaded policy to act, beside Stable-Baselines3
  versions          train and check every script on the oldest and the newest libraries
  gpu               the GPU tests and the GPU table"""
_NAMES = ("ablate", "peers", "chart", "solve", "start", "micro", "pixels", "predict", "versions", "gpu")
BENCHMARKS = {name: f"bench.{name}" for name in _NAMES}


def main(argv: list[str]) -> None:
    if not argv or (argv[0].startswith("-") and argv[0] not in ("-h", "--help")):
        argv = ["ablate", *argv]
    command.main(argv, command.COMMANDS | BENCHMARKS, USAGE)


if __name__ == "__main__":
    main(sys.argv[1:])
