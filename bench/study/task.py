"""One run of a sweep."""

import dataclasses
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import TextIO

from .. import logs, processes
from ..errors import UserError


@dataclasses.dataclass
class Task:
    folder: Path
    command: list[str]
    resumes: bool = True  # a mini can't
    variables: dict[str, str] = dataclasses.field(default_factory=dict)  # for its environment
    source: bytes = b""  # the script, as it was when the sweep began
    label: str | None = None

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

    def require_free(self) -> None:
        if self.log.exists():
            self._open_log().close()

    def _open_log(self) -> TextIO:
        """Locked for as long as any process has it open, as the run does for its output."""
        log = open(self.log, "a")  # noqa: SIM115  (the caller closes it)
        try:
            import fcntl

            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.close()
            raise UserError(f"{self.folder} is in use by a run. Let that end, or choose another --out.") from None
        except (ImportError, OSError):
            print(f"warning: {self.folder} can't be locked here, so start no second sweep on it.", file=sys.stderr)
        return log

    def start(self, *extra: str) -> subprocess.Popen:
        self.require_free()
        if not self.resumes and (self.folder / "config.json").exists():
            self.folder.rename(f"{self.folder}.unfinished-{time.time_ns()}")
        self.folder.mkdir(parents=True, exist_ok=True)
        if self.label:
            (self.folder / logs.LABEL).write_text(self.label, "utf-8")
        command = [sys.executable, *self.command, f"--run-dir={self.folder}", *["--resume"] * self.resumes, *extra]
        with self._open_log() as log:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | self.variables,
                preexec_fn=processes.end_with_parent if os.name == "posix" else None,
            )

    def record(self, exit_code: int) -> None:
        script = self.folder / "script.py"
        if exit_code == 0 and self.source and script.exists() and script.read_bytes() != self.source:
            with open(self.log, "a") as log:
                print("The script changed during the sweep, so this run isn't one of its seeds.", file=log)
        elif exit_code == 0:
            (self.folder / "finished").write_text(shlex.join(self.command))
