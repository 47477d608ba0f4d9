"""One run of a sweep."""

import contextlib
import dataclasses
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import filelock

from ..common import files, processes
from ..common.errors import UserError
from ..runs import logs
from . import settings


def _tail(path: Path, start: int = 0) -> str:
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 16_000, start))
        return file.read().decode(errors="replace")
    return ""


def _holds(path: Path, source: bytes) -> bool:
    return path.is_file() and path.read_bytes() == source


@dataclasses.dataclass
class Task:
    folder: Path
    command: list[str]
    variables: dict[str, str] = dataclasses.field(default_factory=dict)  # for its environment
    source: bytes = b""  # the script, as it was when the sweep began
    label: str | None = None
    cores: int = 1  # that it keeps busy
    steps: int = 0  # env steps in all
    failures: int = 0
    log_start: int = 0

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    @property
    def finished(self) -> bool:
        marker = self.folder / "finished"
        return marker.exists() and marker.read_text() == shlex.join(self.command)

    @property
    def logged_step(self) -> int:
        return int([0, *re.findall(r'"global_step": (\d+),', _tail(self.folder / "metrics.jsonl"))][-1])

    @property
    def last_words(self) -> str:
        """The end of its latest try's output."""
        return _tail(self.log, self.log_start)

    def require_free(self) -> None:
        """A run holds this lock for as long as it lives."""
        try:
            if self.folder.exists():
                filelock.FileLock(self.folder / ".lock").acquire(timeout=0).lock.release()
        except filelock.Timeout:
            raise UserError(f"{self.folder} is in use by a run. Let that end, or choose another --out.") from None

    def start(self, device: str, variables: dict[str, str], start_new_session: bool = False) -> subprocess.Popen:
        self.require_free()
        self.folder.mkdir(parents=True, exist_ok=True)
        if self.label:
            files.write(self.folder / logs.LABEL, self.label)
        if "--track" in self.command:
            files.write(self.folder / logs.TAGS, self.variables["WANDB_TAGS"])
        script, *flags = self.command
        variables = self.variables | variables
        if self.source and not _holds(Path(script), self.source):  # it was edited since the sweep began
            variables["PYTHONPATH"] = os.pathsep.join([os.path.dirname(script), variables["PYTHONPATH"]])
            script = str(self.folder / "as-planned" / os.path.basename(script))
            with files.whole(Path(script)) as draft:
                draft.write_bytes(self.source)
        command = [sys.executable, script, *flags, f"--run-dir={self.folder}", "--resume", "--device", device]
        with open(self.log, "a") as log:
            self.log_start = log.tell()
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | variables,
                start_new_session=start_new_session,
                preexec_fn=processes.end_with_parent if os.name == "posix" else None,
            )

    def record(self, exit_code: int) -> None:
        script = self.folder / "script.py"
        if exit_code == 0 and self.source and script.exists() and not settings.same_code(script, self.source):
            with open(self.log, "a") as log:
                print("The script changed during the sweep, so this run isn't one of its seeds.", file=log)
        elif exit_code == 0:
            files.write(self.folder / "finished", shlex.join(self.command))
