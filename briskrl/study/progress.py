"""How far a sweep has come: one bar in a terminal, and plain lines elsewhere."""

import sys
import time
from collections import deque
from collections.abc import Iterable

from tqdm import tqdm

from .task import Task


class Progress(tqdm):
    def __init__(self, tasks: list[Task]) -> None:
        self.steps = {task.folder: 0 for task in tasks}
        self.finished: set = set()
        self.history: deque[tuple[float, int]] = deque(maxlen=60)  # the time, and the env steps done by then
        self.printed = time.time()
        shape = "{percentage:3.0f}%|{bar}| {desc}"
        super().__init__(file=sys.stdout, disable=None, bar_format=shape, leave=False, dynamic_ncols=True)
        self.total: int = sum(task.steps for task in tasks)
        self.look_at(tasks)

    def look_at(self, tasks: Iterable[Task], news: str = "") -> None:
        """Read these runs' logs, about once a second. `news` is printed above the bar."""
        now = time.time()
        if self.history and now < self.history[-1][0] + 1 and not news:
            return
        for task in tasks:
            self.finished |= {task.folder} if task.finished else set()
            self.steps[task.folder] = task.steps if task.folder in self.finished else min(task.logged_step, task.steps)
        self.n = sum(self.steps.values())
        self.history.append((now, self.n))
        then, before = self.history[0]
        speed = max(self.n - before, 0) / max(now - then, 1)
        left = self.format_interval((self.total - self.n) / speed) if speed else "?"
        self.desc = f"{len(self.finished)}/{len(self.steps)} runs, {self.n:,}/{self.total:,} steps"
        self.desc += f", {speed:,.0f} steps/s, {left} left"
        if news:
            self.write(news, sys.stdout)
        if self.disable and (news or now > self.printed + 30):
            self.printed = now
            print(self.desc, flush=True)
        self.refresh()
