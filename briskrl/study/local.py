"""Run a sweep's tasks on this machine. One that a kill, a neighbour's fault or a full GPU has ended goes on."""

import contextlib
import itertools
import math
import os
import re
import signal
import subprocess
import time
from collections import Counter, deque

from ..common import processes
from ..common.errors import UserError
from . import mps
from .progress import Progress
from .task import Task

TRIES = 3  # for a run that is killed, or meets a GPU's fault with no neighbour to blame
GRACE = 300  # seconds in which a run that is asked to stop has to save


class _Device:
    def __init__(self, name: str, jobs: int, waiting: deque[Task], progress: Progress) -> None:
        self.name = name
        self.jobs = self.limit = jobs
        self.waiting = waiting
        self.progress = progress
        self.running: dict[subprocess.Popen, Task] = {}
        self.faults = 0
        self.deadline = math.inf  # while its runs are stopping

    def start_one(self, variables: dict[str, str]) -> None:
        if self.waiting and len(self.running) < self.limit and self.deadline == math.inf:
            task = self.waiting.popleft()
            if not task.finished:  # by another sweep, meanwhile
                # In a session of its own, so that a Ctrl-C reaches it once, through us, and not its workers.
                self.running[task.start(self.name, variables, start_new_session=True)] = task

    def stop(self) -> None:
        self.deadline = time.time() + GRACE
        for process in self.running:
            process.terminate()

    def collect(self) -> None:
        together = len(self.running)
        for process in list(self.running):
            if process.poll() is not None or time.time() > self.deadline:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # whatever it has left
                task = self.running.pop(process)
                task.record(process.wait())
                news = "finished" if task.finished else self._after_failure(task, process.returncode, together)
                self.progress.look_at([task], f"{news:8} {task.folder}")
        if not self.running:
            self.deadline = math.inf

    def _after_failure(self, task: Task, exit_code: int, together: int) -> str:
        killed = exit_code < 0 or exit_code > 128
        if self.deadline < math.inf:
            pass
        elif not killed and not re.search(r"CUDA (error|out of memory)|CU(BLAS|DNN)_|Error \[CUDA", task.last_words):
            return "FAILED"
        elif together == 1 or self.name == "cpu":
            task.failures += 1
            if task.failures == TRIES:
                self.limit, self.faults = self.jobs, 0  # the cause is gone
                return "FAILED"
        elif "out of memory" in task.last_words:
            self.limit = min(self.limit, max(min(self.limit, together) - 1, together // 2))
        else:  # MPS doesn't say whose fault it was, and takes no new run until all have left
            self.stop()
            self.faults += 1
            self.limit = self.limit if self.faults == 1 else together // 2
        self.waiting.appendleft(task)
        return "stopped" + f", now {self.limit} at a time on {self.name}:" * (self.limit < self.jobs)


def _slots(device: str, jobs: int, tasks: list[Task]) -> Counter[str]:
    """How many runs may go at once on each device."""
    by_cores = max(processes.cores() // max(task.cores for task in tasks), 1)
    names = [device] * (by_cores if device == "cpu" else 1)
    if device == "cuda":
        import torch

        if not (names := [f"cuda:{i}" for i in range(torch.cuda.device_count())]):
            raise UserError("This machine has no CUDA GPU. Drop --device cuda.")
    jobs = min(jobs or len(names), len(tasks), mps.MOST_CLIENTS * len(names) if "cuda" in device else len(tasks))
    if "cuda" in device and jobs <= len(names) < (more := min(by_cores, len(tasks))):
        print(f"With --jobs {more}, runs would share a GPU. On an H100, 8 small runs made 5.8 times the steps of one.")
    return Counter(itertools.islice(itertools.cycle(names), jobs))


def run_locally(tasks: list[Task], device: str, jobs: int) -> None:
    waiting = deque(task for task in tasks if not task.finished)
    slots = _slots(device, jobs, [*waiting])
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.getsignal(number))
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        variables = stack.enter_context(mps.daemon()) if "cuda" in device and max(slots.values()) > 1 else {}
        progress = stack.enter_context(Progress(tasks))
        devices = [_Device(name, count, waiting, progress) for name, count in slots.items()]
        stack.callback(_stop_all, devices)
        while waiting or any(each.running for each in devices):
            for each in devices:
                each.start_one(variables)
                each.collect()
            progress.look_at(task for each in devices for task in each.running.values())
            time.sleep(0.05)


def _stop_all(devices: list[_Device]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # until each run has saved
    for device in devices:
        device.stop()
    for device in devices:
        while device.running:
            device.collect()
            time.sleep(0.05)
