"""Tell one observation from a batch, and refuse one that doesn't fit its space."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from .errors import UserError


def in_numpy(x: Any) -> Any:
    """An array of torch or JAX as one of NumPy. Anything else stays as it is."""
    if torch.is_tensor(x):
        return x.numpy(force=True)
    return np.asarray(x) if _is_jax(x) else x


def like(example: Any, array: Any) -> Any:
    """As the example's kind of array, on its device."""
    if torch.is_tensor(example):
        return torch.as_tensor(array, device=example.device)
    return example.__array_namespace__().asarray(array, device=example.device) if _is_jax(example) else array


def _is_jax(x: Any) -> bool:
    return "jax" in type(x).__module__


def leaves(space: Any, value: Any = None, name: str = "obs") -> Iterator[tuple[str, Any, Any]]:
    """The name, space and value of each array in a nested observation, in the order that Gymnasium flattens them."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        yield name, space, value
        return
    for key, part in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
        yield from leaves(part, None if value is None else value[key], f"{name}.{key}")


def split(space: gym.Space, obs: Any) -> tuple[Any, bool]:
    """The single observations in obs, each checked, and whether it was a batch."""
    if isinstance(obs, tuple) and len(obs) == 2 and isinstance(obs[1], dict) and not _ends_in_dict(space):
        raise UserError("That is all of env.reset(). Pass only the observation: obs, info = env.reset().")
    if _is_list_of_observations(space, obs):
        for single in obs:
            if _batch_size(space, single) is not None:
                raise UserError("A list must hold single observations, not batches.")
        return obs, True
    if isinstance(space, spaces.Box):  # whose batch stays one array
        batched = _array_size(space, obs, "obs") is not None
        return np.asarray(obs) if batched else np.asarray(obs)[None], batched
    size = _batch_size(space, obs)
    if size is None:
        return [obs], False
    return [_row(space, obs, i) for i in range(size)], True


def _ends_in_dict(space: gym.Space) -> bool:
    return isinstance(space, spaces.Tuple) and isinstance(space[-1], spaces.Dict)


def _is_list_of_observations(space: gym.Space, obs: Any) -> bool:
    if not isinstance(obs, list) or not obs:
        return False
    if isinstance(space, spaces.Tuple):
        return all(isinstance(single, tuple) for single in obs)
    return isinstance(space, spaces.Dict)


def _row(space: gym.Space, batch: Any, i: int) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _row(part, batch[key], i) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_row(part, x, i) for part, x in zip(space, batch))
    return batch[i]


def _batch_size(space: gym.Space, obs: Any) -> int | None:
    """None for a single observation."""
    sizes = dict(_sizes(space, obs, "obs"))
    if len(set(sizes.values())) > 1:
        parts = [f"{name} is {'single' if size is None else f'a batch of {size}'}" for name, size in sizes.items()]
        raise UserError(f"The entries disagree: {', '.join(parts)}. Check that none are swapped.")
    return next(iter(sizes.values()), None)


def _sizes(space: gym.Space, value: Any, name: str) -> Iterator[tuple[str, int | None]]:
    """The name and batch size of each array."""
    if isinstance(space, spaces.Dict):
        missing = [key for key in space.spaces if not isinstance(value, Mapping) or key not in value]
        if missing:
            raise UserError(f"{name} has no {missing[0]!r}. Pass a dict with the keys {list(space.spaces)}.")
        for key, part in space.items():
            yield from _sizes(part, value[key], f"{name}.{key}")
    elif isinstance(space, spaces.Tuple):
        if not isinstance(value, tuple | list | np.ndarray) or len(value) != len(space):
            raise UserError(f"{name} must be a tuple of {len(space)} parts, as in {space}.")
        for i, part in enumerate(space):
            yield from _sizes(part, value[i], f"{name}.{i}")
    elif space.shape is not None:  # text and the like have none, and only a wrapper can read them
        yield name, _array_size(space, value, name)


def _array_size(space: Any, value: Any, name: str) -> int | None:
    try:
        array = np.asarray(value)
        finite = np.count_nonzero(np.isfinite(array)) == array.size  # quicker than all()
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{name} isn't an array of numbers. Pass one of shape {space.shape}.") from error
    single = array.shape == space.shape
    if not single and (array.shape[1:] != space.shape or not array.size):
        raise UserError(f"{name} has shape {array.shape}, not {space.shape} or a batch of it.")
    if not finite:
        raise UserError(f"{name} holds a NaN or an infinity. Pass finite numbers.")
    if space.dtype.kind != "f" and array.dtype.kind == "f" and (array % 1).any():
        raise UserError(f"{name} holds fractions, and {space} has whole numbers. Pass it as the env gives it.")

    if isinstance(space, spaces.Box):
        clipped = np.minimum(np.maximum(array, space.low), space.high)
        if np.count_nonzero(clipped != array) and abs(clipped.astype(float) - array).max() > 1e-3:
            warnings.warn(f"{name} is outside the bounds of {space}.", stacklevel=1)  # envs often overstep theirs
    else:
        first = getattr(space, "start", 0)
        count = 2 if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
        if (array < first).any() or (array >= first + (space.n if count is None else count)).any():
            raise UserError(f"{name} is {array.tolist()}, which is outside {space}.")
    return None if single else len(array)
