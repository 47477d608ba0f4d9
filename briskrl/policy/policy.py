"""A saved run's policy, from the env's raw observations to actions for its step."""

import contextlib
import functools
import inspect
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ..common import observations
from ..common.errors import UserError
from ..runs import saved
from . import values
from .vector_wrappers import VectorLayers
from .wrappers import Layers


def _in_float32(device: str) -> Any:
    """As in training: cuDNN would round the inputs of convolutions to TF32."""
    if device == "cpu":
        return contextlib.nullcontext()
    cudnn = torch.backends.cudnn
    return cudnn.flags(cudnn.enabled, cudnn.benchmark, cudnn.benchmark_limit, cudnn.deterministic, allow_tf32=False)


class _Episode:
    """What a policy with memory remembers."""

    def __init__(self, run: saved.OpenRun) -> None:
        sizes = run.script.state_sizes(run.args).values()
        self.memory = [torch.zeros(1, size, device=run.args.device) for size in sizes]  # [N, size] each
        self.rows = 0  # N, once it has acted

    def fit(self, rows: int) -> None:
        if self.memory and not self.rows:
            self.memory[:] = [x.repeat(rows, 1) for x in self.memory]
            self.rows = rows
        elif self.memory and rows != self.rows:
            raise UserError(f"The LSTM remembers {self.rows} envs, and got {rows}. Call reset() to change that.")

    def forget(self, envs: np.ndarray) -> None:
        """`envs` are indices, or a mask. Zeros and ones with a repeat, one for each env, can only be a mask."""
        binary = envs.shape == (self.rows,) and np.isin(envs, (0, 1)).all()
        if binary and (envs.dtype.kind == "f" or len({*envs}) < len(envs)):
            envs = envs.astype(bool)
        keep = np.ones((self.rows, 1), np.float32)
        try:
            keep[envs if envs.size else []] = 0
        except IndexError as error:
            raise UserError(f"The LSTM remembers {self.rows} envs. Give indices or a mask of those.") from error
        self.memory[:] = [x * x.new_tensor(keep) for x in self.memory]


