"""One run of a sweep."""

import dataclasses
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path


@dataclasses.dataclass
class Task:
    folder: Path
    command: list[str]
    resumes: bool = True  # a mini can't
    variables: dict[str, str] = dataclasses.field(default_factory=dict)  # for its environment
    source: bytes = b""  # the script, as it was when the sweep began

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    @property
    def finished(self) -> bool:
        marker = self.folder / "finished"
        return marker.exists() and marker.read_text() == shlex.join(self.command)

    @property
    def logged_step(self) -> int:
        path = self.folder / "metrics.jsonl"
        steps = re.findall(rb'"global_step": (\d+)', path.read_bytes()) if path.exists() else []
        return max(map(int, steps), default=0)

    def start(self, *extra: str) -> subprocess.Popen:
        if not self.resumes and (self.folder / "config.json").exists():
            self.folder.rename(f"{self.folder}.unfinished-{time.time_ns()}")
        self.folder.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, *self.command, f"--run-dir={self.folder}", *["--resume"] * self.resumes, *extra]
        with open(self.log, "a") as log:
            env = os.environ | self.variables
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env)

    def record(self, exit_code: int) -> None:
        script = self.folder / "script.py"
        if exit_code == 0 and self.source and script.exists() and script.read_bytes() != self.source:
            with open(self.log, "a") as log:
                print("The script changed during the sweep, so this run isn't one of its seeds.", file=log)
        elif exit_code == 0:
            (self.folder / "finished").write_text(shlex.join(self.command))
