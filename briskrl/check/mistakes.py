"""Mistakes that every mode shares, so that no comparison shows them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch

from ..common.errors import UserError
from ..common.observations import leaves


def stray_tensors(agent: torch.nn.Module) -> Iterator[str]:
    """Those that wouldn't follow the agent to a GPU."""
    for prefix, module in agent.named_modules():
        for key, value in vars(module).items():
            if torch.is_tensor(value):
                yield f"{prefix}.{key}".strip(".") + " would stay on the CPU. Make it an nn.Buffer."


@contextlib.contextmanager
def choices_checked() -> Iterator[None]:
    """Each env made in this block refuses an observation outside its Discrete space: it would flatten wrongly."""
    make = gym.make

    def checked_make(*words: Any, **keywords: Any) -> Any:
        env: Any = make(*words, **keywords)
        env.reset = _checking(env.reset, env.observation_space)
        env.step = _checking(env.step, env.observation_space)
        return env

    with mock.patch.object(gym, "make", checked_make):
        yield


def _checking(method: Callable, space: gym.Space) -> Callable:
    def call(*inputs: Any, **options: Any) -> Any:
        out = method(*inputs, **options)
        for name, part, value in leaves(space, out[0]):
            if isinstance(part, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
                count = getattr(part, "nvec", None) if part.shape else part.n  # type: ignore[union-attr]
                if np.any(value < part.start) or np.any(value >= part.start + count):
                    raise UserError(f"The env's {name} is {value}, which is outside {part}. Widen the space.")
        return out

    return call
