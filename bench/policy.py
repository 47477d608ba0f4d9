"""A saved run's policy, from the env's raw observations to actions for its step."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch

from . import scripts


def leaves(space: Any, value: Any = None, name: str = "obs") -> Iterator[tuple[str, Any, Any]]:
    """The name, space and value of each array in a nested observation, in the order that Gymnasium flattens them."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        yield name, space, value
        return
    for key, part in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
        yield from leaves(part, None if value is None else value[key], f"{name}.{key}")


class _Relay(gym.Wrapper):
    """Stands under the wrappers in the env's place: it hands them `obs`, and keeps the action that they send down."""

    obs: Any = None

    def reset(self, **kwargs: Any) -> Any:
        return self.obs, {}

    def step(self, action: Any) -> Any:
        self.action = action
        return self.obs, 0.0, False, False, {}


class Policy:
    """`policy(obs)` takes one observation of `make_env()`, or a batch, and gives actions for its `step`.

    That env is plain `gym.make`'s, unless `wrappers` names some that keep state, such as Atari's frame stack.
    """

    def __init__(
        self,
        folder: str | Path,
        sample: bool = False,
        epsilon: float = 0.0,
        device: str = "cpu",
        script: str | None = None,
    ) -> None:
        if not 0 <= epsilon <= 1:
            raise scripts.UserError(f"epsilon is {epsilon}. Choose a value from 0 to 1.")
        self.run, self.sample, self.epsilon = scripts.open_run(folder, device, script), sample, epsilon
        self.outer, inner, self.wrappers = self._split()
        self.outer.close()
        self.observation_space, self.action_space = inner.env.observation_space, inner.env.action_space
        self._relay = inner.env = _Relay(inner.env)
        if self.wrappers and "atari" not in scripts.algorithm(self.run.module):
            warnings.warn(f"This policy expects {self.wrappers} on its env. Use policy.make_env().", stacklevel=3)
        self.reset()

    def _split(self, **kwargs: Any) -> tuple[Any, Any, list[str]]:
        """The script's env; its last wrapper that the policy can stand in for; and the wrappers under that."""
        made, make = [], gym.make

        def watched_make(*words: Any, **keywords: Any) -> Any:
            made.append(make(*words, **keywords | kwargs))
            return made[-1]

        with mock.patch.object(gym, "make", watched_make):
            outer = inner = gym.Wrapper[Any, Any, Any, Any](self.run.module.make_env(self.run.args))
        while inner.env not in made and self._keeps_no_state(inner.env):
            inner = inner.env  # type: ignore[assignment]
        env, left = inner.env, list[str]()
        while isinstance(env, gym.Wrapper) and env not in made:
            env, left = env.env, [type(env).__name__, *left]
        return outer, inner, left

    def _keeps_no_state(self, env: Any) -> bool:
        if isinstance(env, (getattr(self.run.module, "Adapter", ()), gym.wrappers.RecordEpisodeStatistics)):
            return True
        steps = (gym.ObservationWrapper.step, gym.ActionWrapper.step, gym.RewardWrapper.step)
        plain = type(env).step in steps and type(env).reset in (gym.ObservationWrapper.reset, gym.Wrapper.reset)
        return plain and not isinstance(env, gym.wrappers.NormalizeObservation)

    def make_env(self, **kwargs: Any) -> Any:
        """A new env of the kind that this policy acts in. kwargs, such as render_mode, go to gym.make."""
        return self._split(**kwargs)[1].env

    def make_agent_env(self, **kwargs: Any) -> Any:
        """The script's own env, with all its wrappers: the one that `act` acts in."""
        return self._split(**kwargs)[0]

    def reset(self) -> None:
        """Forget the episode. An LSTM needs this before each one."""
        agent, self._memory = self.run.agent, list[torch.Tensor]()
        self._greedy = None if scripts.is_mini(self.run.module) else agent.greedy()

    def __call__(self, obs: Any) -> Any:
        name, space, first = next(leaves(self.observation_space, obs))
        if np.shape(first) == space.shape:
            return self._to_env(self.act(self._from_env(obs)[None])[0])
        if np.shape(first)[1:] != space.shape:
            hint = " Take observations from policy.make_env()." if self.wrappers else ""
            raise scripts.UserError(f"{name} has shape {np.shape(first)}, not {space.shape} or a batch of it.{hint}")
        batch = gym.vector.utils.iterate(gym.vector.utils.batch_space(self.observation_space, len(first)), obs)
        return np.array([self._to_env(action) for action in self.act(np.stack([*map(self._from_env, batch)]))])

    def _from_env(self, obs: Any) -> np.ndarray:
        self._relay.obs = obs
        return np.asarray(self.outer.reset()[0])

    def _to_env(self, action: Any) -> Any:
        self.outer.step(action)
        return self._relay.action

    @torch.no_grad()
    def act(self, obs: np.ndarray) -> np.ndarray:
        """The agent's own actions [N, ...] for its own observations [N, ...]: those outside all the wrappers."""
        agent, args = self.run.agent, self.run.args
        obs = obs if "frame_stack" in vars(args) else obs.astype(np.float32)
        explores = self.sample and not hasattr(args, "end_e")
        if self._greedy and not explores:
            actions = self._greedy(obs)
        else:
            x = torch.as_tensor(agent.obs_norm.scale(obs) if hasattr(agent, "obs_norm") else obs, device=args.device)
            actions = (self._explore(x) if explores else agent.greedy(x)).cpu().numpy()
        if epsilon := self.epsilon or (self.sample and getattr(args, "end_e", 0)):  # DQN samples by its last epsilon
            for i in np.flatnonzero(np.random.random(len(obs)) < epsilon):
                actions[i] = self._random_action()
        return actions

    def _explore(self, obs: torch.Tensor) -> torch.Tensor:
        agent, args = self.run.agent, self.run.args
        if not hasattr(args, "num_steps"):
            return agent.explore(obs)
        if scripts.is_mini(self.run.module):
            return agent.greedy(obs, agent.noise(len(obs)))
        noise = agent.actor.noise(1, len(obs), args.device)[0]
        if hasattr(args, "lstm_size"):
            out = agent.explore(obs, noise, *self._memory or [obs.new_zeros(len(obs), args.lstm_size)] * 2)
            self._memory = list(out[1:3])
        else:
            out = agent.explore(obs, noise)
        return out[0] if isinstance(out, tuple) else out

    def _random_action(self) -> Any:
        space = self.outer.action_space
        if isinstance(space, gym.spaces.Box):
            return np.random.uniform(-1, 1, space.shape)
        return np.random.randint(space.n if isinstance(space, gym.spaces.Discrete) else space.nvec)
