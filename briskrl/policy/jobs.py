"""Play saved steps of runs, in several processes, and keep the results."""

import contextlib
import dataclasses
import json
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from gymnasium.error import DependencyNotInstalled
from tqdm import tqdm

from ..common import files, processes
from ..common.errors import USER_ERRORS, UserError
from ..runs import logs, saved
from . import playing
from .policy import Policy


@dataclasses.dataclass
class Options:
    run: tyro.conf.Positional[Path]  # a run, or a folder of runs; each script.py is executed, so trust it as any code
    episodes: int | None = None  # the run's --eval-episodes by default, or 20
    video: Path | None = None  # a folder for a film of the first episode
    script: str | None = None  # use this script instead of the folder's copy
    device: str = "cpu"
    sample: bool = False  # act as in training, where the default is greedy
    epsilon: float = 0.0  # the chance of a uniformly random action
    snapshots: bool = False  # play every saved step, and keep the results in the run for `report`
    step: str | None = None  # a saved step, or best; the last by default
    env_id: str | None = None  # play on this env instead
    env_kwargs: str = "{}"  # JSON, added to the run's own
    max_steps: int | None = None  # where an episode is cut off; the run's --eval-max-steps by default
    jobs: int = 0  # processes; 0 is one per core
    track: bool = False  # as --snapshots, and send each run's curve to wandb, in that run's group


@dataclasses.dataclass
class Job:
    """One saved step of one run."""

    options: Options
    folder: Path
    step: int
    episodes: int
    max_steps: int
    prefix: str  # of its metrics' names
    seconds: float = 0.0  # that training took to reach the step
    checksum: int | None = None  # of its weights
    alone: bool = False  # so it shows its own progress

    @property
    def method(self) -> dict[str, int]:
        return {"episodes": self.episodes, "max_steps": self.max_steps}


def env_kwargs(options: Options) -> dict[str, Any]:
    try:
        return dict(json.loads(options.env_kwargs))
    except (ValueError, TypeError):
        raise UserError("""Can't read --env-kwargs. Write it as JSON: --env-kwargs '{"g": 9.81}'.""") from None


def prefix(options: Options) -> str:
    """`eval` for a run's own greedy evaluation. Any other is kept apart, under a name that says how it differs."""
    changes = [options.env_id] if options.env_id else []
    changes += [f"{name}={value!r}" for name, value in sorted(env_kwargs(options).items())]
    changes += ["sampled"] * options.sample
    changes += [f"{name}={getattr(options, name)}" for name in ("epsilon", "script") if getattr(options, name)]
    return f"eval-{','.join(changes)}" if changes else "eval"


def plan(options: Options, folder: Path) -> tuple[list[Job], int]:
    """What is to be played of this run, and how many steps are done already."""
    config = logs.read_config(folder)
    episodes = options.episodes or config.get("eval_episodes") or 20
    max_steps = options.max_steps or config.get("eval_max_steps", 10_000)
    steps = saved.saved_steps(folder) if options.snapshots else [saved.choose(folder, options.step)[0]]
    jobs = [Job(options, folder, step, episodes, max_steps, prefix(options)) for step in steps]
    if not options.snapshots:
        return jobs, 0
    kept = logs.evaluations(folder, f"{prefix(options)}/return_mean")
    todo = [job for job in jobs if not job.method.items() <= kept.get(job.step, {}).items()]
    if todo:
        points = logs.read(folder / "metrics.jsonl", [logs.TIME]).points[logs.TIME]
        for job in todo:
            job.checksum = logs.checksum(folder, job.step)
            job.seconds = float(np.interp(job.step, [0, *points[:, 0]], [0, *points[:, 1]]))
    return todo, len(jobs) - len(todo)


def _run(job: Job) -> tuple[dict[str, float] | str, list[str]]:
    """The job's results or else its error, and its warnings. It may be in another process."""
    options = job.options
    torch.set_num_threads(1)
    with warnings.catch_warnings(record=True) as caught:
        try:
            own = {} if options.env_id else logs.read_config(job.folder).get("eval_env_kwargs", {})
            changes = (job.step, options.env_id, own | env_kwargs(options))
            policy = Policy(job.folder, options.sample, options.epsilon, options.device, options.script, *changes)
            played = playing.episodes(policy, job.episodes, job.max_steps, options.video)
            bar = tqdm(played, total=job.episodes, unit=" episodes", leave=False, disable=None if job.alone else True)
            outcome: dict[str, float] | str = playing.summary(list(bar))
        except DependencyNotInstalled as error:
            outcome = f"Can't film: {error}. Or run pip install 'briskrl[video]'."
        except tuple(USER_ERRORS) as error:
            outcome = str(error)
    notes = [str(warning.message) for warning in caught]
    return outcome, [note for note in notes if "policy.make_env()" not in note]  # which is the env that it played


def _line(job: Job, summary: dict[str, float]) -> str:
    options = job.options
    kind = f"epsilon {options.epsilon}" if options.epsilon else "sampled" if options.sample else "greedy"
    line = f"step {job.step}: {kind} return {summary['return_mean']:.5g} +/- {summary['return_std']:.4g}"
    line += f", {summary['played']} episodes"
    if "success_rate" in summary:
        line += (
            f", success rate {summary['success_rate']:.2f} at the end, {summary['ever_success_rate']:.2f} at any step"
        )
    if summary["cut"]:
        line += f", {summary['cut']} cut off at {job.max_steps:,} steps (raise --max-steps)"
    return line


def _keep(job: Job, summary: dict[str, float]) -> None:
    row = {logs.STEP: job.step, logs.TIME: job.seconds, "checksum": job.checksum, **job.method}
    row |= {f"{job.prefix}/{name}": value for name, value in summary.items()}
    path = job.folder / logs.EVALUATIONS
    earlier = path.read_text().splitlines() if path.exists() else []
    files.write(path, "\n".join([*earlier, json.dumps(row)]) + "\n")


def play_all(jobs: list[Job], options: Options, named: bool) -> list[str]:
    """Prints each result, and keeps it if asked, as it comes. Returns the errors."""
    errors = []
    said: set[str] = set()
    workers = min(options.jobs or (processes.cores() if options.device == "cpu" else 1), len(jobs))
    with contextlib.ExitStack() as stack:
        if workers > 1:
            pool = ProcessPoolExecutor(workers, initializer=processes.leave_signals_to_parent)
            stack.callback(pool.shutdown, cancel_futures=True)
            results = pool.map(_run, jobs)
        else:
            results = (_run(dataclasses.replace(job, alone=len(jobs) == 1)) for job in jobs)
        bar = tqdm(results, total=len(jobs), leave=False, disable=None if len(jobs) > 1 else True)
        for (outcome, notes), job in zip(bar, jobs):
            for note in set(notes) - said:
                tqdm.write(f"warning: {note}", file=sys.stderr)
            said.update(notes)
            name = f"{job.folder}: " if named else ""
            if isinstance(outcome, str):
                errors.append(name + outcome)
                continue
            if options.snapshots:
                _keep(job, outcome)
            tqdm.write(name + _line(job, outcome))
    return errors
