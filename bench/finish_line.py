"""One contestant of `solve`, in its own process, which a wrapper around its envs ends once the task is solved."""

import json
import math
import os
import statistics
import sys
import tempfile
from collections import deque
from types import SimpleNamespace
from typing import Any
from unittest import mock

import gymnasium as gym

from briskrl.common import loading

from . import peer_models


class Judge:
    """Counts the steps and episodes of all of a contestant's envs."""

    def __init__(self, target: float) -> None:
        self.target = target
        self.steps = 0
        self.returns: deque[float] = deque(maxlen=10)

    def finish_episode(self, total: float) -> None:
        self.returns.append(total)
        if len(self.returns) == self.returns.maxlen and statistics.fmean(self.returns) >= self.target:
            print(f"Solved at step {self.steps}", flush=True)
            os._exit(0)  # nobody is timed on saving or shutting down


class Judged(gym.Wrapper):
    def __init__(self, env: gym.Env, judge: Judge) -> None:
        super().__init__(env)
        self.judge = judge
        self.total = 0.0

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.judge.steps += 1
        self.total += float(reward)
        if terminated or truncated:
            self.judge.finish_episode(self.total)
            self.total = 0.0
        return obs, reward, terminated, truncated, info


def run_ours(judge: Judge, script: str, flags: list[str]) -> None:
    module = loading.load(script)
    make = module.make_env
    module.make_env = lambda args: Judged(make(args), judge)
    module.train(module.parse_args([*flags, "--run-dir", tempfile.mkdtemp()]))  # TMPDIR is the caller's to clear


def run_peer(judge: Judge, peer: str, algo: str, config: dict) -> None:
    """With our settings for what is learnt, as well as for how much work is done."""
    args = SimpleNamespace(**config)
    more: dict[str, Any] = {"seed": args.seed}
    if algo == "sac":
        more["learning_rate"] = args.q_lr
    if (peer, algo) == ("sb3", "dqn"):
        more["max_grad_norm"] = math.inf
    huber = {"sb3": "torch.nn.functional.smooth_l1_loss", "sbx": "optax.huber_loss"}[peer]
    with mock.patch(huber, lambda q, target: ((q - target) ** 2).mean()):  # neither DQN has an option for it
        peer_models.run_peer(lambda env: Judged(env, judge), peer, algo, args, **more)


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    judge = Judge(job.pop("target"))
    if "peer" in job:
        run_peer(judge, **job)
    else:
        run_ours(judge, **job)
