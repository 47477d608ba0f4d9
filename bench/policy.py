"""A saved run's policy, from the env's raw observations to actions for its step."""

import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from . import observations, runs, scripts, values
from .scripts import UserError
from .wrappers import Layers


def leaves(space: Any, value: Any = None, name: str = "obs") -> Iterator[tuple[str, Any, Any]]:
    """The name, space and value of each array in a nested observation, in the order that Gymnasium flattens them."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        yield name, space, value
        return
    for key, part in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
        yield from leaves(part, None if value is None else value[key], f"{name}.{key}")


class _Episode:
    """A full script's greedy policy for one episode, and an LSTM's memory of it."""

    def __init__(self, run: runs.OpenRun) -> None:
        self.memory: list[Tensor] = []  # h and c, [N, H] each; the script's own list
        self.rows = 0  # N, once it has acted
        self.greedy: Callable | None = None
        if scripts.is_mini(run.module):
            return
        with mock.patch.object(run.module, "on_host", wraps=run.module.on_host) as on_host:
            self.greedy = run.agent.greedy()
        if hasattr(run.args, "lstm_size"):
            step, _ = on_host.call_args.args
            (self.memory,) = [x for x in inspect.getclosurevars(step).nonlocals.values() if isinstance(x, list)]

    def fit(self, rows: int) -> None:
        if self.memory and not self.rows:
            self.memory[:] = [x.repeat(rows, 1) for x in self.memory]
            self.rows = rows
        elif self.memory and rows != self.rows:
            raise UserError(f"The LSTM remembers {self.rows} envs, and got {rows}. Call reset() to change that.")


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
        step: runs.Step = None,
        env_id: str | None = None,
        env_kwargs: dict[str, Any] | None = None,
    ) -> None:
        if not 0 <= epsilon <= 1:
            raise UserError(f"epsilon is {epsilon}. Choose a value from 0 to 1.")
        self._adopt(runs.open_run(folder, device, script, step, env_id, env_kwargs), sample, epsilon)
        if "NormalizeObservation" in self.wrappers:
            warnings.warn(
                "NormalizeObservation's statistics weren't saved, so this policy acts otherwise.", stacklevel=3
            )
        elif self.wrappers and "atari" not in scripts.algorithm(self.run.module):
            warnings.warn(f"This policy expects {self.wrappers} on its env. Use policy.make_env().", stacklevel=3)

    def _adopt(self, run: runs.OpenRun, sample: bool, epsilon: float) -> None:
        self.run = run
        self.sample = sample
        self.epsilon = epsilon
        self._layers = Layers(run)
        self._layers.cut_off()
        self.outer = self._layers.outer
        self.wrappers = self._layers.left
        self.observation_space = self._layers.env.observation_space
        self.action_space = self._layers.env.action_space
        self._lock = threading.RLock()  # the wrappers hold one observation at a time
        self._threads = threading.local()
        self.reset()

    def __getstate__(self) -> tuple:
        """The script's text and the weights travel, so the folder needn't."""
        memory = (self._episode.memory, self._episode.rows)
        return self.run.as_saved(), self.run.args.device, self.sample, self.epsilon, memory

    def __setstate__(self, state: tuple) -> None:
        saved, device, sample, epsilon, memory = state
        self._adopt(runs.build(saved, device), sample, epsilon)
        self._episode.memory[:], self._episode.rows = memory

    def make_env(self, **kwargs: Any) -> Any:
        """A new env of the kind that this policy acts in. kwargs, such as render_mode, go to gym.make."""
        return Layers(self.run, **kwargs).bare_env()

    def make_agent_env(self, **kwargs: Any) -> Any:
        """The script's own env, with all its wrappers: the one that `act` acts in."""
        return Layers(self.run, **kwargs).outer

    def reset(self, envs: Any = None) -> None:
        """Forget the episode, as an LSTM must before each one. `envs`, indices or a mask, picks rows of a batch."""
        with self._lock:
            if envs is None:
                self._latest = self._threads.episode = _Episode(self.run)
            elif self._episode.rows:
                keep = np.ones((self._episode.rows, 1), np.float32)
                try:
                    keep[np.asarray(envs) if np.size(envs) else []] = 0
                except IndexError as error:
                    raise UserError(f"The LSTM remembers {len(keep)} envs. Give indices or a mask of those.") from error
                self._episode.memory[:] = [x * x.new_tensor(keep) for x in self._episode.memory]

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
            agent_obs, batched = self._from_env(obs)
            actions = [self._layers.to_env(action) for action in self.act(agent_obs)]
        return np.array(actions) if batched else actions[0]

    def _from_env(self, obs: Any) -> tuple[np.ndarray, bool]:
        """The agent's observations [N, ...], and whether obs was a batch."""
        try:
            singles, batched = observations.split(self.observation_space, obs)
        except UserError as error:
            hint = " Take observations from policy.make_env()." if self.wrappers else ""
            raise UserError(f"{error}{hint}") from None
        return np.stack([self._layers.from_env(single) for single in singles]), batched

    def _as_input(self, obs: np.ndarray) -> np.ndarray:
        return obs if "frame_stack" in vars(self.run.args) else obs.astype(np.float32)

    def _as_tensor(self, obs: np.ndarray) -> Tensor:
        norm = getattr(self.run.agent, "obs_norm", None)
        obs = self._as_input(obs)
        return torch.as_tensor(norm.scale(obs) if norm else obs, device=self.run.args.device)

    @torch.no_grad()
    def act(self, obs: np.ndarray) -> np.ndarray:
        """The agent's own actions [N, ...] for its own observations [N, ...]: those outside all the wrappers."""
        args = self.run.args
        with self._lock:
            episode = self._episode
            episode.fit(len(obs))
            if self.sample and not hasattr(args, "end_e"):
                actions = self._explore(self._as_tensor(obs), episode).cpu().numpy()
            elif episode.greedy:
                actions = episode.greedy(self._as_input(obs))
            else:
                actions = self.run.agent.greedy(self._as_tensor(obs)).cpu().numpy()
        if epsilon := self.epsilon or (self.sample and getattr(args, "end_e", 0)):  # DQN samples by its last epsilon
            for i in np.flatnonzero(np.random.random(len(obs)) < epsilon):
                actions[i] = self._random_action()
        return actions

    def _explore(self, obs: Tensor, episode: _Episode) -> Tensor:
        agent = self.run.agent
        if not hasattr(self.run.args, "num_steps"):
            return agent.explore(obs)
        if scripts.is_mini(self.run.module):
            return agent.greedy(obs, agent.noise(len(obs)))
        noise = agent.actor.noise(1, len(obs), self.run.args.device)[0]
        out = agent.explore(obs, noise, *episode.memory)
        if episode.memory:
            episode.memory[:] = out[1:3]
        return out[0] if isinstance(out, tuple) else out

    def _random_action(self) -> Any:
        space = self.outer.action_space
        if isinstance(space, gym.spaces.Box):
            return np.random.uniform(-1, 1, space.shape)
        return np.random.randint(space.n if isinstance(space, gym.spaces.Discrete) else space.nvec)

    def probabilities(self, obs: Any) -> np.ndarray:
        """PPO with Discrete actions: the chance of each, from the space's first."""
        return self._ask("probabilities", obs, lambda x: values.probabilities(self.run, x, self.outer.action_space.n))

    def value(self, obs: Any) -> Any:
        """PPO: the critic's discounted return from this state."""
        return self._ask("value", obs, lambda x: values.value(self.run, x))

    def q_values(self, obs: Any, action: Any = None) -> np.ndarray:
        """DQN: each action's value. SAC and TD3: each critic's value of `action`, or else of the policy's own."""

        def compute(x: Tensor) -> Tensor:
            if not hasattr(self.run.agent, "critics"):
                return values.discrete_q_values(self.run, x, self.outer.action_space.n)
            own = self.act(x.cpu().numpy()) if action is None else self._from_env_actions(action, len(x))
            return values.critics_q_values(self.run, x, x.new_tensor(own))

        if action is not None and not hasattr(self.run.agent, "critics"):
            raise UserError("Only SAC's and TD3's q_values take an action. Drop it.")
        return self._ask("q_values", obs, compute)

    @torch.no_grad()
    def _ask(self, name: str, obs: Any, compute: Callable[[Tensor], Tensor]) -> Any:
        """An LSTM answers for this observation as the episode's next, and doesn't remember it."""
        offered = values.offered(self.run, self.outer.action_space)
        if name not in offered:
            raise UserError(f"This policy has no {name}. It has {' and '.join(offered)}.")
        own = getattr(self.run.agent, name, None)
        with self._lock:
            agent_obs, batched = self._from_env(obs)
            x = self._as_tensor(agent_obs)
            self._episode.fit(len(x))
            if self._episode.memory:
                x, _ = self.run.agent.memory.step(x, *self._episode.memory)
            out = (own if inspect.ismethod(own) else compute)(x).cpu().numpy()
        return out if batched else out[0]

    def _from_env_actions(self, actions: Any, rows: int) -> np.ndarray:
        """Undoes the scaling from [-1, 1], and checks that by scaling again."""
        ones = np.ones(self.outer.action_space.shape, np.float32)
        low, high = (np.ravel(self._layers.to_env(x)).astype(float) for x in (-ones, ones))
        if np.size(actions) != rows * low.size:
            raise UserError(f"Give one action of {self.action_space} for each observation.")
        actions = np.reshape(actions, (rows, -1))
        own = (2 * actions - high - low) / np.where(high == low, 1, high - low)
        again = [np.ravel(self._layers.to_env(action.astype(np.float32))) for action in own]
        if not np.allclose(again, actions, atol=1e-3 * abs(high - low).max()):
            raise UserError(f"The action is outside {self.action_space}, or make_env doesn't scale actions linearly.")
        return own
