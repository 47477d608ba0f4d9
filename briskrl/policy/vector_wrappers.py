"""What wrappers.py does, for a script whose make_env gives all its envs at once."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from torch.utils._pytree import tree_leaves, tree_map

from ..common.observations import in_numpy, like
from ..runs.saved import OpenRun
from . import known
from .wrappers import _PATCHING


class VectorLayers:
    """New envs from the script, parted into the wrappers that a policy can stand in for and what is under them."""

    def __init__(self, run: OpenRun, num_envs: int = 1, **kwargs: Any) -> None:
        self.run = run
        self.left: list[str] = []  # the names of the script's wrappers that are in `env`, innermost first
        made = []
        make = gym.make_vec

        def watched_make(*words: Any, **keywords: Any) -> Any:
            self.left += [getattr(wrapper, "__name__", "a wrapper") for wrapper in keywords.get("wrappers") or ()]
            made.append(make(*words, **keywords | kwargs))
            return made[-1]

        with _PATCHING, mock.patch.object(gym, "make_vec", watched_make):
            self.outer = run.make_env(num_envs)
        self.has_state = run.give_state(self.outer, num_envs)
        self.inside: list[Any] = []  # outermost first
        self.env = self.outer.env
        while self.env not in made and (known.is_bystander(self.env) or known.is_formula(self.env)):
            self.inside.append(self.env)
            self.env = self.env.env
        below = []
        env = self.env
        while isinstance(env, gym.vector.VectorWrapper) and env not in made:
            below.append(env)
            env = env.env
        self.left += [type(env).__name__ for env in reversed(below)]
        self.hides_scaling = any(isinstance(env, gym.vector.VectorActionWrapper) for env in below)
        the_user_s = [env for env in below if known.is_transform(env) or not known.is_gymnasium_s(env)]
        self.needs_own_env = self.hides_scaling or bool(the_user_s)
        self.extra = [env for env in self.inside if not known.is_bystander(env) and not known.only_reshapes(env)]

        self.action_space = self.env.single_action_space
        self.observation_space = self.critic_space = space = self.env.single_observation_space
        if isinstance(space, gym.spaces.Dict) and isinstance(self.outer.observation_space, gym.spaces.Dict):
            actor, critic = run.script.ask("entries", run.args, self.outer.observation_space)
            if space.keys() >= {*actor, *critic}:
                self.observation_space = gym.spaces.Dict([(key, space[key]) for key in actor])
                self.critic_space = gym.spaces.Dict([(key, space[key]) for key in actor + critic])
        self.example = tree_leaves(self.env.reset(seed=0)[0])[0] if self.inside else np.empty(0)

    def bare_env(self) -> Any:
        return self.env

    def single_env(self) -> gym.Env:
        return _First(self.env)

    def _in_batches(self, rows: Any, convert: Callable) -> np.ndarray:
        """A wrapper may take only as many rows as its env has."""
        if not self.inside:
            return in_numpy(convert(rows))
        width = self.env.num_envs
        batches = [[rows[(start + i) % len(rows)] for i in range(width)] for start in range(0, len(rows), width)]
        return np.concatenate([in_numpy(convert(batch)) for batch in batches])[: len(rows)]

    def from_env(self, observations: list) -> np.ndarray:
        return self._in_batches(observations, self._from_env)

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        return self._in_batches(actions, self._to_env)

    def _from_env(self, rows: Any) -> Any:
        space = self.env.single_observation_space
        if isinstance(space, gym.spaces.Dict):  # acting needs none of the critic's entries
            zeros = tree_map(lambda x: x[0], create_empty_array(space, 1))
            rows = [zeros | row for row in rows]
        batch: Any = create_empty_array(space, len(rows))
        batch = rows if isinstance(rows, np.ndarray) else concatenate(space, rows, batch)
        obs = tree_map(lambda x: like(self.example, x), batch)
        for wrapper in reversed(self.inside):
            obs = wrapper.observations(obs) if hasattr(wrapper, "observations") else obs
        return self.outer.flat(self.outer.observation_space, obs)

    def _to_env(self, rows: Any) -> Any:
        batch = self.outer.to_env(torch.as_tensor(np.array(rows), device=self.run.args.device))
        batch = like(self.example, in_numpy(batch))
        for wrapper in self.inside:
            batch = wrapper.actions(batch) if hasattr(wrapper, "actions") else batch
        return batch


class _First(gym.Env):
    """A vector env of one, as a plain env of NumPy arrays. Reset it after each end."""

    def __init__(self, envs: Any) -> None:
        self.envs = envs

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        obs, info = self.envs.reset(seed=seed)
        self.example = tree_leaves(obs)[0]
        return self._first(obs), info

    def step(self, action: Any) -> tuple:
        obs, *outcome, info = self.envs.step(like(self.example, np.asarray(action)[None]))
        return self._first(obs), *[in_numpy(x).item() for x in outcome], info

    def _first(self, obs: Any) -> Any:
        return next(iterate(self.envs.observation_space, tree_map(in_numpy, obs)))

    def close(self) -> None:
        self.envs.close()
