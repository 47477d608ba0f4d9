"""Turn a sweep's options into its runs."""

import contextlib
import dataclasses
import hashlib
import itertools
import math
import os
import re
from pathlib import Path
from typing import Any

import tyro

from ..common import arguments, loading
from ..common.errors import UserError
from ..runs import legacy, logs
from ..runs.interface import describe
from . import atari, grid, settings, tuned
from .folders import reconcile
from .task import Task

MOST_RUNS = 10_000


@dataclasses.dataclass(kw_only=True)
class Machine:
    device: str = "cpu"  # cuda takes this machine's GPUs in turn
    jobs: int = 0  # runs at a time, which may share a GPU; 0 is one per core or GPU, or no limit on Slurm
    track: bool = False  # log to wandb, with a group for the seeds of each setting
    slurm: bool = False  # submit a job array, and wait for it
    partition: str | None = None  # Slurm partition
    gpus: int = 0  # Slurm GPUs per run; implies --device cuda
    time_limit: int = 240  # Slurm minutes per job; a run that needs longer saves and requeues
    memory_gb: int = 0  # Slurm memory per run; 0 takes the cluster's default


@dataclasses.dataclass
class Options(Machine):
    scripts: tuple[str, ...]  # paths, or names such as sac
    envs: tuple[str, ...] = ()  # each script's own default if empty
    modes: tuple[str, ...] = ("compile",)  # eager, or switches joined by +: baseline, compile+no_cudagraphs
    seeds: tuple[int, ...] = (1, 2, 3, 4, 5)
    out: Path = Path("runs/sweep")  # runs go to OUT/SCRIPT/ENV/MODE/seed-N
    # flags to cross, as learning_rate=1e-3,3e-4 hidden_sizes=[64,64],[256,256]
    grid: tyro.conf.UseAppendAction[tuple[tuple[str, ...], ...]] = ()
    tuned: bool = False  # start from each task's tuned flags
    label: str | None = None  # names these runs in their folders, in wandb and in `report`


def _names(flags: list[str]) -> set[str]:
    """The fields that these flags set."""
    words = [word.split("=")[0].replace("-", "_") for word in flags if word.startswith("--")]
    return {word.removeprefix("__").removeprefix("no_") for word in words}


def _axes(options: Options) -> dict[str, list[str]]:
    return grid.axes(itertools.chain(*options.grid))


def refuse_lost_flags(options: Options, flags: list[str]) -> None:
    crossed = _axes(options).keys()
    owned = {"seed": "--seeds", "device": "--device", "run_dir": "--out"}
    if options.envs or options.tuned or "env_id" in crossed:
        owned["env_id"] = "--envs"
    for name, option in owned.items():
        if name in _names(flags) | crossed:
            raise UserError(
                f"sweep sets each run's --{name.replace('_', '-')}. Drop it, and give {option} before the --."
            )
    if twice := crossed & _names(flags):
        raise UserError(f"{min(twice)} is in --grid and after the --. Drop one.")
    if options.jobs < 0:
        raise UserError(f"--jobs is {options.jobs}. Give a number of runs, or 0.")
    if not options.slurm and (options.partition or options.gpus or options.memory_gb or options.time_limit != 240):
        raise UserError("--partition, --gpus, --memory-gb and --time-limit are for Slurm. Add --slurm, or drop them.")


def plan(options: Options, flags: list[str]) -> list[Task]:
    refuse_lost_flags(options, flags)
    loaded = {path: loading.load(path) for path in map(loading.find, options.scripts)}
    axes = (options.seeds, loaded, options.envs or [""], options.modes, grid.points(_axes(options)))
    if math.prod(map(len, axes)) > MOST_RUNS:
        raise UserError(f"That is over {MOST_RUNS:,} runs. Cross fewer values, or search with Optuna.")
    tasks: dict[Path, Task] = {}
    planned: dict[str, Path] = {}
    for seed, path, env, mode, point in itertools.product(*axes):
        task, config = _task(options, flags, loaded[path], seed, env, mode, point)
        if task.folder in tasks:
            if tasks[task.folder].command != task.command:
                raise UserError(
                    f"Two scripts, envs or values have one name, and would share {task.folder}. Change one."
                )
            continue
        first = planned.setdefault(f"{path} {config}", task.folder)
        if first != task.folder:
            raise UserError(f"{task.folder} would repeat {first}. Drop one, and give switches only in --modes.")
        reconcile(task, config)
        tasks[task.folder] = task
    return list(tasks.values())


