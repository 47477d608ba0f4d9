"""Run the wrappers of a script's make_env on observations and actions that come from elsewhere."""

import threading
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np

from .runs import OpenRun

_PATCHING = threading.RLock()  # gym.make is one for the whole process
_BYSTANDERS = (  # they keep state, but change no observation or action
    gym.wrappers.TimeLimit,
    gym.wrappers.OrderEnforcing,
    gym.wrappers.RecordEpisodeStatistics,
    gym.wrappers.NormalizeReward,
)


class _Relay(gym.Wrapper):
    """Stands under the wrappers in the env's place: it hands them `obs`, and keeps the action that they send down."""

    obs: Any = None

    def reset(self, **kwargs: Any) -> Any:
        return self.obs, {}

    def step(self, action: Any) -> Any:
        self.action = action
        return self.obs, 0.0, False, False, {}


class Layers:
    """A new env from the script, parted into the wrappers that a policy can stand in for and what is under them."""

    def __init__(self, run: OpenRun, **kwargs: Any) -> None:
        made = []
        make = gym.make

        def watched_make(*words: Any, **keywords: Any) -> Any:
            made.append(make(*words, **keywords | kwargs))
            return made[-1]

        with _PATCHING, mock.patch.object(gym, "make", watched_make):
            self.outer: Any = gym.Wrapper(run.module.make_env(run.args))
        adapters = tuple(getattr(run.module, name) for name in ("Adapter", "_Adapter") if hasattr(run.module, name))
        self.inside: list[Any] = [self.outer]  # outermost first
        self.env: Any = self.outer.env
        while self.env not in made and (isinstance(self.env, adapters + _BYSTANDERS) or _keeps_no_state(self.env)):
            self.inside.append(self.env)
            self.env = self.inside[-1].env

        self.left: list[str] = []  # the names of the script's wrappers that are in `env`, innermost first
        env = self.env
        while isinstance(env, gym.Wrapper) and env not in made:
            self.left.insert(0, type(env).__name__)
            env = env.env

    def bare_env(self) -> gym.Env:
        """`env`, with any time limit from above it."""
        env = self.env
        for wrapper in self.inside:
            if isinstance(wrapper, gym.wrappers.TimeLimit):
                env = gym.wrappers.TimeLimit(env, wrapper._max_episode_steps)
        return env

    def cut_off(self) -> None:
        """Close the env, and keep the wrappers for `from_env` and `to_env`."""
        self.outer.close()
        self.relay = self.inside[-1].env = _Relay(self.env)

    def from_env(self, obs: Any) -> np.ndarray:
        self.relay.obs = obs
        agent_obs, _ = self.outer.reset()
        return np.array(agent_obs)

    def to_env(self, action: Any) -> Any:
        self.outer.step(action)
        return self.relay.action


def _keeps_no_state(env: Any) -> bool:
    steps = (gym.ObservationWrapper.step, gym.ActionWrapper.step, gym.RewardWrapper.step)
    plain = type(env).step in steps and type(env).reset in (gym.ObservationWrapper.reset, gym.Wrapper.reset)
    return plain and not isinstance(env, (gym.wrappers.NormalizeObservation, gym.wrappers.DelayObservation))
