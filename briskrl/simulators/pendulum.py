"""Gymnasium's Pendulum-v1, written in torch for a batch. Copy it for an env that --compile-env can take.

Its step writes its state in place, branches with torch.where, and draws from torch's global generator.
"""

import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

_HIGHEST = np.array([1, 1, 8], np.float32)  # the angle's cosine and sine, and the speed


class Pendulums(gym.vector.VectorEnv):
    """An episode lasts 200 steps, and resets on the step that ends it."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    single_observation_space = gym.spaces.Box(-_HIGHEST, _HIGHEST)
    single_action_space = gym.spaces.Box(-2, 2, (1,))

    def __init__(self, num_envs: int, g: float = 10.0, device: str | None = None) -> None:
        """By default it is on the GPU, if this process is using one."""
        self.num_envs = num_envs
        self.g = g
        self.device = device or ("cuda" if torch.cuda.is_initialized() else "cpu")
        self.angle = torch.zeros(num_envs, device=self.device)
        self.speed = torch.zeros(num_envs, device=self.device)
        self.steps = torch.zeros(num_envs, device=self.device)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        generator = None if seed is None else torch.Generator(self.device).manual_seed(seed)
        draw = torch.rand(2, self.num_envs, generator=generator, device=self.device)
        self._restart(self.steps >= 0, draw)
        return self._observe(), {}

    def step(self, actions: Tensor) -> tuple:
        torque = torch.as_tensor(actions)[:, 0].clamp(-2, 2)
        from_top = (self.angle + math.pi) % (2 * math.pi) - math.pi
        reward = -(from_top**2 + 0.1 * self.speed**2 + 0.001 * torque**2)
        self.speed.add_(0.05 * (1.5 * self.g * self.angle.sin() + 3 * torque)).clamp_(-8, 8)
        self.angle.add_(0.05 * self.speed)
        self.steps.add_(1)

        final_obs = self._observe()
        over = self.steps == 200
        self._restart(over, torch.rand(2, self.num_envs, device=self.device))
        return self._observe(), reward, torch.zeros_like(over), over, {"final_obs": final_obs}

    def _restart(self, where: Tensor, draw: Tensor) -> None:
        """`draw` [2, N] is uniform in [0, 1]."""
        self.angle.copy_(torch.where(where, math.pi * (2 * draw[0] - 1), self.angle))
        self.speed.copy_(torch.where(where, 2 * draw[1] - 1, self.speed))
        self.steps.masked_fill_(where, 0)

    def _observe(self) -> Tensor:
        return torch.stack([self.angle.cos(), self.angle.sin(), self.speed], dim=1)
