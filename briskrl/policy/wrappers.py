"""Run the wrappers of a script's make_env on observations and actions that come from elsewhere."""

import ast
import functools
import itertools
import threading
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np

from ..common import loading
from ..runs.saved import OpenRun
from . import known

_PATCHING = threading.RLock()  # gym.make is one for the whole process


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

    has_state = True  # whether the env has all the state that training's had

    def __init__(self, run: OpenRun, **kwargs: Any) -> None:
        self.run = run
        script = run.script
        made = []
        make = gym.make

        def watched_make(*words: Any, **keywords: Any) -> Any:
            made.append(make(*words, **keywords | kwargs))
            return made[-1]

        with _PATCHING, mock.patch.object(gym, "make", watched_make):
            self.outer: Any = gym.Wrapper(run.make_env())
        run.give_state(self.outer.env)

        layers: list[Any] = [self.outer.env]  # outermost first, down to what gym.make gave
        while isinstance(layers[-1], gym.Wrapper) and layers[-1] not in made:
            layers.append(layers[-1].env)
        self.inside: list[Any] = []
        while layers[1:] and self._is_known(layers[0]):
            self.inside.append(layers.pop(0))
        self.env: Any = layers[0]
        self.observation_space = self.critic_space = self.env.observation_space
        self.action_space = self.env.action_space

        self.own = [env for env in self.inside if not script.is_adapter(env) and not known.is_bystander(env)]
        self.extra = [env for env in self.own if not script.is_scaling(env) and not known.only_reshapes(env)]
        left = [env for env in layers[-2::-1] if not known.is_bystander(env)]  # innermost first
        self.left = [type(env).__name__ for env in left if not script.is_adapter(env)]
        self.hides_scaling = any(isinstance(env, gym.ActionWrapper) or script.is_adapter(env) for env in left)
        self.needs_own_env = self.hides_scaling or any(map(self._is_the_user_s, left))

    def _is_known(self, env: Any) -> bool:
        script = self.run.script
        return script.is_adapter(env) or script.is_scaling(env) or known.is_bystander(env) or known.is_formula(env)

    def _is_the_user_s(self, env: Any) -> bool:
        """Whether a caller could take it to be inside the policy, or have no way to put it on another env."""
        if self._is_known(env) or self.run.script.is_game_wrapper(env):
            return False
        return known.is_transform(env) or not known.is_gymnasium_s(env)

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
        kept = [self.outer, *[env for env in self.inside if not known.is_bystander(env)], self.relay]
        for outer, inner in itertools.pairwise(kept):
            outer.env = inner

    def from_env(self, observations: Any) -> np.ndarray:
        if self._takes_batches:
            return np.asarray(observations, np.float32).reshape(len(observations), -1)
        return np.stack([self._from_env(obs) for obs in observations])

    def to_env(self, actions: np.ndarray) -> Any:
        if self._takes_batches:
            return self.own[0].action(actions) if self.own else actions
        return [self._to_env(action) for action in actions]

    @functools.cached_property
    def _takes_batches(self) -> bool:
        """Whether all that stands between a Box and the agent is our own code, as it is shipped."""
        scaled = getattr(self.run.module, "Scaled", None)
        plain = type(self.observation_space) is gym.spaces.Box and [*map(type, self.own)] in ([], [scaled])
        shipped = _adapters(loading.find("sac").read_bytes())
        return plain and _adapters(self.run.saved.source) in (shipped, shipped[1:])

    def _from_env(self, obs: Any) -> np.ndarray:
        self.relay.obs = obs
        agent_obs, _ = self.outer.reset()
        return np.array(agent_obs)

    def _to_env(self, action: Any) -> Any:
        self.outer.step(action)
        return self.relay.action


@functools.lru_cache
def _adapters(source: bytes) -> list[str]:
    """The code of a script's Scaled, if it has one, and of its Episodes."""
    classes = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
    return [ast.unparse(node) for node in classes if node.name in ("Scaled", "Episodes")]
