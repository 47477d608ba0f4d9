"""usage: ./benchmark.sh [COMMAND] [options] [-- script flags]

  ablate [SCRIPT]   steps a second of the baseline, each switch alone, and all (the default command)
  check SCRIPT      does each fast mode of a script, edited or not, still match its baseline?
  micro             the small questions behind the switches
  peers             speed beside Stable-Baselines3 and SBX
  gpu               the GPU tests and the GPU table
  sweep             run scripts x environments x modes x seeds, here or on Slurm
  report RUNS...    curves and a table of returns from run folders
  evaluate RUN      evaluate or film a saved run

Each command takes --help.
"""

import importlib
import inspect
import sys

import tyro

COMMANDS = ("ablate", "check", "micro", "peers", "gpu", "sweep", "report", "evaluate")


def main(argv: list[str]) -> None:
    split = argv.index("--") if "--" in argv else len(argv)
    options, flags = argv[:split], argv[split + 1 :]
    if options[:1] in (["-h"], ["--help"]):
        return print(__doc__)
    command = options.pop(0) if options and not options[0].startswith("-") else "ablate"
    if command not in COMMANDS:
        sys.exit(f"error: no command {command}. Choose from {', '.join(COMMANDS)}.")
    try:
        module = importlib.import_module(f"bench.{command}")
    except ModuleNotFoundError as error:
        sys.exit(f"error: {command} needs {error.name}. Run pip install '.[bench]' in the checkout.")
    takes_flags = "flags" in inspect.signature(module.main).parameters
    if flags and not takes_flags:
        sys.exit(f"error: {command} takes no script flags. Drop everything from --.")
    try:
        parsed = tyro.cli(module.Options, args=options, prog=f"benchmark.sh {command}", description=module.__doc__)
        module.main(parsed, *[flags] * takes_flags)
    except Exception as error:
        if type(error).__name__ != "UserError":  # each script has its own class
            raise
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
