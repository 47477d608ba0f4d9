"""Evaluate or film a saved run, its snapshots, or a folder of runs, each with its own flags and copy of the script."""

import dataclasses
import shlex
from pathlib import Path

from ..common.errors import UserError
from ..runs import logs, saved
from . import jobs, tracking
from .jobs import Options


def refuse_nonsense(options: Options, folders: list[Path]) -> None:
    for name, most in {"episodes": 100_000, "max_steps": 10**12, "jobs": 1024}.items():
        value = getattr(options, name)
        if not 0 <= (value or 0) <= most:
            raise UserError(f"--{name.replace('_', '-')} is {value}. Choose a value from 1 to {most}.")
    if not 0 <= options.epsilon <= 1:
        raise UserError(f"--epsilon is {options.epsilon}. Choose a value from 0 to 1.")
    if not folders:
        raise UserError(f"{options.run} is no run, and holds none. Give a run's folder, or one above it.")
    if options.snapshots and options.step:
        raise UserError("--snapshots plays every step. Drop it, or --step.")
    if options.video and (options.snapshots or len(folders) > 1):
        raise UserError("--video films one step of one run. Give that run's folder, without --snapshots.")
    jobs.env_kwargs(options)


def main(options: Options) -> None:
    options = dataclasses.replace(options, snapshots=options.snapshots or options.track)
    single = (options.run / "config.json").exists()
    found = [] if single else sorted(logs.run_folders(options.run))
    folders = [options.run] if single else [folder for folder in found if ".unfinished-" not in folder.name]
    refuse_nonsense(options, folders)
    evaluate_folders(options, folders, named=not single)
    if options.snapshots:
        words = ["report", str(options.run), "--metric", f"{jobs.prefix(options)}/return_mean"]
        print(f"Next: briskrl {shlex.join(words)}")


def evaluate_folders(options: Options, folders: list[Path], named: bool = True) -> None:
    """A run that fails doesn't stop the others."""
    planned: list[jobs.Job] = []
    errors = []
    done = 0
    for folder in folders:
        try:
            todo, skipped = jobs.plan(options, folder)
            planned += todo
            done += skipped
        except UserError as error:
            errors.append(str(error))
    if options.snapshots:
        print(f"{len(planned) + done} saved steps: {done} evaluated, {len(planned)} to go", flush=True)
        if bare := [folder for folder in folders if not saved.snapshots(folder)]:
            who = f"{len(bare)} runs have only their" if bare[1:] else f"{bare[0]} has only its"
            print(f"{who} last weights. For a curve, train with --save-every or --eval-every.")
    errors += jobs.play_all(planned, options, named)
    for folder in folders if options.track else []:
        tracking.send_evaluations(folder, f"{jobs.prefix(options)}/return_mean")
    if errors:
        raise UserError("\n".join(dict.fromkeys(errors)))
