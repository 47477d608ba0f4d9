"""Vector envs that count, with each habit that simulators have.

Env i shows (i, episode, t). Its episodes last 2 + i % 3 steps, and the step to t pays 100 i + t.
They terminate where i is even and are truncated where it is odd, and env 4 does both.
"""

import contextlib
import itertools
import types
import weakref

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

SEEN = spaces.Box(-np.inf, np.inf, (3,), np.float64)


def length(i):
    return 2 + i % 3


class Counting(gym.vector.VectorEnv):
    def __init__(
        self, num_envs, arrays="numpy", mode="SameStep", final="final_obs", overwrites=False, bound=2, nan=None, keys=()
    ):
        self.num_envs, self.arrays, self.final, self.nan, self.keys = num_envs, arrays, final, nan, keys
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode(mode)}
        self.same_step = mode == "SameStep"
        self.single_observation_space = spaces.Dict(dict.fromkeys(keys, SEEN)) if keys else SEEN
        self.single_action_space = (
            spaces.Box(-float(bound), float(bound), (1,)) if bound else spaces.Discrete(3, start=5)
        )
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        self.buffers = {} if overwrites else None
        self.actions = []

    def give(self, name, x):
        if self.buffers is not None:
            self.buffers.setdefault(name, x.copy())[:] = x
            x = self.buffers[name]
        if self.arrays == "jax":
            import jax.numpy

            return jax.numpy.array(x)
        return torch.from_numpy(x) if self.arrays == "torch" else x

    def observe(self, name):
        obs = np.stack([self.i, self.episode, self.t], 1).astype(float)
        obs[-1] = np.nan if self.nan == "reset" or (self.nan == "obs" and len(self.actions) == 8) else obs[-1]
        if self.keys:  # the second is the critic's
            return {key: self.give(name + key, sign * obs) for key, sign in zip(self.keys, (1, -1))}
        return self.give(name, obs)

    def reset(self, *, seed=None, options=None):
        self.i = np.arange(self.num_envs)
        self.episode, self.t, self.ended, self.info = 0 * self.i, 0 * self.i, self.i < 0, {}
        return self.observe("obs"), {}

    def restart(self, where):
        self.episode, self.t = self.episode + where, self.t * ~where

    def step(self, action):
        assert type(action).__module__.startswith(self.arrays)
        self.actions.append(np.array(action.tolist(), self.action_space.dtype))
        assert self.action_space.contains(self.actions[-1]), action
        self.t = self.t + 1
        self.restart(self.ended)
        over = self.t == length(self.i)
        reward = np.where(self.ended, -999, 100.0 * self.i + self.t)
        reward[-1] = np.nan if self.nan == "reward" and len(self.actions) == 8 else reward[-1]
        self.info = self.info if self.final == "stale" else {}
        if self.same_step and over.any() and self.final:
            self.info = {"final_obs" if self.final == "stale" else self.final: self.observe("final")}
        if self.same_step:
            self.restart(over)
        else:
            self.ended = over
        terminated, truncated = over & (self.i % 2 == 0), over & ((self.i % 2 == 1) | (self.i == 4))
        outcome = map(self.give, ("reward", "terminated", "truncated"), (reward, terminated, truncated))
        return self.observe("obs"), *outcome, self.info


class One(gym.Env):
    """One of them, as an ordinary env. It reuses its array."""

    observation_space, action_space = SEEN, spaces.Box(-2, 2, (1,))

    numbers = itertools.count()

    def __init__(self):
        self.i = next(self.numbers) % 6

    def reset(self, *, seed=None, options=None):
        self.obs = np.array([self.i, -1.0, 0]) if seed is not None else self.obs
        self.obs[1:] = self.obs[1] + 1, 0
        return self.obs, {}

    def step(self, action):
        self.obs[2] += 1
        i, _, t = self.obs
        over = t == length(i)
        return self.obs, 100 * i + t, over and i % 2 == 0, over and (i % 2 == 1 or i == 4), {}


def _listed(num_envs):
    copying = lambda: gym.wrappers.TransformObservation(One(), np.copy, None)  # noqa: E731
    return gym.vector.SyncVectorEnv([copying] * num_envs, copy=False, autoreset_mode="SameStep")


gym.register("Counting-v0", vector_entry_point=Counting)
gym.register("One-v0", One, disable_env_checker=True)
gym.register("Listed-v0", vector_entry_point=_listed)


