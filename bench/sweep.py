"""Run scripts x environments x modes x seeds. Run it again to skip what has finished and resume the rest."""

import dataclasses
import itertools
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

from bench.scripts import UserError, find, mode_flags


@dataclasses.dataclass
class Options:
    scripts: tuple[str, ...]  # paths, or names such as sac
    envs: tuple[str, ...] = ()  # each script's own default if empty
    modes: tuple[str, ...] = ("compile",)  # eager, or switches joined by +: baseline, compile+cudagraphs
    seeds: tuple[int, ...] = (1, 2, 3, 4, 5)
    out: Path = Path("runs/sweep")  # runs go to OUT/SCRIPT/ENV/MODE/seed-N
    device: str = "cpu"  # cuda takes this machine's GPUs in turn
    jobs: int = 0  # runs at a time; 0 is one per core or GPU, or no limit on Slurm
    track: bool = False  # log to wandb, as one group named after OUT
    slurm: bool = False  # submit a job array, and wait for it
    partition: str | None = None  # Slurm partition
    gpus: int = 0  # Slurm GPUs per run; implies --device cuda
    time_limit: int = 240  # Slurm minutes per job; a run that needs longer saves and requeues
    memory_gb: int = 0  # Slurm memory per run; 0 takes the cluster's default


@dataclasses.dataclass
class Task:
    folder: Path
    command: list[str]

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    @property
    def finished(self) -> bool:
        """Another command may extend the run or be refused by it, so only the same one is skipped."""
        marker = self.folder / "finished"
        return marker.exists() and marker.read_text() == shlex.join(self.command)

    def start(self, *extra: str) -> subprocess.Popen:
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(self.log, "a") as log:
            command = [sys.executable, *self.command, "--run-dir", str(self.folder), "--resume", *extra]
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def record(self, exit_code: int) -> None:
        if exit_code == 0:
            (self.folder / "finished").write_text(shlex.join(self.command))


def plan(options: Options, flags: list[str]) -> list[Task]:
    paths = [find(script) for script in options.scripts]
    if len({path.stem for path in paths}) < len(paths):
        raise UserError("Two scripts have one name and would share run folders. Rename one.")
    tasks, out = {}, options.out.resolve()
    for seed, path, env, mode in itertools.product(options.seeds, paths, options.envs or [""], options.modes):
        folder = out / path.stem / (re.sub(r"[^\w.-]", "_", env) or "default") / mode / f"seed-{seed}"
        command = [str(path), f"--seed={seed}", *mode_flags(mode)]
        command += [f"--env-id={env}"] * bool(env) + ["--track", f"--wandb-group={out.name}"] * options.track
        tasks[folder] = Task(folder, command + flags)
    return list(tasks.values())


def local_slots(options: Options) -> list[str]:
    """A device for each run that may go at once."""
    if options.device == "cuda":
        import torch

        if not (devices := [f"cuda:{i}" for i in range(torch.cuda.device_count())]):
            raise UserError("This machine has no CUDA GPU. Drop --device cuda.")
    else:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        devices = [options.device] * (cores if options.device == "cpu" else 1)
    return list(itertools.islice(itertools.cycle(devices), options.jobs or len(devices)))


def run_locally(tasks: list[Task], slots: list[str]) -> None:
    waiting = tasks[::-1]
    running: dict[subprocess.Popen, tuple[Task, str]] = {}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while waiting or running:
            while waiting and slots:
                task, device = waiting.pop(), slots.pop(0)
                running[task.start("--device", device)] = task, device
            time.sleep(0.1)
            for process in [process for process in running if process.poll() is not None]:
                task, device = running.pop(process)
                task.record(process.returncode)
                slots.append(device)
                print("finished" if task.finished else "FAILED  ", task.folder, flush=True)
    except KeyboardInterrupt:
        for process in running:
            process.terminate()
        for process in running:
            process.wait()
        sys.exit("Stopped. Run the same command to continue.")


def main(options: Options, flags: list[str]) -> None:
    tasks = plan(options, flags)
    todo = [task for task in tasks if not task.finished]
    print(f"{len(tasks)} runs: {len(tasks) - len(todo)} finished, {len(todo)} to go", flush=True)
    if todo and options.slurm:
        from bench.slurm import run_on_slurm

        run_on_slurm(todo, options)
    elif todo:
        run_locally(todo, local_slots(options))
    failed = [task for task in tasks if not task.finished]
    for task in failed:
        lines = task.log.read_text().splitlines()[-3:] if task.log.exists() else ["it never started"]
        print(f"Failed: {task.log}", *lines, sep="\n    ")
    if failed:
        sys.exit(f"{len(failed)} of {len(tasks)} runs failed.")
    print(f"All finished. Next: ./benchmark.sh report {options.out}")
