"""Environments whose right answers can be worked out by hand."""

import multiprocessing
import os
import random
import sys
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

FLOAT_MAX = float(np.finfo(np.float32).max)
ACTIONS = {
    "discrete": spaces.Discrete(3),
    "offset": spaces.Discrete(3, start=-1),
    "multi": spaces.MultiDiscrete([2, 3]),
    "box": spaces.Box(-1, 1, (2,)),
    "uneven": spaces.Box(np.float32([0, -10]), np.float32([1, 10])),
    "float64": spaces.Box(-0.1, 0.1, (2,), np.float64),
    "float16": spaces.Box(-0.5, 0.25, (2,), np.float16),
    "matrix": spaces.Box(2, 3, (2, 3)),
    "scalar": spaces.Box(0, 1, ()),
    "integer": spaces.Box(-2, 5, (2,), np.int32),
    "bits": spaces.Box(0, 1, (2,), np.int64),
    "unbounded": spaces.Box(-np.inf, np.inf, (2,)),
    "half-bounded": spaces.Box(0, np.inf, (2,)),
    "huge": spaces.Box(-FLOAT_MAX, FLOAT_MAX, (2,)),
}
OBSERVATIONS = {
    "dict": spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Dict(c=spaces.Discrete(3))),
    "tuple": spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])]),
    "matrix": spaces.Box(0, 1, (2, 3), np.float64),
    "scalar": spaces.Box(0, 1, ()),
    "bytes": spaces.Box(0, 255, (2, 2), np.uint8),
    "nested bytes": spaces.Dict(a=spaces.Tuple([spaces.Box(0, 255, (2, 2), np.uint8)])),
    "film": spaces.Box(0, 255, (4, 84, 84, 3), np.uint8),
    "sequence": spaces.Sequence(spaces.Discrete(2)),
}


