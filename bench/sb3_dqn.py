"""Stable-Baselines3's DQN behind dqn_fast.py's flags, so that `sweep` can run it and `report` can compare the two.

--squared-loss swaps SB3's Huber loss and gradient clipping for the plain squared error of CleanRL and dqn_fast.py.
It writes config.json and metrics.jsonl, and no checkpoint: an unfinished run starts again.
"""

import dataclasses
import json
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F

sys.path.append(str(Path(__file__).resolve().parents[1]))  # sweep runs this file by its path
from bench import peer_models, scripts  # noqa: E402

dqn = scripts.load("dqn")


class Logged(gym.wrappers.RecordEpisodeStatistics):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.rows: list[dict[str, float]] = []
        self.count, self.began = 0, time.time()

    def log(self, row: dict[str, float]) -> None:
        self.rows.append({"global_step": self.count, "charts/wall_time": time.time() - self.began, **row})

    def step(self, action: Any) -> Any:
        *outcome, info = super().step(action)
        self.count += 1
        if "episode" in info:
            self.log({"charts/episodic_return": float(info["episode"]["r"])})
        return *outcome, info


class Agent(torch.nn.Module):
    """What dqn_fast.py's `evaluate` needs of an agent."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.policy = policy

    def greedy(self) -> Callable[[np.ndarray], np.ndarray]:
        return lambda obs: self.policy.predict(obs, deterministic=True)[0]


def train(args: Any, squared_loss: bool = False) -> None:
    with dqn.explain("Can't import the peer", "Run pip install 'briskrl[peers]', or '.[peers]' in a checkout."):
        from stable_baselines3 import DQN
    if not args.run_dir or args.num_envs > 1 or args.double_q or args.track or dqn.mode(args) != "eager":
        raise dqn.UserError("The peer needs --run-dir and eager mode, and has no --num-envs, --double-q or --track.")
    if args.bf16 or args.init_from:
        raise dqn.UserError("The peer has no --bf16 or --init-from. Drop them.")
    folder = Path(args.run_dir)
    if (folder / "metrics.jsonl").exists():
        raise dqn.UserError(f"{folder} already holds a run, and the peer can't resume. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    config = dataclasses.asdict(args) | {"mode": "eager", "exp_name": "sb3_dqn" + "_squared" * squared_loss}
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    (folder / "script.py").write_bytes(Path(__file__).read_bytes())

    torch.set_num_threads(args.num_threads)
    env = Logged(dqn.make_env(args))
    settings = peer_models.settings("dqn", args, env)
    if squared_loss:
        settings["max_grad_norm"] = math.inf
    model = DQN("MlpPolicy", env, seed=args.seed, device=args.device, **settings)
    with mock.patch.object(F, "smooth_l1_loss", F.mse_loss if squared_loss else F.smooth_l1_loss):  # SB3 has no option
        model.learn(args.total_timesteps)
    returns = dqn.evaluate(Agent(model.policy), args)
    env.log({"eval/return_mean": float(np.mean(returns))} if returns else {})
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in env.rows))


if __name__ == "__main__":
    try:
        train(dqn.parse_args([word for word in sys.argv[1:] if word != "--squared-loss"]), "--squared-loss" in sys.argv)
    except dqn.UserError as error:
        sys.exit(f"error: {error}")
