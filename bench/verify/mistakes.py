"""Mistakes that every mode shares, so that no comparison shows them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch

from ..errors import UserError
from ..observations import leaves


def in_agent(agent: torch.nn.Module, moves: bool) -> Iterator[str]:
    """Layers that the agent doesn't own and, if it `moves` to a GPU, tensors that wouldn't follow."""
    owned = {*agent.modules()}
    for prefix, module in agent.named_modules():
        for key, value in vars(module).items():
            name = f"{prefix}.{key}".strip(".")
            if moves and torch.is_tensor(value):
                yield f"{name} would stay on the CPU. Make it an nn.Buffer."
            for item in torch.utils._pytree.tree_leaves(value):
                if isinstance(item, torch.nn.Module) and item not in owned and item.state_dict():
                    yield f"The layers in {name} aren't saved or moved. Use an nn.ModuleList or nn.ModuleDict."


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
