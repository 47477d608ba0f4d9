"""usage: briskrl COMMAND [options] [-- script flags]

  check SCRIPT      does each fast mode of a script, edited or not, still match its baseline?
  sweep             run scripts x environments x modes x settings x seeds, here or on Slurm
  study FILE        train, evaluate and report all that a TOML file lists
  tuned [ALGO ENV]  the flags for a standard task
  evaluate RUN      evaluate or film a saved run, its snapshots, or a folder of runs
  report RUNS...    figures and tables of any metric, from run folders
  export RUN        write a saved run's policy as ONNX
  ablate [SCRIPT]   steps a second of the baseline, each switch alone, and all
  peers             speed beside Stable-Baselines3, SBX, RLtools, rsl_rl and pure JAX
  solve             seconds from launch to a solved task, beside Stable-Baselines3 and SBX
  start SCRIPTS...  seconds from launch to exit of a very short compiled run
  micro             the small questions behind the switches
  versions          train and check every script on the oldest and the newest libraries, from a checkout
  gpu               the GPU tests and the GPU table, from a checkout

SCRIPT is a path, or one of ours by name: sac_mini, or sac for sac_fast.py. Each command takes --help.
"""

import importlib
import inspect
import re
import sys

import tyro

from . import extras, loading
from .errors import USER_ERRORS

COMMANDS = tuple(re.findall(r"^  (\w+)", __doc__, re.M))


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    split = argv.index("--") if "--" in argv else len(argv)
    options, flags = argv[:split], argv[split + 1 :]
    if options[:1] in (["-h"], ["--help"]) or (not argv and loading.PROGRAM == "briskrl"):
        return print(__doc__.replace("briskrl", loading.PROGRAM))
    command = options.pop(0) if options and not options[0].startswith("-") else "ablate"
    if command not in COMMANDS:
        sys.exit(f"error: no command {command}. Choose from {', '.join(COMMANDS)}.")
    try:
        extras.need(f"`{command}`", *["matplotlib", "scipy"] * (command in ("report", "study")))
        module = importlib.import_module(".study.study" if command == "study" else f".{command}", __package__)
        takes_flags = "flags" in inspect.signature(module.main).parameters
        if flags and not takes_flags:
            sys.exit(f"error: {command} takes no script flags. Drop everything from --.")
        prog = f"{loading.PROGRAM} {command}"
        parsed = tyro.cli(module.Options, args=options, prog=prog, description=module.__doc__)
        module.main(parsed, flags) if takes_flags else module.main(parsed)
    except tuple(USER_ERRORS) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
