"""Find and load training scripts, ours or a user's copy."""

import importlib.util
import itertools
import os
import sys
from pathlib import Path
from typing import Any

from .errors import USER_ERRORS, UserError

PACKAGE = __name__.partition(".")[0]  # briskrl, or in a checkout tools
ROOT = Path(__file__).resolve().parents[2]  # of a checkout
ALGOS = ROOT / "algos" if Path(__file__).parents[1].name == "tools" else ROOT / "briskrl"
RECIPES = ROOT / "recipes" if ALGOS.name == "algos" else ALGOS / "recipes"
PROGRAM = "./benchmark.sh" if PACKAGE == "tools" else "briskrl"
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
