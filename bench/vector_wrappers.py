"""What wrappers.py does, for a script whose make_env gives all its envs at once."""

from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from torch.utils._pytree import tree_leaves, tree_map

from .runs import OpenRun, with_envs
from .wrappers import _PATCHING

_BYSTANDERS = (gym.wrappers.vector.RecordEpisodeStatistics, gym.wrappers.vector.NormalizeReward)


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
            self.outer = run.script.make_env(with_envs(run.args, num_envs))
        self.inside: list[Any] = []  # outermost first
        self.env = self.outer.env
        while self.env not in made and _keeps_no_state(self.env):
            self.inside.append(self.env)
            self.env = self.env.env
        below = []
        env = self.env
        while isinstance(env, gym.vector.VectorWrapper) and env not in made:
            below.append(type(env).__name__)
            env = env.env
        self.left += reversed(below)

        self.action_space = self.env.single_action_space
        self.observation_space = self.critic_space = space = self.env.single_observation_space
        if isinstance(space, gym.spaces.Dict):
            seen = [(key, part) for key, part in space.items() if not run.script.ask("privileged", key)]
            self.observation_space = gym.spaces.Dict(seen)

    def bare_env(self) -> Any:
        return self.env

    def single_env(self) -> gym.Env:
        return _First(self.env)

    def cut_off(self) -> None:
        """Close the env, and keep the wrappers for `from_env` and `to_env`."""
        self.example = tree_leaves(self.env.reset(seed=0)[0])[0] if self.inside else np.empty(0)
        self.outer.close()

    def from_env(self, obs: Any) -> np.ndarray:
        zeros: Any = create_empty_array(self.critic_space, 1)
        if isinstance(obs, dict):  # acting needs none of the critic's entries
            obs = next(iterate(self.env.observation_space, zeros)) | obs
        obs = concatenate(self.critic_space, [obs], zeros)
        obs = tree_map(lambda x: _like(self.example, x), obs)
        for wrapper in reversed(self.inside):
            obs = wrapper.observations(obs) if hasattr(wrapper, "observations") else obs
        return self.outer.flat(self.outer.observation_space, obs).cpu().numpy()[0]

    def to_env(self, action: Any) -> Any:
        batch = self.outer.to_env(torch.as_tensor(np.asarray(action)[None], device=self.run.args.device))
        batch = _like(self.example, batch.cpu().numpy())
        for wrapper in self.inside:
            batch = wrapper.actions(batch) if hasattr(wrapper, "actions") else batch
        return _in_numpy(batch)[0]

    def require_independent(self) -> None:
        """Gymnasium's vector wrappers are given all that they read."""


class _First(gym.Env):
    """A vector env of one, as a plain env of NumPy arrays. Reset it after each end."""

    def __init__(self, envs: Any) -> None:
        self.envs = envs

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        obs, info = self.envs.reset(seed=seed)
        self.example = tree_leaves(obs)[0]
        return self._first(obs), info

    def step(self, action: Any) -> tuple:
        obs, *outcome, info = self.envs.step(_like(self.example, np.asarray(action)[None]))
        return self._first(obs), *[_in_numpy(x).item() for x in outcome], info

    def _first(self, obs: Any) -> Any:
        return next(iterate(self.envs.observation_space, tree_map(_in_numpy, obs)))

    def close(self) -> None:
        self.envs.close()


def _like(example: Any, array: np.ndarray) -> Any:
    if torch.is_tensor(example):
        return torch.as_tensor(array, device=example.device)
    return example.__array_namespace__().asarray(array)


def _in_numpy(x: Any) -> np.ndarray:
    return np.array(x.cpu().numpy() if torch.is_tensor(x) else x)


def _keeps_no_state(env: Any) -> bool:
    kinds = (gym.vector.VectorObservationWrapper, gym.vector.VectorActionWrapper, gym.vector.VectorRewardWrapper)
    plain = any(type(env).step is kind.step for kind in kinds)
    return isinstance(env, _BYSTANDERS) or (plain and not isinstance(env, gym.wrappers.vector.NormalizeObservation))
