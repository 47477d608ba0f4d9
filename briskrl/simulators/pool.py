"""EnvPool, which steps its envs in C++ threads. It resets an env on the step after its episode ends."""

from typing import Any

import gymnasium as gym

try:
    import envpool
except ModuleNotFoundError as error:
    raise gym.error.DependencyNotInstalled("run pip install 'briskrl[envpool]'") from error


class EnvPool(gym.vector.VectorEnv):
    metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}

    def __init__(self, num_envs: int, task: str, num_threads: int = 1, **settings: Any) -> None:
        """`settings` go to envpool.make."""
        self.num_envs = num_envs
        self.settings: dict[str, Any] = {"task_id": task, "num_envs": num_envs, "num_threads": num_threads} | settings
        if task not in envpool.list_all_envs():
            raise gym.error.NameNotFound(f"EnvPool has no task {task}; envpool.list_all_envs() lists its own")
        spec = envpool.make_spec(task, **settings)
        self.single_observation_space = spec.gymnasium_observation_space
        self.single_action_space = spec.gymnasium_action_space
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        self.pool: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        if seed is not None or self.pool is None:  # a pool takes its seed when it is made
            self.pool = envpool.make_gymnasium(**self.settings, seed=seed or 0)
        return self.pool.reset()

    def step(self, actions: Any) -> tuple:
        return self.pool.step(actions)

    def render(self) -> Any:
        """The first env's picture, if it was made with render_mode="rgb_array"."""
        return self.pool.render()

    def close_extras(self, **kwargs: Any) -> None:
        self.pool = None