def _task(
    options: Options, flags: list[str], module: Any, seed: int, env: str, mode: str, point: dict[str, str]
) -> tuple[Task, dict[str, Any]]:
    """One run, and the Args that it will have."""
    path = Path(module.__file__)
    out = options.out.resolve()
    stored = path.name == "script.py" and (path.parent / "config.json").exists()  # a run's own, of any release
    script = legacy.describe(module) if stored else describe(module)
    name = logs.read_config(path.parent).get("exp_name", path.stem) if stored else path.stem
    values = grid.typed(point, module)
    if options.tuned:
        start = tuned.settings(script.algorithm, env or module.Args.env_id)
        values = {name: value for name, value in start.items() if name not in _names(flags)} | values

    command = [str(path), f"--seed={seed}", *arguments.mode_flags(mode)]
    if stored:
        command.append(f"--exp-name={name}")
    if env:
        command.append(f"--env-id={env}")
    if options.track:
        command.append("--track")
    command += arguments.spelled(values) + flags
    config = wanted_config(module, [*command[1:], "--device", "cuda" if options.gpus else options.device])

    method = grid.safe_name(options.label) if options.label else grid.safe_name(name) if stored else name
    folder = out / method / (re.sub(r"[^\w.-]", "_", env) or "default") / mode
    folder = folder / grid.folder_name(point, config) / f"seed-{seed}"
    paths = [*filter(None, [os.environ.get("PYTHONPATH")]), os.getcwd()]
    variables = {"PYTHONPATH": os.pathsep.join(paths)}
    setting = [settings.fingerprint(path), settings.settings(config)]
    variables |= _wandb_variables(folder.relative_to(out.parent), options.label or name, point, setting)
    steps = config["total_timesteps"] or 0
    return Task(folder, command, variables, path.read_bytes(), options.label, _cores(config), steps), config


def _cores(config: dict[str, Any]) -> int:
    """torch's threads, or a simulator's threads or processes if those are more. They take turns."""
    env_kwargs = config.get("env_kwargs") or {}
    workers = env_kwargs.get("num_threads", 1)
    if env_kwargs.get("vectorization_mode") == "async":
        workers = config["num_envs"]
    if config.get("async_envs") and atari.game(config["env_id"]):
        workers = min(config["num_envs"], 16)  # more games than that share the cores
    return max(config.get("num_threads", 1), workers)


def _wandb_variables(folder: Path, label: str, point: dict[str, str], setting: list) -> dict[str, str]:
    """A run is named after its folder. wandb takes 128 characters for a group, and 64 for a job type or a tag."""
    place = folder.parent.as_posix()
    digest = hashlib.sha256(repr([place, setting]).encode()).hexdigest()[:7]  # another sweep may share the rest
    group = f"{place[-110:]}-{digest}"
    tags = [folder.parts[0], label, *[f"{name}={value}" for name, value in point.items()]]
    tags = [tag.replace(",", " ")[:64] for tag in tags] + os.environ.get("WANDB_TAGS", "").split(",")
    return {
        "WANDB_RUN_GROUP": group,
        "WANDB_NAME": f"{group}/{folder.name}",
        "WANDB_JOB_TYPE": label[:64],
        "WANDB_TAGS": ",".join(filter(None, tags)),
    }


def wanted_config(module: Any, flags: list[str]) -> dict[str, Any]:
    """The Args that these flags give a new run."""
    args = module.parse_args(flags)
    with contextlib.suppress(Exception, SystemExit), contextlib.redirect_stdout(None):  # the env may not start here
        args = module.with_defaults(args) if hasattr(module, "with_defaults") else args
    return dataclasses.asdict(args)