class Counter(gym.Env):
    """The observation is offset + t and the reward 1; the episode ends on reaching t = n. It reuses its array."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(
        self, n=3, end="truncated", action="discrete", obs=None, offset=0, fault=None, render_mode=None, pay=1
    ):
        self.pay = pay
        self.n, self.end, self.kind, self.offset, self.fault, self.render_mode = n, end, obs, offset, fault, render_mode
        self.action_space, self.steps, self.actions = ACTIONS[action], 0, []
        shape, dtype = ((36, 36), np.uint8) if obs == "image" else ((1,), np.float64)
        self.observation_space = OBSERVATIONS.get(obs) or spaces.Box(0, 255 if obs else 1e9, shape, dtype)
        self.array = np.zeros(shape, dtype)

    def observe(self):
        if self.kind in OBSERVATIONS:
            return self.observation_space.sample()
        self.array[:] = np.nan if self.fault == "observation" and self.steps == 150 else self.offset + self.t
        return self.array

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        if self.fault == "raise" and self.steps == 29:
            raise OSError("the simulator broke")
        self.t, self.steps = self.t + 1, self.steps + 1
        reward = {"reward": np.nan, "overflow": 1e38}.get(self.fault, 1) if self.steps >= 150 else self.pay
        over = self.t == self.n
        return (
            self.observe(),
            np.float64(reward),
            over and self.end != "truncated",
            over and self.end != "terminated",
            {},
        )

    def render(self):
        return np.full((32, 32, 3), self.t % 256, np.uint8)


class Uneven(Counter):
    """Its episodes last 1, 100, 100, 100... steps."""

    def reset(self, **kwargs):
        self.n = 100 if self.steps else 1
        return super().reset(**kwargs)


class Masked(gym.Env):
    observation_space = spaces.Dict(mask=spaces.MultiBinary(4), obs=spaces.Box(0, 1, (2,)))
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mask = np.int8([1, *self.np_random.permutation([1, 0, 0])])  # normalising would spoil the first
        return {"mask": self.mask, "obs": np.zeros(2, np.float32)}, {}

    def step(self, action):
        assert self.mask[action], "an illegal action"
        return self.reset()[0], float(action), False, False, {}


class Slow(Counter):
    """Takes 0.1 s a step until the file `until` exists."""

    def __init__(self, until):
        super().__init__()
        self.until = until

    def step(self, action):
        time.sleep(0 if os.path.exists(self.until) else 0.1)
        return super().step(action)


class Aim(gym.Env):
    """Two steps. The first action should match the sign shown, but is only paid for, by its miss, after the second."""

    observation_space = spaces.Box(-3, 3, (2,))

    def __init__(self, discrete=False, shape=()):
        self.action_space = spaces.Discrete(3, start=-1) if discrete else spaces.Box(-2, 2, shape)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.miss = self.np_random.choice([-1, 1]), None
        return np.float32([self.sign, 0]), {}

    def step(self, action):
        over = self.miss is not None
        self.miss = self.miss if over else abs(np.asarray(action).item() - self.sign)
        return np.float32([0, self.miss]), -self.miss * over, over, False, {}


class Noise(gym.Env):
    """Random frames, some of them black or repeated, in episodes that end or are cut at random."""

    observation_space, action_space = spaces.Box(0, 255, (36, 36, 2), np.uint8), spaces.Discrete(3)

    def frame(self):
        return self.np_random.integers(self.np_random.choice([1, 256, 256]), size=(36, 36, 2), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.frame(), {}

    def step(self, action):
        return self.frame(), 0.0, *(self.np_random.random(2) < 0.12).tolist(), {}


class Thermostat(gym.Env):
    """One step, paid for being three quarters of the way from low to high: 0 at best, -0.25 in the middle."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, low=15, high=30):
        self.low, self.high, self.action_space = low, high, spaces.Box(low, high, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return (
            np.zeros(1, np.float32),
            -abs((action.item() - self.low) / (self.high - self.low) - 0.75),
            True,
            False,
            {},
        )


class Pair(Aim):
    """One step, whose action should be (the sign shown, 2)."""

    def __init__(self):
        self.action_space = spaces.MultiDiscrete([3, 4], start=[-1, 0])

    def step(self, action):
        assert self.action_space.contains(action), action
        return np.float32([0, 0]), -float(action[0] != self.sign) - float(action[1] != 2), True, False, {}


class Habit(Counter):
    """Four-step episodes, with one of the habits that people's envs have."""

    open_instances = 0

    def __init__(self, habit, goal=None, **kwargs):
        super().__init__(n=4, **kwargs)
        self.habit, self.info, self.open = habit, {}, habit == "single"
        if self.open and Habit.open_instances:
            raise RuntimeError("the simulator is in use")
        Habit.open_instances += self.open
        if habit == "greedy":
            assert goal == [1, 2]
            goal.clear()

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        if self.habit == "numpy":
            reward = np.random.rand()
        if self.habit == "informs":
            info = {
                "is_success": self.steps % 16 == 4,
                "distance": np.float32(self.steps),
                "name": "x",
                "v": np.ones(2),
            }
        return obs, reward, terminated, truncated, self.info if self.habit == "one info" else info

    def close(self):
        Habit.open_instances -= self.open
        self.open = False


class Mission(spaces.Space):
    """Like MiniGrid's, a space that doesn't say whether it can be flattened."""


OBSERVATIONS["mission"] = spaces.Dict(mission=Mission())

for env in (Slow, Aim, Noise, Thermostat, Pair, Habit):
    gym.register(f"{env.__name__}-v0", env, disable_env_checker=True)
gym.register("Counter-v0", Counter, disable_env_checker=True)
gym.register("Uneven-v0", Uneven, disable_env_checker=True)
gym.register("AimDiscrete-v0", Aim, disable_env_checker=True, kwargs={"discrete": True})
gym.register("AimFlat-v0", Aim, disable_env_checker=True, kwargs={"shape": (1,)})
gym.register("Masked-v0", Masked, max_episode_steps=10)


class Informer(Counter):
    """Three-step episodes whose `info` has its own "episode", or says in one episode of four that it succeeded."""

    def __init__(self, says, **kwargs):
        super().__init__(**kwargs)
        self.says = says

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        info = {"episode": 1} if self.says == "episode" else {}
        if self.says in ("is_success", "success") and self.steps % 12 == 3:
            info[self.says] = True
        if self.says == "tensor":
            info["is_success"] = sys.modules["torch"].tensor(self.steps % 12 == 3)
        if self.says == "midway":
            info["is_success"] = self.t == 2
        return obs, np.array([reward]), terminated, truncated, info


def Recorded(**kwargs):
    return gym.wrappers.RecordEpisodeStatistics(Counter(**kwargs))


class Keyed(gym.Env):
    """Two Dict entries of one shape, in the order that the variable KEYS gives, and a choice."""

    def __init__(self):
        parts = [(key, spaces.Box(-9, 9, (2,))) for key in os.environ.get("KEYS", "ab")]
        self.observation_space = spaces.Dict([*parts, ("choice", spaces.Discrete(3))])
        self.action_space = spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        return {"a": np.float32([1, 2]), "b": np.float32([3, 4]), "choice": 1}, {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


gym.register("Informer-v0", Informer, disable_env_checker=True)
gym.register("Keyed-v0", Keyed, disable_env_checker=True)


class Reach(gym.Env):
    """Five steps along a line, towards a goal that is out of reach."""

    line = spaces.Box(-9, 9, (1,))

    def __init__(self, discrete=False):
        keys = ("observation", "desired_goal", "achieved_goal")  # which Gymnasium keeps in this order
        self.observation_space = spaces.Dict([(key, self.line) for key in keys])
        self.action_space = spaces.Discrete(3, start=-1) if discrete else spaces.Box(-1, 1, (1,))

    def observe(self):
        return {"achieved_goal": self.at, "desired_goal": np.float32([9]), "observation": -self.at}

    def compute_reward(self, achieved, desired, info):
        return -float(abs(achieved - desired).item() > 0.05)

    def reset(self, *, seed=None, options=None):
        self.at = np.zeros(1, np.float32)
        return self.observe(), {}

    def step(self, action):
        self.at = self.at + np.float32(action)
        return self.observe(), self.compute_reward(self.at, 9, {}), False, False, {}


gym.register("Reach-v0", Reach, max_episode_steps=5)


class Overflowing(Counter):
    """Its count outgrows its space."""

    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(0, 1, (2,)))

    def observe(self):
        return {"a": -(self.t == 2), "b": np.zeros(2, np.float32)}


class Seeder(Counter):
    """Seeds the global generators when it is made, at each step, or at each reset from its third on."""

    def __init__(self, when, **kwargs):
        super().__init__(**kwargs)
        self.when = when
        self.seed_all("made")

    def seed_all(self, now):
        if now == self.when:
            for seed in (random.seed, np.random.seed, sys.modules["torch"].manual_seed):
                seed(0)

    def reset(self, **kwargs):
        self.seed_all("reset" if self.steps > 3 else "")
        return super().reset(**kwargs)

    def step(self, action):
        self.seed_all("step")
        return super().step(action)


class Lives(gym.Wrapper):
    """Ends an episode at every fourth step, and resets the game of 12 steps only once that is over."""

    def __init__(self, **kwargs):
        super().__init__(Recorded(n=12, **kwargs))
        self.over = True

    def reset(self, **kwargs):
        return self.env.reset(**kwargs) if self.over or kwargs.get("seed") else (self.unwrapped.observe(), {})

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.over = terminated or truncated
        return obs, reward, self.unwrapped.t % 4 == 0, False, info


class BadStart(Counter):
    """Its reset gives a NaN, or raises while the file `broken` exists."""

    def __init__(self, nan=False, **kwargs):
        super().__init__(**kwargs)
        self.nan = nan

    def reset(self, **kwargs):
        if os.path.exists("broken"):
            raise OSError("no licence")
        obs, info = super().reset(**kwargs)
        return obs * (np.nan if self.nan and self.steps > 20 else 1), info


for env in (Overflowing, Seeder, BadStart):
    gym.register(f"{env.__name__}-v0", env, disable_env_checker=True)
gym.register("Lives-v0", lambda **kwargs: Lives(**kwargs), disable_env_checker=True)


class Learner(Counter):
    """Pays a gradient that it computes, which is 6."""

    def step(self, action):
        x = sys.modules["torch"].tensor(3.0, requires_grad=True)
        x.square().backward()
        obs, _, *rest = super().step(action)
        return obs, x.grad.item(), *rest


class Precise(Counter):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        sys.modules["torch"].set_default_dtype(sys.modules["torch"].float64)


class Massless(Counter):
    def __init__(self):
        self.mass = {}["mass"]


class Exploding(Counter):
    """Once the file `explode` exists, its observations grow a millionfold at each step."""

    def observe(self):
        self.offset = 1e6 * (self.offset or 1) if os.path.exists("explode") else 0
        return super().observe()


class Curriculum(Counter):
    """Its level rises at each step, and is its reward."""

    def __init__(self, in_numpy=False, **kwargs):
        super().__init__(pay=0, **kwargs)
        self.in_numpy = in_numpy

    def step(self, action):
        self.pay += 1
        return super().step(action)

    def state_dict(self):
        return {"level": np.int64(self.pay) if self.in_numpy else self.pay}

    def load_state_dict(self, state):
        self.pay = state["level"]


for env in (Learner, Precise, Massless, Exploding, Curriculum):
    gym.register(f"{env.__name__}-v0", env, disable_env_checker=True)


class Wanderer(Counter):
    """Moves into a folder of its own when it is made, and again at each reset."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.reset()

    def reset(self, **kwargs):
        os.makedirs("simulator", exist_ok=True)
        os.chdir("simulator")
        return super().reset(**kwargs)


class Flaky(Counter):
    """Breaks once in 40 steps, by its own seeded generator."""

    def step(self, action):
        if self.np_random.random() < 1 / 40:
            raise OSError("the simulator broke")
        return super().step(action)


class Forker(Counter):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        context = multiprocessing.get_context("fork")
        ready = context.Event()
        self.helper = context.Process(target=lambda: ready.set() or time.sleep(60), daemon=True)
        self.helper.start()
        ready.wait()

    def close(self):
        self.helper.terminate()
        self.helper.join(10)
        assert not self.helper.is_alive()


class Levelled(Counter):
    """Its level, which is its reward, rises at each step up to 10. Its state exists only after a reset."""

    def reset(self, **kwargs):
        self.level = getattr(self, "level", [0])
        return super().reset(**kwargs)

    def step(self, action):
        self.pay = self.level[0]
        self.level[0] = min(self.pay + 1, 10)
        return super().step(action)

    def state_dict(self):
        return {"level": self.level[0]}

    def load_state_dict(self, state):
        self.level[0] = state["level"]


class Bonus(gym.Wrapper):
    """Another layer with a state: 100 more a step, from its tenth on."""

    steps = 0

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        self.steps += 1
        return obs, reward + 100 * (self.steps > 9), *rest

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class StubbornLives(Lives):
    """As Stable-Baselines3's wrapper for lives: until the game is over, not even a seed starts another."""

    def reset(self, **kwargs):
        return super().reset()


class Counted(Counter):
    """Counts how many are open. The third can't start."""

    open = 0

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        assert Counted.open < 2, "no licence"
        Counted.open += 1
        self.close = lambda: setattr(Counted, "open", Counted.open - 1)


for env in (Wanderer, Flaky, Forker, Levelled, Counted):
    gym.register(f"{env.__name__}-v0", env, disable_env_checker=True)
gym.register("TwoStates-v0", lambda **kwargs: Bonus(Levelled(**kwargs)), disable_env_checker=True)
gym.register("StubbornLives-v0", lambda **kwargs: StubbornLives(**kwargs), disable_env_checker=True)
