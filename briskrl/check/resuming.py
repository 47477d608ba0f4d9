"""Stop a script and resume it, and name whatever training had changed that didn't come back."""

import contextlib
import inspect
import re
import shutil
import tempfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from ..common import loading
from ..runs import interface, legacy
from . import watching
from .lockstep import Differs, Enough


def _values(x: Any, name: str, scratch: re.Pattern, seen: dict) -> Iterator[tuple[str, Any]]:
    """A copy of each number and array that x holds, by its name."""
    if scratch.fullmatch(name) or isinstance(x, gym.Env | gym.vector.VectorEnv):  # a resume starts new episodes
        return
    if isinstance(x, torch.Tensor | np.ndarray | np.generic | int | float | str):
        yield name, np.array(x.double().numpy(force=True) if torch.is_tensor(x) else x)
    elif isinstance(x, set | frozenset):
        yield name, np.array(sorted(map(repr, x)))
    elif id(x) not in seen and not inspect.ismodule(x) and not inspect.isclass(x) and not inspect.isroutine(x):
        seen[id(x)] = x
        for i, (key, part) in enumerate(_parts(x).items()):
            inner = re.sub("^_(modules|parameters|buffers)$", "", key) if isinstance(key, str) else i
            yield from _values(part, f"{name}.{inner}".strip("."), scratch, seen)


def _parts(x: Any) -> dict:
    """A container's items, or the attributes of an object that has a state or whose class is the user's."""
    if isinstance(x, list | tuple | deque):
        return dict(enumerate(x))
    if isinstance(x, dict):
        return x
    installed = "-packages" in getattr(inspect.getmodule(x), "__file__", "-packages")
    ours = type(x).__module__.startswith("briskrl_script")
    return getattr(x, "__dict__", {}) if ours or hasattr(x, "state_dict") or not installed else {}


def _states(path: Path, flags: list[str], folder: Path, copy: Path | None, most_updates: float) -> list[dict]:
    """At the start, at a step near the end where the folder is saved and copied, and at the step after that."""
    script = interface.describe(loading.load(path))
    scratch = re.compile("|".join([*legacy.scratch(script).split(), r"AS_WRITTEN|.*\.training"]))
    updates: list = []
    names: list[str] = []  # the variables that exist before the training loop
    states: list[dict] = []

    def watch(run: Any, variables: dict[str, Any], near_the_end: bool) -> None:
        names[:] = names or variables
        if copy and len(states) == 1:
            if not near_the_end and len(updates) < most_updates:
                return
            run.checkpoint()
            shutil.copytree(folder, copy)
        own = {name: x for name, x in vars(script.module).items() if not name.startswith("__")}
        held = {name: variables.get(name) for name in names} | own
        states.append(dict(_values(held, "", scratch, seen={id(run): run, id(run.env): run.env})))
        if len(states) == (3 if copy else 2):
            raise Enough

    watching.updates(script, updates.append, lambda *_: None)
    watching.steps(script, watch)
    with contextlib.suppress(Enough):
        script.module.train(script.module.parse_args([*flags, f"--run-dir={folder}", "--resume"]))
    return states


def _differing(a: dict, b: dict) -> set[str]:
    return {name for name in a if name not in b or a[name].tobytes() != b[name].tobytes()}


def compare(path: Path, flags: list[str], most_updates: float) -> None:
    """A value that the next step sets anew, as a schedule does, isn't lost."""
    with tempfile.TemporaryDirectory() as scratch:
        start, *first = _states(path, flags, Path(scratch, "first"), Path(scratch, "second"), most_updates)
        if len(first) < 2:  # it stopped early by itself
            return
        second = _states(path, flags, Path(scratch, "second"), None, most_updates)
    lost = _differing(first[0], start) & _differing(first[0], second[0]) & _differing(first[1], second[-1])
    if names := sorted({re.sub(r"(\.\d+)+$", "", name) for name in lost}):
        mend = "Keep it in an nn.Buffer or in run.kept, or give run.start an object with a state_dict()."
        raise Differs(f"{', '.join(names[:8])} didn't come back. {mend}")
