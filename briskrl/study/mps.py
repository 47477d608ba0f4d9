"""NVIDIA's Multi-Process Service, under which runs use a GPU at once, and not by turns (docs.nvidia.com/deploy/mps)."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator

CONTROL = "nvidia-cuda-mps-control"
MOST_CLIENTS = 48  # on one GPU
# The daemon lasts until this shell's input closes, which it does even if we are killed. `quit` waits for the runs.
_KEEPER = f"""
if {CONTROL} -d </dev/null >/dev/null 2>&1; then
    echo started; cat >/dev/null; echo quit | {CONTROL} >/dev/null 2>&1
fi
rm -rf "$CUDA_MPS_PIPE_DIRECTORY"
"""


def visible_uuids() -> str:
    """From another process: one that has started CUDA can't fork another that uses it."""
    code = "from torch.cuda import *; print(*[f'GPU-{get_device_properties(i).uuid}' for i in range(device_count())])"
    return ",".join(subprocess.check_output([sys.executable, "-c", code], text=True).split())


@contextlib.contextmanager
def daemon() -> Iterator[dict[str, str]]:
    """The variables that lead a run to a daemon: none if one is there already, and otherwise those of a private one."""
    installed = shutil.which(CONTROL)
    if not installed:
        print(f"The runs will take turns on the GPU, as {CONTROL} isn't installed. It comes with NVIDIA's driver.")
    if not installed or subprocess.run(CONTROL, input=b"get_server_list\n", capture_output=True).returncode == 0:
        yield {}
        return
    variables = {}
    if re.match(r"\s*\d", os.getenv("CUDA_VISIBLE_DEVICES", "")):  # the daemon would renumber them for the runs
        variables["CUDA_VISIBLE_DEVICES"] = visible_uuids()
    folder = tempfile.mkdtemp(prefix="mps-", dir="/tmp")  # a socket's path must be short
    variables |= {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
    env, pipe = os.environ | variables, subprocess.PIPE
    with subprocess.Popen(_KEEPER, shell=True, stdin=pipe, stdout=pipe, env=env, start_new_session=True) as keeper:
        started = keeper.stdout and keeper.stdout.readline()
        print(
            "The runs share the GPU through MPS." if started else f"The runs will take turns, as {CONTROL} -d failed."
        )
        yield variables if started else {}
