"""MuJoCo Playground, whose envs step in one JAX program. An env resets on the step that ends its episode."""

import os
from typing import Any

import gymnasium as gym
import numpy as np

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU from torch

try:
    import jax
    from mujoco_playground import registry
except ModuleNotFoundError as error:
    raise gym.error.DependencyNotInstalled("run pip install 'briskrl[playground]'") from error


class Playground(gym.vector.VectorEnv):
    """As in Playground's own training, each env starts every episode from its first state."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    def __init__(self, num_envs: int, task: str, **settings: Any) -> None:
        """`settings` replace those of the task's config, such as episode_length."""
        self.num_envs = num_envs
        self.sim = registry.load(task, config_overrides={"impl": "jax"} | settings)
        self.limit = settings.get("episode_length", registry.get_default_config(task).episode_length)
        self.single_observation_space = _space(jax.eval_shape(self.sim.reset, jax.random.PRNGKey(0)).obs)
        self.single_action_space = gym.spaces.Box(-1, 1, (self.sim.action_size,))
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        self.start = jax.jit(jax.vmap(self.sim.reset))
        self.advance = jax.jit(jax.vmap(self._advance))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        first = self.start(jax.random.split(jax.random.PRNGKey(seed or 0), self.num_envs))
        # Placed on the device, as `advance` leaves them, or it would compile twice.
        self.first, self.steps = jax.device_put((first, np.zeros(self.num_envs, np.int32)), jax.devices()[0])
        self.state = self.first
        return self.state.obs, {}

    def _advance(self, state: Any, first: Any, steps: Any, action: Any) -> tuple:
        """One env's step."""
        end = self.sim.step(state, action)
        terminated = end.done > 0
        truncated = steps + 1 >= self.limit
        over = terminated | truncated
        state = jax.tree.map(lambda start, now: jax.numpy.where(over, start, now), first, end)
        if "rng" in end.info:  # its noise goes on
            state.info["rng"] = end.info["rng"]
        return state, (steps + 1) * ~over, (state.obs, end.reward, terminated, truncated, {"final_obs": end.obs})

    def step(self, actions: Any) -> tuple:
        self.state, self.steps, outcome = self.advance(self.state, self.first, self.steps, actions)
        return outcome


def _space(obs: Any) -> gym.Space:
    if isinstance(obs, dict):
        return gym.spaces.Dict({key: _space(part) for key, part in obs.items()})
    return gym.spaces.Box(-np.inf, np.inf, obs.shape)