class Policy:
    """`policy(obs)` takes one observation of `make_env()`, or a batch, and gives actions for its `step`.

    That env is plain `gym.make`'s, under any that `wrappers` names: your own, or such as Atari's frame stack.
    """

    def __init__(
        self,
        folder: str | Path,
        sample: bool = False,
        epsilon: float = 0.0,
        device: str = "cpu",
        script: str | None = None,
        step: saved.Step = None,
        env_id: str | None = None,
        env_kwargs: dict[str, Any] | None = None,
    ) -> None:
        if not 0 <= epsilon <= 1:
            raise UserError(f"epsilon is {epsilon}. Choose a value from 0 to 1.")
        self._adopt(saved.open_run(folder, device, script, step, env_id, env_kwargs), sample, epsilon)

    def _adopt(self, run: saved.OpenRun, sample: bool, epsilon: float) -> None:
        self.run = run
        self.sample = sample
        self.epsilon = epsilon
        self._lock = threading.RLock()  # the wrappers hold one observation at a time
        self._threads = threading.local()
        self._first: Any = None  # the layers that stand between an env and the agent
        self.gave_env = False  # whether the caller has an env from make_env
        self._idle: Any = None  # a vector env that nobody has been given yet
        if not run.script.batched:
            layers = Layers(run)
            self._use(layers)
            layers.cut_off()
        self.reset()

    def _use(self, layers: Any) -> None:
        self._first = layers
        if "NormalizeObservation" in layers.left:
            warnings.warn(
                "NormalizeObservation's statistics weren't saved, so this policy acts otherwise.", stacklevel=1
            )
        elif layers.left and "atari" not in self.run.script.algorithm:
            warnings.warn(f"This policy expects {layers.left} on its env. Use policy.make_env().", stacklevel=1)

    def new_layers(self, **kwargs: Any) -> Any:
        """A vector script's first env serves the policy too, since a simulator may allow no second."""
        if not self.run.script.batched:
            return Layers(self.run, **kwargs)
        with self._lock:
            layers = self._idle if self._idle and kwargs in ({}, {"num_envs": 1}) else VectorLayers(self.run, **kwargs)
            self._idle = None
            if not self._first:
                self._use(layers)
        return layers

    @property
    def layers(self) -> Any:
        if not self._first:
            with self._lock:
                self._idle = self._idle if self._first else self.new_layers()
        return self._first

    outer = property(lambda self: self.layers.outer)
    wrappers = property(lambda self: self.layers.left)
    observation_space = property(lambda self: self.layers.observation_space)
    action_space = property(lambda self: self.layers.action_space)

    def __getstate__(self) -> tuple:
        """The script's text and the weights travel, so the folder needn't."""
        memory = (self._episode.memory, self._episode.rows)
        return self.run.as_saved(), self.run.args.device, self.sample, self.epsilon, memory, self.gave_env

    def __setstate__(self, state: tuple) -> None:
        contents, device, sample, epsilon, memory, *gave_env = state
        self._adopt(saved.OpenRun(contents, device), sample, epsilon)
        self.gave_env = any(gave_env)
        self._episode.memory[:], self._episode.rows = memory

    def make_env(self, **kwargs: Any) -> Any:
        """A new env of the kind that this policy acts in. kwargs, such as render_mode, go to gym.make.

        A vector script's is a vector env, of `num_envs` or else of one.
        """
        self.gave_env = True
        layers = self.new_layers(**kwargs)
        if not layers.has_state:
            warnings.warn(f"Training's state fits only num_envs={self.run.args.num_envs}. Give that.", stacklevel=2)
        return layers.bare_env()

    def make_agent_env(self, **kwargs: Any) -> Any:
        """The script's own env, with all its wrappers: the one that `act` acts in."""
        return self.new_layers(**kwargs).outer

    def reset(self, envs: Any = None) -> None:
        """Forget the episode, as an LSTM must before each one. `envs`, indices or a mask, picks rows of a batch."""
        with self._lock:
            if envs is None:
                self._latest = self._threads.episode = _Episode(self.run)
            elif self._episode.rows:
                self._episode.forget(np.asarray(envs))

    @property
    def _episode(self) -> _Episode:
        """A thread that has called reset() has its own."""
        if hasattr(self._threads, "episode"):
            return self._threads.episode
        if self._latest.memory:
            warnings.warn("This thread shares the LSTM's memory with another. reset() gives it its own.", stacklevel=1)
        return self._latest

    def __call__(self, obs: Any) -> Any:
        with self._lock:
            agent_obs, batched = self._from_env(obs, self.observation_space)
            actions = self.layers.to_env(self.act(agent_obs))
        example = obs if isinstance(obs, np.ndarray) else tree_leaves(obs)[0]
        return observations.like(example, np.asarray(actions) if batched else actions[0])

    def _from_env(self, obs: Any, space: gym.Space) -> tuple[np.ndarray, bool]:
        """The agent's observations [N, ...], and whether obs was a batch."""
        if self.layers.needs_own_env and not self.gave_env:
            raise UserError(f"This policy needs its make_env's {self.wrappers[-1]}. Step policy.make_env().")
        try:
            arrays = obs if isinstance(obs, np.ndarray) else tree_map(observations.in_numpy, obs)
            singles, batched = observations.split(space, arrays)
        except UserError as error:
            hint = " Take observations from policy.make_env()." if self.wrappers else ""
            raise UserError(f"{error}{hint}") from None
        return self.layers.from_env(singles), batched

    def _as_tensor(self, obs: np.ndarray) -> Tensor:
        pixels = obs.ndim > 2 and self.outer.observation_space.dtype == np.uint8
        x = torch.from_numpy(np.array(obs, None if pixels else np.float32))
        return x if self.run.args.device == "cpu" else x.to(self.run.args.device)

    def act(self, obs: np.ndarray) -> np.ndarray:
        """The agent's own actions [N, ...] for its own observations [N, ...]: those outside all the wrappers."""
        script = self.run.script
        by_epsilon = self.sample and "epsilon" in script.declared  # as DQN samples
        sample = self.sample and not by_epsilon
        with self._lock, _in_float32(self.run.args.device), torch.inference_mode():
            episode = self._episode
            episode.fit(len(obs))
            size = len(obs) if episode.memory or self.run.args.device != "cpu" else 512  # whose activations fit a cache
            parts = [self._as_tensor(obs[i : i + size]) for i in range(0, len(obs), size)]
            outs = [script.act(self.run.agent, x, episode.memory, sample) for x in parts]
        actions = (torch.cat(outs) if outs[1:] else outs[0]).cpu().numpy()
        if epsilon := self.epsilon or (by_epsilon and script.ask("epsilon", self.run.args)):
            for i in np.flatnonzero(np.random.random(len(obs)) < epsilon):
                actions[i] = self._random_action(obs[i])
        return actions

    def _random_action(self, obs: np.ndarray) -> Any:
        space = self.outer.action_space
        if "allowed" in self.run.script.declared:
            allowed = self.run.script.ask("allowed", self.run.agent, self._as_tensor(obs[None]))[0]
            return np.random.choice(np.flatnonzero(allowed.cpu()))
        if isinstance(space, gym.spaces.Box):
            return np.random.uniform(*self._action_range, space.shape)
        return np.random.randint(space.n if isinstance(space, gym.spaces.Discrete) else space.nvec)

    @functools.cached_property
    def _action_range(self) -> tuple[Any, Any]:
        """The env's bounds in the agent's units, or else -1 and 1."""
        box = self.action_space
        if not isinstance(box, gym.spaces.Box) or box.low.size != np.prod(self.outer.action_space.shape):
            return -1, 1
        centre, radius = self.run.script.action_units(self.run.args, box)
        bounds = np.array([box.low, box.high], float)
        low, high = ((bounds - centre) / np.where(radius, radius, 1)).reshape(2, -1)
        return np.where(low < -1e15, -1, low), np.where(high > 1e15, 1, high)

    def probabilities(self, obs: Any) -> np.ndarray:
        """PPO with Discrete actions: the chance of each, from the space's first."""
        return self._ask("probabilities", obs, lambda x: values.probabilities(self.run, x, self.outer.action_space.n))

    def value(self, obs: Any) -> Any:
        """PPO: the critic's discounted return from this state."""
        return self._ask("value", obs, lambda x: values.value(self.run, x))

    def q_values(self, obs: Any, action: Any = None) -> np.ndarray:
        """DQN: each action's value. SAC and TD3: each critic's value of `action`, or else of the policy's own."""

        takes_action = isinstance(self.outer.action_space, gym.spaces.Box)

        def compute(x: Tensor) -> Tensor:
            if not takes_action:
                return values.discrete_q_values(self.run, x, self.outer.action_space.n)
            if action is None:
                return values.critics_q_values(self.run, x, self.run.script.head(self.run.agent, x))
            return values.critics_q_values(self.run, x, x.new_tensor(self._from_env_actions(action, len(x))))

        if action is not None and not takes_action:
            raise UserError("Only SAC's and TD3's q_values take an action. Drop it.")
        return self._ask("q_values", obs, compute)

    @torch.no_grad()
    def _ask(self, name: str, obs: Any, compute: Callable[[Tensor], Tensor]) -> Any:
        """An LSTM answers for this observation as the episode's next, and doesn't remember it."""
        offered = values.offered(self.run, self.outer.action_space)
        if name not in offered:
            raise UserError(f"This policy has no {name}. It has {' and '.join(offered) or 'none in its TOOLS'}.")
        script = self.run.script
        own = getattr(self.run.agent, name, None)
        space = self.observation_space if name == "probabilities" else self.layers.critic_space
        with self._lock, _in_float32(self.run.args.device):
            agent_obs, batched = self._from_env(obs, space)
            x = script.normalized(self.run.agent, self._as_tensor(agent_obs))
            self._episode.fit(len(x))
            x, _ = script.remember(self.run.agent, x, self._episode.memory)
            out = (own if inspect.ismethod(own) else compute)(x).cpu().numpy()
        return out if batched else out[0]

    def _from_env_actions(self, actions: Any, rows: int) -> np.ndarray:
        """Undoes the scaling from [-1, 1], and checks that by scaling again."""
        ones = np.ones(self.outer.action_space.shape, np.float32)
        low, high = np.array(self.layers.to_env(np.stack([-ones, ones])), float).reshape(2, -1)
        if np.size(actions) != rows * low.size:
            raise UserError(f"Give one action of {self.action_space} for each observation.")
        actions = np.reshape(actions, (rows, -1))
        own = (2 * actions - high - low) / np.where(high == low, 1, high - low)
        again = np.reshape(self.layers.to_env(own.astype(np.float32)), actions.shape)
        if not np.allclose(again, actions, atol=1e-3 * abs(high - low).max()):
            raise UserError(f"The action is outside {self.action_space}, or make_env doesn't scale actions linearly.")
        return own
