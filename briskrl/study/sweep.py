"""Run scripts x environments x modes x settings x seeds. Run it again to skip what has finished and resume the rest."""

import shlex
import sys

from .local import run_locally
from .planning import Options, plan
from .slurm import run_on_slurm
from .task import Task


def main(options: Options, flags: list[str]) -> None:
    run(plan(options, flags), options)
    print(f"All finished. Next: briskrl report {shlex.quote(str(options.out))}")


def run(tasks: list[Task], options: Options) -> None:
    """Those that haven't finished."""
    todo = [task for task in tasks if not task.finished]
    print(f"{len(tasks)} runs: {len(tasks) - len(todo)} finished, {len(todo)} to go", flush=True)
    if todo and options.slurm:
        run_on_slurm(tasks, options)
    elif todo:
        run_locally(tasks, options.device, options.jobs)
    failed = [task for task in tasks if not task.finished]
    for task in failed:
        lines = task.last_words.splitlines()[-3:] or ["it said nothing"]
        print(f"Failed: {task.log}", *lines, sep="\n    ")
    if failed:
        sys.exit(f"{len(failed)} of {len(tasks)} runs failed.")
