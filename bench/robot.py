"""A stand-in with a robot's widths, 100 observations and 20 actions: --env-id bench.robot:Robot-v0"""

from typing import Any

import gymnasium as gym
import torch
from torch import Tensor

from briskrl.simulators.pendulum import Pendulums

JOINTS = 20


class Robots(gym.vector.VectorEnv):
    """Each joint is a pendulum, which also shows its tip's velocity. The reward is the joints' mean."""

    metadata = Pendulums.metadata
    single_observation_space = gym.spaces.Box(-8, 8, (5 * JOINTS,))
    single_action_space = gym.spaces.Box(-2, 2, (JOINTS,))

    def __init__(self, num_envs: int, device: str | None = None) -> None:
        self.num_envs = num_envs
        self.joints = Pendulums(num_envs * JOINTS, device=device)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        return self._observe(self.joints.reset(seed=seed)[0]), {}

    def step(self, actions: Tensor) -> tuple:
        obs, *outcome, info = self.joints.step(actions.reshape(-1, 1))
        reward, terminated, truncated = (x.view(-1, JOINTS) for x in outcome)
        info = {"final_obs": self._observe(info["final_obs"])}
        return self._observe(obs), reward.mean(1), terminated[:, 0], truncated[:, 0], info

    def _observe(self, joints: Tensor) -> Tensor:
        """[N * JOINTS, 3] to [N, 100]."""
        return torch.cat([joints, joints[:, :2] * joints[:, 2:]], dim=1).view(self.num_envs, -1)


gym.register("Robot-v0", vector_entry_point=f"{__name__}:Robots")
