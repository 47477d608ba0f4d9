"""Find and import training scripts, ours or a user's copy."""

import importlib.util
import itertools
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
CORE = ("sac", "td3", "dqn", "ppo")
FOOT = "# ======== The algorithm ends here."  # where the code shared by all scripts begins
COUNTER = itertools.count()


class UserError(Exception):
    """A cause and its mend, shown without a traceback."""


def find(script: str | Path) -> Path:
    """A path, or a short name such as `sac`."""
    for path in (Path(script), ROOT / "algos" / f"{script}_fast.py", ROOT / "algos" / f"{script}.py"):
        if path.is_file():
            return path.resolve()
    raise UserError(f"No script {script}. Give a path, or a name such as {', '.join(CORE)}.")


def load(script: str | Path) -> Any:
    """Import a fresh copy of the script, which the caller may patch freely."""
    path = find(script)
    spec = importlib.util.spec_from_file_location(f"{path.stem.replace('.', '_')}_{next(COUNTER)}", path)
    if spec is None or spec.loader is None:
        raise UserError(f"{path} is not a Python file. Give a training script.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # no __pycache__ in run folders
    return module


def parse(module: Any, flags: list[str]) -> Any:
    """The script's Args, with any defaults that follow the env filled in."""
    args = module.parse_args(flags)
    return module.with_defaults(args) if hasattr(module, "with_defaults") else args


def switches(module: Any) -> list[str]:
    """The names of the script's speed switches, a user's own included."""
    names = list(module.Args.__dataclass_fields__)
    return names[names.index("baseline") + 1 : names.index("device")]


def eager_switches(module: Any, device: str) -> list[str]:
    """The switches that do something on this device without a graph."""
    idle = {"compile", "cudagraphs", "few_guards", "fuse_thin"} | (set() if device == "cpu" else {"numpy_policy"})
    idle |= set() if module.has_onednn(device) else {"onednn"}
    return [name for name in switches(module) if name not in idle]


def mode_flags(mode: str) -> list[str]:
    """baseline+lerp to --baseline --lerp."""
    return [f"--{word.replace('_', '-')}" for word in mode.split("+") if word != "eager"]
