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
PATIENCE = 20  # seconds after which a run whose sweep was killed is taken to be stuck

_MEMORY = r"out of memory|RESOURCE_EXHAUSTED|_ALLOC_FAILED|OUT_OF_MEMORY"
_FAULT = rf"CUDA (driver )?error|CU(BLAS|DNN)_|Error \[CUDA|{_MEMORY}"
_MPS = r"MPS (server|client)|(?i:error) 8(0[5-9]|10)\b"
# If the sweep dies, this shell's input closes. A later SIGINT ends a stuck step, and spares a save.
_WATCHDOG = """
read ended && exit
for second in $(seq "$3"); do
    sleep 1; kill -0 "$1" || exit
    [ "$second" -ge "$2" ] && kill -INT "$1"
done
kill -KILL -"$1"
"""


class _Process:
    """A run in a session of its own, so that a Ctrl-C reaches it once, through us, and not its workers."""

    def __init__(self, task: Task, device: str, variables: dict[str, str]) -> None:
        self.task = task
        self.run = task.start(device, variables, start_new_session=True)
        words = ["sh", "-c", _WATCHDOG, "watchdog", *map(str, (self.run.pid, PATIENCE, GRACE))]
        quiet = subprocess.DEVNULL
        self.watchdog = subprocess.Popen(
            words, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
        )

    def end(self) -> int:
        """Its exit code."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.run.pid, signal.SIGKILL)  # whatever it has left
        self.watchdog.communicate(b"ended\n")
        return self.run.wait()


class _Device:
    def __init__(self, name: str, jobs: int, waiting: deque[Task], progress: Progress) -> None:
        self.name = name
        self.jobs = self.limit = jobs
        self.waiting = waiting
        self.progress = progress
        self.running: list[_Process] = []
        self.faults = 0
        self.refusals = 0  # by MPS
        self.deadline = math.inf  # while its runs are stopping
        self.renewal_due = False
        self.gpu = mps.Gpu(mps.visible_name(int(name[5:]))) if name.startswith("cuda:") else None

    def start_one(self) -> None:
        if not self.waiting or len(self.running) >= self.limit or self.deadline < math.inf:
            return
        if self.gpu and self.renewal_due:
            self.renewal_due = False
            if self.gpu.shared and self.refusals >= TRIES:
                self.gpu.take_turns("MPS keeps refusing them")
            self.gpu.renew()
        task = self.waiting.popleft()
        if not task.finished:  # by another sweep, meanwhile
            place = ("cuda", self.gpu.variables) if self.gpu else (self.name, {})
            self.running.append(_Process(task, *place))

    def stop(self) -> None:
        self.deadline = time.time() + GRACE
        for process in self.running:
            process.run.terminate()

    def collect(self) -> None:
        together = len(self.running)
        for process in list(self.running):
            if process.run.poll() is not None or time.time() > self.deadline:
                self.running.remove(process)
                task = process.task
                exit_code = process.end()
                task.record(exit_code)
                news = "finished" if task.finished else self._after_failure(task, exit_code, together)
                self.progress.look_at([task], f"{news:8} {task.folder}")
        if not self.running:
            self.deadline = math.inf

    def _after_failure(self, task: Task, exit_code: int, together: int) -> str:
        killed = exit_code < 0 or exit_code > 128
        shared = self.gpu and self.gpu.shared
        words = task.last_words
        if self.deadline < math.inf:
            pass
        elif shared and re.search(_MPS, words):  # no fault of the run's
            self.refusals += 1
            self._clear_the_gpu()
        elif not killed and not re.search(_FAULT, words):
            return "FAILED"
        elif together == 1 or not self.gpu:
            task.failures += 1
            self.renewal_due = True
            if task.failures == TRIES - 1 and shared:
                self.refusals = TRIES  # so that its last try is without MPS
            if task.failures == TRIES:
                self.limit, self.faults = self.jobs, 0  # the cause is gone
                return "FAILED"
        elif re.search(_MEMORY, words):
            self.limit = min(self.limit, max(min(self.limit, together) - 1, together // 2))
        else:  # MPS doesn't say whose fault it was
            self._clear_the_gpu()
            self.faults += 1
            self.limit = self.limit if self.faults == 1 else together // 2
        self.waiting.appendleft(task)
        return "stopped" + f", now {self.limit} at a time on {self.name}:" * (self.limit < self.jobs)

    def _clear_the_gpu(self) -> None:
        """Its runs save and stop, and go on under a new daemon."""
        self.stop()
        self.renewal_due = True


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
        progress = stack.enter_context(Progress(tasks))
        devices = [_Device(name, count, waiting, progress) for name, count in slots.items()]
        for each in devices:
            if each.gpu and each.jobs > 1:
                stack.callback(each.gpu.close)
                each.gpu.share()
        stack.callback(_stop_all, devices)
        while waiting or any(each.running for each in devices):
            for each in devices:
                each.start_one()
                each.collect()
            progress.look_at(process.task for each in devices for process in each.running)
            time.sleep(0.05)


def _stop_all(devices: list[_Device]) -> None:
    """Wait for each run to save. A Ctrl-C that comes 2 s later ends them at once."""
    began = time.time()

    def give_up(*_: object) -> None:
        for device in devices if time.time() > began + 2 else ():
            device.deadline = 0

    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, give_up)
    for device in devices:
        device.stop()
    for device in devices:
        while device.running:
            device.collect()
            time.sleep(0.05)
