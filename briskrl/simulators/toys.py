"""Small tasks that need memory or pixels. --env-id briskrl.simulators:Cue-v0"""

from typing import Any

import gymnasium as gym
import numpy as np


class Cue(gym.Env):
    """Shows a sign once, and asks for it `delay` steps later. Recall earns 1 and a miss -1, so guessing averages 0."""

    def __init__(self, delay: int = 6) -> None:
        self.delay = delay
        self.observation_space, self.action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.t, self.cue = 0, int(self.np_random.integers(2))
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.t += 1
        answered = self.t > self.delay
        reward = (1.0 if action == self.cue else -1.0) if answered else 0.0
        return np.array([0, self.t == self.delay], np.float32), reward, answered, False, {}


class Catch(gym.Env):
    """Move a paddle under a ball that falls down a 5x5 grid of 8-pixel cells. A catch earns 1 and a miss -1."""

    def __init__(self, channels_last: bool = True) -> None:
        self.axes = (0, 1, 2) if channels_last else (2, 0, 1)
        self.observation_space = gym.spaces.Box(0, 255, (40, 40, 3) if channels_last else (3, 40, 40), np.uint8)
        self.action_space = gym.spaces.Discrete(3, start=-1)

    def image(self) -> np.ndarray:
        grid = np.zeros((5, 5, 3), np.uint8)
        grid[self.row, self.column, 0] = grid[4, self.paddle, 1] = 255
        return grid.repeat(8, 0).repeat(8, 1).transpose(self.axes)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, int(self.np_random.integers(5)), 2
        return self.image(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.row, self.paddle = self.row + 1, min(max(self.paddle + action, 0), 4)
        landed = self.row == 4
        return self.image(), (1.0 if self.paddle == self.column else -1.0) if landed else 0.0, landed, False, {}


def blind_cartpole(**kwargs: Any) -> gym.Env:
    """CartPole-v1 with its two velocities hidden."""
    space = gym.spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1", **kwargs), lambda obs: obs[::2], space)


class Slide(Catch):
    """Catch with a Box action, which slides the paddle by up to a cell. It earns 1, less its miss in cells."""

    def __init__(self) -> None:
        super().__init__()
        self.action_space = gym.spaces.Box(-1, 1, (1,))

    def image(self) -> np.ndarray:
        image = np.zeros((40, 40, 3), np.uint8)
        image[8 * self.row : 8 * self.row + 8, 8 * self.column : 8 * self.column + 8, 0] = 255
        left = round(8 * self.paddle)
        image[32:, left : left + 8, 1] = 255
        return image

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        image, _, landed, truncated, info = super().step(float(action[0]))
        return image, 1.0 - abs(self.paddle - self.column) if landed else 0.0, landed, truncated, info
