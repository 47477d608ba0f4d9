"""A stand-in for a GPU that runs share, kept in files under $GPU, and for NVIDIA's control program.

As an env: a run takes a place, and fails if it finds $GPU_PLACES taken. Under --seed $GPU_CULPRIT it faults at each
step 90, and then so do its neighbours, and each newcomer until all have left.
As a program: it does what nvidia-cuda-mps-control's manual says, and notes each call.
DRIVER is a libcuda, whose clients under a daemon are refused if $GPU_REFUSES is set.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

GPU = Path(os.environ.get("GPU", "."))
DRIVER = r"""
#include <stdlib.h>
#include <string.h>
int cuInit(int flags) { return getenv("GPU_REFUSES") && getenv("CUDA_MPS_PIPE_DIRECTORY") ? 805 : 0; }
int cuDeviceGet(int *device, int index) { return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return 0; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 17 * atoi(getenv("CUDA_VISIBLE_DEVICES")), 16); return 0; }
"""


def note(**what):
    with open(GPU / "notes.jsonl", "a") as file:
        print(json.dumps(what | {name: x for name, x in os.environ.items() if name.startswith("CUDA_")}), file=file)


def alive(pid):
    """A zombie isn't."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def control():
    pid_file = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", GPU), "nvidia-cuda-mps-control.pid")
    command = sys.argv[1] if sys.argv[1:] else sys.stdin.read().strip()
    if command == "-d":
        daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
        pid_file.write_text(str(daemon.pid))
        pid_file.with_name("server.log").write_text("Another user has a server\n" * ("GPU_REFUSES" in os.environ))
        return note(call=command, daemon=daemon.pid)
    if not pid_file.exists():
        sys.exit("Cannot find MPS control daemon process")
    if command.startswith("quit"):
        os.kill(int(pid_file.read_text()), 15)
    note(call=command)


if __name__ == "__main__":
    control()
else:
    import gymnasium as gym
    import toys

    class OnGpu(toys.Counter):
        def __init__(self):
            super().__init__()
            self.seed = next((word[7:] for word in sys.argv if word.startswith("--seed=")), None)
            if not self.seed or (GPU / f"{os.getpid()}.run").exists():
                return  # a tool's env, or an evaluation's
            under_mps = os.path.isdir(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", ""))
            if under_mps and "GPU_REFUSES" in os.environ:
                raise RuntimeError("Error 805: MPS client failed to connect to the MPS control daemon")
            others = [path for path in GPU.glob("*.run") if alive(path.stem)]
            if not others:
                (GPU / "fault").unlink(missing_ok=True)
            if len(others) >= int(os.environ.get("GPU_PLACES", 99)):
                raise RuntimeError("CUDA out of memory. Tried to allocate 1.00 GiB.")
            (GPU / f"{os.getpid()}.run").touch()
            note(run=os.getpid(), seed=self.seed, neighbours=len(others))

        def step(self, action):
            if self.seed and self.steps == 60:
                note(held=self.seed)
            while self.seed and self.steps == 60 and (GPU / "hold").exists() and not self.seen_sigterm():
                time.sleep(0.02)
            if self.seed == os.environ.get("GPU_CULPRIT", "") and self.steps == 90:
                (GPU / "fault").touch()
            if self.seed and (GPU / "fault").exists():
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            time.sleep(0.01)
            return super().step(action)

        def seen_sigterm(self):
            return signal.getsignal(signal.SIGTERM).__self__.signal

    gym.register("OnGpu-v0", OnGpu, disable_env_checker=True)
