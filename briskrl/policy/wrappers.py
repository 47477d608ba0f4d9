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

        layers: list[Any] = [self.outer]  # outermost first, down to what gym.make gave
        while isinstance(layers[-1], gym.Wrapper) and layers[-1] not in made:
            layers.append(layers[-1].env)
        self.inside: list[Any] = [layers.pop(0)]
        while layers[1:] and (self._is_passive(layers[0]) or _keeps_no_state(layers[0]) or self._watches(layers)):
            self.inside.append(layers.pop(0))

        self.env: Any = layers[0]
        self.own = [env for env in self.inside[1:] if not self._is_passive(env)]
        self.observation_space = self.critic_space = self.env.observation_space
        self.action_space = self.env.action_space
        self.left = [type(env).__name__ for env in layers[-2::-1] if not self._is_passive(env)]  # innermost first
        self.hides_scaling = self._scale(layers)

    def _is_passive(self, env: Any) -> bool:
        return self.run.script.is_adapter(env) or isinstance(env, _BYSTANDERS)

    def _scale(self, layers: list) -> bool:
        return any(isinstance(env, gym.ActionWrapper) or self.run.script.is_adapter(env) for env in layers[1:-1])

    def _watches(self, layers: list) -> bool:
        """Whether the first stands over the actions' scaling, and changes no observation or action in random play."""
        name = type(layers[0]).__name__
        if self._scale(layers) and name not in self.run.watchers:
            steps = _random_play(layers[0], layers[0])
            self.run.watchers[name] = bool(steps) and all(_same(outside, inside) for outside, inside in steps)
        return self.run.watchers.get(name, False)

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
        self.relay = _Relay(self.env)
        kept = [env for env in self.inside if not self.run.watchers.get(type(env).__name__)]
        for outer, inner in zip(kept, [*kept[1:], self.relay]):
            outer.env = inner

    def from_env(self, observations: Any) -> np.ndarray:
        if self._is_plain:
            return np.asarray(observations, np.float32).reshape(len(observations), -1)
        return np.stack([self._from_env(obs) for obs in observations])

    def to_env(self, actions: np.ndarray) -> Any:
        return self._scaled(actions) if self._is_plain else [self._to_env(action) for action in actions]

    def _scaled(self, actions: np.ndarray) -> np.ndarray:
        space: Any = self.action_space
        if isinstance(space, gym.spaces.Discrete):
            return actions + space.start
        centre, radius, low, high = self._units
        actions = centre + radius * actions.reshape(-1, *space.shape).astype(float)
        return np.minimum(np.maximum(actions, low), high).astype(space.dtype)

    @functools.cached_property
    def _is_plain(self) -> bool:
        """Whether the wrappers only flatten a Box and scale actions as declared, so that a batch can skip them."""
        script, boxes = self.run.script, (self.observation_space, self.action_space)
        stock = all(type(env) is gym.wrappers.FlattenObservation or script.is_scaling(env) for env in self.own)
        if not stock or not isinstance(boxes[0], gym.spaces.Box):
            return False
        rng = np.random.default_rng(0)
        obs = rng.integers(100, size=boxes[0].shape) if boxes[0].dtype.kind != "f" else rng.normal(size=boxes[0].shape)
        if isinstance(boxes[1], gym.spaces.Box):
            units = (*script.action_units(self.run.args, boxes[1]), boxes[1].low, boxes[1].high)
            self._units = [np.zeros((1, *boxes[1].shape)) + x for x in units]  # like shapes and types are quickest
            actions: Any = rng.normal(size=(16, *self.outer.action_space.shape)).astype(np.float32)
        elif isinstance(boxes[1], gym.spaces.Discrete):
            actions = np.arange(min(boxes[1].n, 16))
        else:
            return False
        with contextlib.suppress(Exception):  # an edit may have changed either
            same_obs = np.array_equal(self._from_env(obs), obs.ravel().astype(np.float32))
            return same_obs and np.allclose([*map(self._to_env, actions)], self._scaled(actions), atol=1e-6)
        return False

    def _from_env(self, obs: Any) -> np.ndarray:
        self.relay.obs = obs
        agent_obs, _ = self.outer.reset()
        return np.array(agent_obs)

    def _to_env(self, action: Any) -> Any:
        self.outer.step(action)
        return self.relay.action

    def require_independent(self) -> None:
        """A wrapper that reads the env's state would read an idle env here, and act wrongly."""
        if self.own and not self._is_plain and self._reads_the_env:
            names = " or ".join(type(env).__name__ for env in self.own)
            raise UserError(
                f"{names} in make_env reads the env itself, so an observation isn't enough. "
                "Step policy.make_agent_env(), and call policy.act(obs[None])[0]."
            )

    @functools.cached_property
    def _reads_the_env(self) -> bool:
        """Whether the wrappers, over a live env, give other results than over the relay."""
        steps = []
        with contextlib.suppress(Exception):  # an env may refuse a twin
            live = Layers(self.run)
            with live.outer:
                steps = _random_play(live.outer, live.inside[-1])
        for (obs, action), (raw_obs, raw_action) in steps:
            try:
                twice = [(self._from_env(raw_obs), self._to_env(action)) for _ in range(2)]
            except Exception:  # as what it reads may not exist before a reset
                return True
            if _same(*twice) and not _same(twice[0], (obs, raw_action)):  # noise is no fault
                return True
        return False


def _random_play(env: Any, lowest: Any) -> list[tuple]:
    """The observation and the action of some steps, outside `env` and under `lowest`, one of its wrappers."""
    steps: list[tuple] = []
    tap = _Tap(lowest.env)
    with mock.patch.object(lowest, "env", tap), contextlib.suppress(Exception), randomness.seeded("cpu", 0):
        env.action_space.seed(0)
        over = True
        for _ in range(50):
            if over:
                obs, _ = env.reset(seed=len(steps))
            outside = (copy.deepcopy(obs), env.action_space.sample())
            raw_obs = tap.obs
            obs, _, terminated, truncated, _ = env.step(copy.deepcopy(outside[1]))
            steps.append((outside, (raw_obs, tap.action)))
            over = terminated or truncated
    return steps


def _same(a: tuple, b: tuple) -> bool:
    return gym.utils.env_checker.data_equivalence(a, b)


def _keeps_no_state(env: Any) -> bool:
    steps = (gym.ObservationWrapper.step, gym.ActionWrapper.step, gym.RewardWrapper.step)
    plain = type(env).step in steps and type(env).reset in (gym.ObservationWrapper.reset, gym.Wrapper.reset)
    return plain and not isinstance(env, (gym.wrappers.NormalizeObservation, gym.wrappers.DelayObservation))