class _Isaac(gym.Env):
    """Batched, though a gym.Env."""

    def __init__(self, cfg):
        assert cfg.launched
        final = "stale" if cfg.compute_final_obs else None
        envs = Counting(cfg.num_envs, "torch", final=final, overwrites=True, bound="inf", keys=("policy", "critic"))
        for name in ("num_envs", "step", "reset"):
            setattr(self, name, getattr(envs, name))
        for name in ("observation_space", "action_space", "single_observation_space", "single_action_space"):
            setattr(self, name, getattr(envs, name))


def simulator_modules():
    def parse_env_cfg(task, device, num_envs):
        return types.SimpleNamespace(num_envs=num_envs, compute_final_obs=False, launched=False)

    def launch_simulation(cfg):
        cfg.launched = True
        return contextlib.nullcontext()

    def mani_skill(env, num_envs, ignore_terminations):
        assert env == "mani_skill.envs:PickCube-v1"
        return Counting(num_envs, "torch", final="final_observation", bound=1)

    return {
        "mani_skill.vector.wrappers.gymnasium": {"ManiSkillVectorEnv": mani_skill},
        "isaaclab.app": {"launch_simulation": launch_simulation},
        "isaaclab_tasks.utils": {"parse_env_cfg": parse_env_cfg},
    }


gym.register("Isaac-Cartpole", _Isaac, disable_env_checker=True)


class Habit(Counting):
    """Counting, with one more thing that some simulator does."""

    def __init__(self, num_envs, habit, **kwargs):
        super().__init__(num_envs, **kwargs)
        self.habit = habit
        if habit == "undeclared":
            self.metadata = {}
        if habit == "int32":
            self.single_action_space = spaces.Discrete(3, dtype=np.int32)
            self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)

    def step(self, action):
        if self.habit == "clips":
            action.clip(-0.5, 0.5, out=action)
        obs, reward, terminated, truncated, info = super().step(action)
        if self.habit == "watches its memory":  # JAX reuses what nobody holds, though torch's reads may be queued
            assert len(self.actions) == 1 or all(x() is not None for x in self.given)
            self.given = [*map(weakref.ref, (obs, reward, terminated, truncated))]
        if self.habit == "explodes":
            obs[terminated] = 1e6
        if self.habit == "seeds":
            torch.manual_seed(0)
        if self.habit == "stays nan" and len(self.actions) > 1:
            reward[4] = np.nan
        if self.habit == "one flag":
            return obs, reward, terminated | truncated, False, info
        return obs, reward, terminated, truncated, info


class Robots(gym.vector.VectorEnv):
    """Episodes of 8 steps, paid for matching a sign, with all that a lab's simulator has. A process may make one."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    single_observation_space = spaces.Dict(policy=spaces.Box(-1, 1, (1,)), privileged=spaces.Box(0, 9, (1,)))
    single_action_space = spaces.Box(-1, 1, (1,))
    made = 0

    def __init__(self, num_envs, level=0, alone=True):
        Robots.made += alone
        assert Robots.made <= 1, "this process has had its env"
        self.num_envs, self.level, self.steps = num_envs, torch.tensor(float(level)), 0
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)

    def observe(self):
        return {"policy": self.sign[:, None].clone(), "privileged": torch.full((self.num_envs, 1), self.t * 1.0)}

    def reset(self, *, seed=None, options=None):
        self.t, self.sign = 0, torch.arange(self.num_envs) % 2 * 2.0 - 1
        return self.observe(), {}

    def step(self, action):
        self.t, self.steps = self.t + 1, self.steps + 1
        miss = (action[:, 0] - self.sign / 2).abs()
        final, over = self.observe(), torch.full((self.num_envs,), self.t == 8)
        info = {"final_obs": final, "is_success": miss < 0.25, "log": {"miss": miss, "level": self.level, "name": "x"}}
        reward = -miss - self.level
        if self.t == 8:
            self.level = (self.level + 1).clamp(max=3) if self.level <= 3 else self.level
            if self.steps % 80 == 0:
                final["policy"][0] = np.nan
            self.reset()
        return self.observe(), reward, torch.zeros_like(over), over, info

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


class Drawing(One):
    """Pays a draw from NumPy's global generator, after a product that torch would spread over its threads."""

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, np.random.rand() + 0 * (torch.ones(300, 300) @ torch.ones(300, 300)).sum().item(), *rest


class Logging(One):
    def step(self, action):
        return *super().step(action)[:4], {"log": {"phase": "walk", "even": np.bool_(self.i % 2 == 0)}}


gym.register("Logging-v0", Logging, disable_env_checker=True)
gym.register("BatchedHabit-v0", vector_entry_point=Habit)
gym.register("Robots-v0", vector_entry_point=Robots)
gym.register("Drawing-v0", Drawing, disable_env_checker=True)
