"""The `briskrl` command."""

import importlib
import inspect
import sys

import tyro

from ..common import extras
from ..common.errors import USER_ERRORS

USAGE = """usage: briskrl COMMAND [options] [-- script flags]

SCRIPT is a path, or one of ours by name: ppo_vector, or sac for sac_fast.py. Each command takes --help.

  copy [SCRIPT OUT] copy a script, ours or yours, with recipes applied; alone, it lists them
  check SCRIPT      does each fast mode of a script, edited or not, still match its baseline?
  sweep             run scripts x environments x modes x settings x seeds, here or on Slurm
  study FILE        train, evaluate and report all that a TOML file lists
  tuned [ALGO ENV]  the flags for a standard task
  evaluate RUN      evaluate or film a saved run, its snapshots, or a folder of runs
  report RUNS...    figures and tables of any metric, from run folders
  export RUN        write a saved run's policy as ONNX, or as a torch.export program
  convert RUN OUT   copy a run for one of today's scripts to resume or start from"""

_FOLDERS = {"copy": "command", "check": "check", "convert": "policy", "evaluate": "policy", "export": "policy"}
_FOLDERS |= dict.fromkeys(("sweep", "study", "tuned", "report"), "study")
COMMANDS = {name: f"briskrl.{folder}.{name}" for name, folder in _FOLDERS.items()}


def main(argv: list[str] | None = None, commands: dict[str, str] = COMMANDS, usage: str = USAGE) -> None:
    """`commands` gives each one's module, which has Options and main."""
    argv = sys.argv[1:] if argv is None else argv
    if not argv or argv[0] in ("-h", "--help"):
        return print(usage)
    split = argv.index("--") if "--" in argv[1:] else len(argv)
    command, *options = argv[:split]
    flags = argv[split + 1 :]
    if command not in commands:
        sys.exit(f"error: no command {command}. Choose from {', '.join(commands)}. benchmark.sh has the benchmarks.")
    try:
        if command in ("report", "study"):
            extras.need(f"`{command}`", "matplotlib", "scipy")
        module = importlib.import_module(commands[command])
        takes_flags = "flags" in inspect.signature(module.main).parameters
        if flags and not takes_flags:
            sys.exit(f"error: {command} takes no script flags. Drop everything from --.")
        parsed = tyro.cli(module.Options, args=options, prog=f"briskrl {command}", description=module.__doc__)
        module.main(parsed, flags) if takes_flags else module.main(parsed)
    except tuple(USER_ERRORS) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from here.")
    except BrokenPipeError:  # as after `| head`
        sys.stdout = None  # or Python would try again as it exits
        sys.exit(141)
