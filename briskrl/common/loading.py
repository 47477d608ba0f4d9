"""Find and load training scripts, ours or a user's copy."""

import importlib.util
import itertools
import os
import sys
from pathlib import Path
from typing import Any

from .. import HOME
from .errors import USER_ERRORS, UserError

ALGOS = HOME / "algos"
RECIPES = HOME / "recipes"
CORE = ("sac", "td3", "dqn", "ppo")
_NUMBERS = itertools.count()


def find(script: str | Path) -> Path:
    """A path, or a short name such as `sac` or `ppo_vector`."""
    for path in (Path(script), ALGOS / f"{script}_fast.py", ALGOS / f"{script}.py", ALGOS / script):
        if path.is_file():
            return path.resolve()
    raise UserError(f"No script {script}. Give a path, or a name such as {', '.join(CORE)}.")


def load(script: str | Path) -> Any:
    """Import a fresh copy of the script, which the caller may patch freely."""
    path = find(script)
    return execute(path, path.read_bytes())


def execute(path: Path, source: bytes) -> Any:
    spec = importlib.util.spec_from_file_location(f"briskrl_script_{next(_NUMBERS)}", path)
    if spec is None or spec.loader is None:
        raise UserError(f"{path} is not a Python file. Give a training script.")
    sys.path += [folder for folder in (str(path.parent), os.getcwd()) if folder not in sys.path]  # the user's modules
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(source, path, "exec"), vars(module))  # no __pycache__ in run folders
    if hasattr(module, "UserError"):
        USER_ERRORS.append(module.UserError)
    return module
