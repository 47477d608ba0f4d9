"""Run the wrappers of a script's make_env on observations and actions that come from elsewhere."""

import contextlib
import copy
import functools
import threading
from typing import Any
from unittest import mock

import gymnasium as gym
import gymnasium.utils.env_checker
import numpy as np

from ..common import randomness
from ..common.errors import UserError
from ..runs.saved import OpenRun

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


class _Tap(gym.Wrapper):
    """Stands where the relay would, over a live env, and keeps what last passed through it."""

    def reset(self, **kwargs: Any) -> Any:
        obs, info = self.env.reset(**kwargs)
        self.obs = copy.deepcopy(obs)
        return obs, info

    def step(self, action: Any) -> Any:
        obs, *rest = self.env.step(action)
        self.obs = copy.deepcopy(obs)
        self.action = action
        return obs, *rest


class Layers:
    """A new env from the script, parted into the wrappers that a policy can stand in for and what is under them."""

    def __init__(self, run: OpenRun, **kwargs: Any) -> None:
        self.run = run
        made = []
        make = gym.make

        def watched_make(*words: Any, **keywords: Any) -> Any:
            made.append(make(*words, **keywords | kwargs))
            return made[-1]

        with _PATCHING, mock.patch.object(gym, "make", watched_make):
            self.outer: Any = gym.Wrapper(run.make_env())

        def passive(env: Any) -> bool:
            return run.script.is_adapter(env) or isinstance(env, _BYSTANDERS)

        self.inside: list[Any] = [self.outer]  # outermost first
        self.env: Any = self.outer.env
        while self.env not in made and (passive(self.env) or _keeps_no_state(self.env)):
            self.inside.append(self.env)
            self.env = self.inside[-1].env

        self.own = [env for env in self.inside[1:] if not passive(env)]
        self.observation_space = self.critic_space = self.env.observation_space
        self.action_space = self.env.action_space
        self.left: list[str] = []  # the names of the script's wrappers that are in `env`, innermost first
        env = self.env
        while isinstance(env, gym.Wrapper) and env not in made:
            if not passive(env):
                self.left.insert(0, type(env).__name__)
            env = env.env

    def bare_env(self) -> gym.Env:
        """`env`, with any time limit from above it."""
        env = self.env
        for wrapper in self.inside:
            if isinstance(wrapper, gym.wrappers.TimeLimit):
                env = gym.wrappers.TimeLimit(env, wrapper._max_episode_steps)
        return env

    single_env = bare_env

    def cut_off(self) -> None:
        """Close the env, and keep the wrappers for `from_env` and `to_env`."""
        self.outer.close()
        self.relay = self.inside[-1].env = _Relay(self.env)

    def from_env(self, observations: list) -> np.ndarray:
        return np.stack([self._from_env(obs) for obs in observations])

    def to_env(self, actions: np.ndarray) -> list:
        return [self._to_env(action) for action in actions]

    def _from_env(self, obs: Any) -> np.ndarray:
        self.relay.obs = obs
        agent_obs, _ = self.outer.reset()
        return np.array(agent_obs)

    def _to_env(self, action: Any) -> Any:
        self.outer.step(action)
        return self.relay.action

    def require_independent(self) -> None:
        """A wrapper that reads the env's state would read an idle env here, and act wrongly."""
        if self._reads_the_env:
            names = " or ".join(type(env).__name__ for env in self.own)
            raise UserError(
                f"{names} in make_env reads the env itself, so an observation isn't enough. "
                "Step policy.make_agent_env(), and call policy.act(obs[None])[0]."
            )

    @functools.cached_property
    def _reads_the_env(self) -> bool:
        """Whether the wrappers, over a live env, give other results than over the relay."""
        if all(type(env) is gym.wrappers.FlattenObservation for env in self.own):
            return False
        for raw_obs, obs, action, raw_action in self._sample_steps():
            try:
                twice = [(self._from_env(raw_obs), self._to_env(action)) for _ in range(2)]
            except Exception:  # as what it reads may not exist before a reset
                return True
            if _same(*twice) and not _same(twice[0], (obs, raw_action)):  # noise is no fault
                return True
        return False

    def _sample_steps(self) -> list[tuple]:
        """The observation and the action of some steps, on each side of the wrappers."""
        steps: list[tuple] = []
        with contextlib.suppress(Exception), randomness.seeded("cpu", 0):  # an env may refuse random play, or a twin
            live = Layers(self.run)
            tap = live.inside[-1].env = _Tap(live.env)
            with live.outer as env:
                env.action_space.seed(0)
                over = True
                for _ in range(50):
                    if over:
                        obs, _ = env.reset(seed=len(steps))
                    seen = (tap.obs, np.array(obs), env.action_space.sample())
                    obs, _, terminated, truncated, _ = env.step(seen[-1])
                    steps.append((*seen, tap.action))
                    over = terminated or truncated
        return steps


def _same(a: tuple, b: tuple) -> bool:
    return gym.utils.env_checker.data_equivalence(a, b)


def _keeps_no_state(env: Any) -> bool:
    steps = (gym.ObservationWrapper.step, gym.ActionWrapper.step, gym.RewardWrapper.step)
    plain = type(env).step in steps and type(env).reset in (gym.ObservationWrapper.reset, gym.Wrapper.reset)
    return plain and not isinstance(env, (gym.wrappers.NormalizeObservation, gym.wrappers.DelayObservation))
