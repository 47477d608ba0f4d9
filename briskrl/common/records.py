"""Write results as JSON, with the hardware and the versions behind them."""

import importlib.metadata
import json
import os
import platform
import re
import shlex
import sys
from pathlib import Path
from typing import Any

from . import files
from .tables import Row


def rounded(value: Any) -> Any:
    """Measurements to five digits. Settings stay exact, since runs are told apart by them."""
    if isinstance(value, dict):
        return {key: x if key in ("settings", "modules") else rounded(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [rounded(x) for x in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value


def machine(device: str) -> Row:
    cpuinfo = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", cpuinfo)
    info: Row = {"cpu": name[1] if name else platform.processor(), "cores": os.cpu_count(), "device": device}
    info["avx512"] = "avx512f" in cpuinfo
    if device.startswith("cuda"):
        import torch

        info["gpu"] = torch.cuda.get_device_name(device)
    wanted = {"torch", "gymnasium", "numpy", "mujoco", "ale-py", "stable-baselines3", "sb3-contrib", "sbx-rl", "jax"}
    wanted |= {"rltools", "rsl-rl-lib", "envpool", "playground"}
    found = {(d.name or "").replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    return info | {"python": platform.python_version()} | {k: found[k] for k in sorted(wanted & found.keys())}


def write_json(path: Path, device: str, text: str = "", **results: Any) -> None:
    """Prints `text` only once the file is written."""
    program = "./benchmark.sh" if Path(sys.argv[0]).parent.name == "bench" else "briskrl"
    record = {"command": shlex.join([program, *sys.argv[1:]]), "machine": machine(device), **results}
    files.write(path, json.dumps(rounded(record)) + "\n")
    print(f"{text}\nWrote {path}".lstrip())
