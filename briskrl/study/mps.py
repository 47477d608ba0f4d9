"""NVIDIA's Multi-Process Service, under which runs use a GPU at once, and not by turns (docs.nvidia.com/deploy/mps)."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import gpu_client

CONTROL = "nvidia-cuda-mps-control"
MOST_CLIENTS = 48  # on one GPU
# The daemon lasts until this shell's input closes, which it does even if we are killed.
# `quit` waits for the runs, and the time limit is for a server that hangs.
_KEEPER = f"""
if {CONTROL} -d </dev/null >/dev/null 2>&1; then
    echo started; cat >/dev/null; echo quit -t 300 | {CONTROL} >/dev/null 2>&1
fi
rm -rf "$CUDA_MPS_PIPE_DIRECTORY"
"""


class Gpu:
    """One GPU of a sweep. `variables` show a run only that GPU, and lead it to a daemon if runs share it."""

    def __init__(self, name: str) -> None:
        """`name` is an entry of CUDA_VISIBLE_DEVICES."""
        self.alone = {"CUDA_VISIBLE_DEVICES": name}
        self.variables = self.alone
        self.shared = False
        self.keeper: subprocess.Popen | None = None  # of a private daemon

    def share(self) -> None:
        """Through a daemon that is there already, or else a private one. If neither takes a client, runs take turns."""
        if not shutil.which(CONTROL):
            return self.take_turns(f"{CONTROL} isn't installed. It comes with NVIDIA's driver")
        try:
            answer = subprocess.run(CONTROL, input=b"get_server_list\n", capture_output=True, timeout=30)
            if answer.returncode:
                self._start_daemon()
            self._try_a_client()
        except (OSError, subprocess.SubprocessError) as error:
            return self.take_turns(f"MPS doesn't work here: {self._last_words(error)}")
        self.shared = True
        print("The runs share the GPU through MPS.", flush=True)

    def take_turns(self, cause: str) -> None:
        self.close()
        self.shared = False
        self.variables = self.alone | {"CUDA_MPS_PIPE_DIRECTORY": "/nonexistent"}  # which avoids another's daemon too
        print(f"The runs will take turns on the GPU, as {cause}.", flush=True)

    def renew(self) -> None:
        """Once every run has left. A server whose client was killed or faulted may hang the next."""
        if self.keeper:
            self.close()
            self.share()

    def close(self) -> None:
        if self.keeper:
            with contextlib.suppress(subprocess.TimeoutExpired):  # it then ends by itself
                self.keeper.communicate(timeout=30)
        self.keeper = None
        self.variables = self.alone

    def _start_daemon(self) -> None:
        name = self.alone["CUDA_VISIBLE_DEVICES"]
        name = self._try_a_client() if name.isdigit() else name  # a daemon would renumber it for the runs
        folder = tempfile.mkdtemp(prefix="mps-", dir="/tmp")  # a socket's path must be short
        self.variables = {"CUDA_VISIBLE_DEVICES": name}
        self.variables |= {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        pipe = subprocess.PIPE
        env = os.environ | self.variables
        self.keeper = subprocess.Popen(_KEEPER, shell=True, stdin=pipe, stdout=pipe, env=env, start_new_session=True)
        if not self.keeper.stdout or not self.keeper.stdout.readline():
            raise OSError(f"{CONTROL} -d failed")

    def _try_a_client(self) -> str:
        """The GPU's UUID. In another process, since one that has started CUDA can't fork another that uses it."""
        command = [sys.executable, "-I", gpu_client.__file__]
        env = os.environ | self.variables
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True, timeout=60).stdout.strip()

    def _last_words(self, error: Exception) -> str:
        """The client's, and those of the server's log."""
        lines = str(getattr(error, "stderr", None) or error).splitlines()[-1:]
        folder = (os.environ | self.variables).get("CUDA_MPS_LOG_DIRECTORY", "/var/log/nvidia-mps")
        with contextlib.suppress(OSError):
            lines += Path(folder, "server.log").read_text().splitlines()[-2:]
        return "; ".join(lines)


def visible_name(index: int) -> str:
    """What CUDA_VISIBLE_DEVICES calls the GPU that is cuda:INDEX here. Empty if there is none."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return str(index)
    names = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    return names[index].strip() if index < len(names) else ""
