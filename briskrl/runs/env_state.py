"""Give a new env the state that training's had, such as a curriculum's level."""

import copy
import re
from typing import Any

import gymnasium as gym
from torch.utils._pytree import tree_leaves


def keys(state: dict[str, Any]) -> list[str]:
    """Those of a run's state that hold an env's, in order: envs, envs1, envs2..."""
    found = [name for name in state if re.fullmatch(r"envs\d*", name) and state[name]]
    return sorted(found, key=lambda name: int(name[4:] or 0))


def load(layers: list, state: dict[str, Any], trained: int, now: int, batched: bool) -> bool:
    """`layers` are those of `now` envs, and training had `trained`. False if some state fits only that many.

    A run saves the layers of the whole batch first, and then one layer of every single env at a time.
    """
    singles = [i for i, layer in enumerate(layers) if not batched or _is_single(layer)]
    first = min(singles, default=len(layers))
    whole = True
    for i, layer in enumerate(layers):
        of_the_batch = i < first
        if not of_the_batch:
            depth, env = divmod(i - first, now)
            i = first + depth * trained + env % trained
        saved = state.get(f"envs{i or ''}")
        if saved and trained != now and of_the_batch and _has_a_row_for_each(saved, trained):
            whole = False
        elif saved:
            layer.load_state_dict(copy.deepcopy(saved))
    return whole


def _is_single(layer: Any) -> bool:
    return isinstance(layer, gym.Env) and not hasattr(layer, "num_envs")


def _has_a_row_for_each(saved: dict, count: int) -> bool:
    leaves = tree_leaves(saved, is_leaf=lambda x: isinstance(x, list))
    return any(count in getattr(x, "shape", [len(x)] if isinstance(x, list) else []) for x in leaves)
