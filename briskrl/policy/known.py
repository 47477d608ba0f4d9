"""The wrappers that a policy can stand in for. They are known by their type: no trial can show that one is harmless."""

import dataclasses
import inspect
from typing import Any

import gymnasium as gym
import numpy as np

_BYSTANDERS = "TimeLimit OrderEnforcing RecordEpisodeStatistics NormalizeReward"
_RESHAPING = "FlattenObservation ReshapeObservation"
_FORMULAS = "FilterObservation GrayscaleObservation ResizeObservation RescaleObservation DtypeObservation"
_FORMULAS += f" ClipAction RescaleAction {_RESHAPING}"
_CONSTANTS = (int, float, str, tuple, type, np.ndarray, np.generic, np.ufunc, gym.Space)


def is_gymnasium_s(wrapper: Any, names: str = "") -> bool:
    """Whether it is one of Gymnasium's own classes, plain or vector, and not a subclass."""
    kind = type(wrapper)
    return kind.__module__.startswith("gymnasium.") and (not names or kind.__name__ in names.split())


def is_bystander(wrapper: Any) -> bool:
    """It changes no observation or action."""
    kind = type(wrapper)
    bases: Any = (gym.RewardWrapper, gym.vector.VectorRewardWrapper)
    only_rewards = any(kind.step is base.step and kind.reset is base.reset for base in bases)
    return only_rewards or is_gymnasium_s(wrapper, _BYSTANDERS)


def only_reshapes(wrapper: Any) -> bool:
    return is_gymnasium_s(wrapper, _RESHAPING)


def is_transform(wrapper: Any) -> bool:
    return is_gymnasium_s(wrapper, "TransformObservation TransformAction")


def is_formula(wrapper: Any) -> bool:
    """It maps each observation or action by itself, and reads nothing else."""
    return _is_constant(wrapper.func) if is_transform(wrapper) else is_gymnasium_s(wrapper, _FORMULAS)


def _is_constant(x: Any, depth: int = 0) -> bool:
    """A function is, if all that it names from outside is. So one that names its env, or a list, isn't."""
    if inspect.isfunction(x) and depth < 4:
        outside = inspect.getclosurevars(x)
        named = [*outside.nonlocals.values(), *outside.globals.values(), *(x.__defaults__ or ())]
        return all(_is_constant(value, depth + 1) for value in named)
    flags = dataclasses.is_dataclass(x) and hasattr(x, "env_id")
    library = inspect.ismodule(x) or getattr(x, "__module__", None) in ("numpy", "torch", "math")
    return x is None or flags or library or isinstance(x, _CONSTANTS)
