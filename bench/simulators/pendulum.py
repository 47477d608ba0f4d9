"""Gymnasium's Pendulum-v1, written in torch for a batch."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

_HIGHEST = np.array([1, 1, 8], np.float32)  # the angle's cosine and sine, and the speed


class Pendulums(gym.vector.VectorEnv):
    """All episodes last 200 steps, so all reset together, on the step that ends them."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    single_observation_space = gym.spaces.Box(-_HIGHEST, _HIGHEST)
    single_action_space = gym.spaces.Box(-2, 2, (1,))

    def __init__(self, num_envs: int, g: float = 10.0, device: str | None = None) -> None:
        """By default it is on the GPU, if this process is using one."""
        self.num_envs = num_envs
        self.g = g
        self.generator = torch.Generator(device or ("cuda" if torch.cuda.is_initialized() else "cpu"))
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        if seed is not None:
            self.generator.manual_seed(seed)
        draw = 2 * torch.rand(2, self.num_envs, generator=self.generator, device=self.generator.device) - 1
        self.angle = math.pi * draw[0]
        self.speed = draw[1]
        self.steps = 0
        return self._observe(), {}

    def step(self, actions: Tensor) -> tuple:
        torque = torch.as_tensor(actions)[:, 0].clamp(-2, 2)
        from_top = (self.angle + math.pi) % (2 * math.pi) - math.pi
        reward = -(from_top**2 + 0.1 * self.speed**2 + 0.001 * torque**2)
        self.speed = (self.speed + 0.05 * (1.5 * self.g * self.angle.sin() + 3 * torque)).clamp(-8, 8)
        self.angle = self.angle + 0.05 * self.speed
        self.steps += 1

        obs = final_obs = self._observe()
        no = torch.zeros_like(reward, dtype=torch.bool)
        over = self.steps == 200
        if over:
            obs, _ = self.reset()
        return obs, reward, no, no | over, {"final_obs": final_obs}

    def _observe(self) -> Tensor:
        return torch.stack([self.angle.cos(), self.angle.sin(), self.speed], dim=1)
