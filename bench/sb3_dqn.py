"""Stable-Baselines3's DQN behind dqn_fast.py's flags, so that `sweep` can run it and `report` can compare the two.

--squared-loss swaps SB3's Huber loss and gradient clipping for the plain squared error of CleanRL and dqn_fast.py.
It writes config.json and metrics.jsonl, and no checkpoint: an unfinished run starts again.
"""

import dataclasses
import json
import math
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F

sys.path.append(str(Path(__file__).resolve().parents[1]))  # sweep runs this file by its path
from bench import peer_models  # noqa: E402
from briskrl.common import loading  # noqa: E402

dqn = loading.load("dqn")
Args = dqn.Args
TOOLS = dqn.TOOLS


def parse_args(argv: list[str]) -> Any:
    return dqn.parse_args([word for word in argv if word != "--squared-loss"])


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


class Agent:
    """What dqn_fast.py's `play_episode` needs of an agent."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def greedy(self, obs: torch.Tensor) -> torch.Tensor:
        return self.model.q_net(obs).argmax(-1)


def train(args: Any, squared_loss: bool = False) -> None:
    with dqn.explain("Can't import the peer", "Run pip install 'briskrl[peers]', or '.[peers]' in a checkout."):
        from stable_baselines3 import DQN
    if not args.run_dir or args.double_q or args.track or args.compile or args.cudagraphs or args.init_from:
        raise dqn.UserError("The peer needs --run-dir and eager mode, and has no --double-q, --track or --init-from.")
    folder = Path(args.run_dir)
    if (folder / "metrics.jsonl").exists():
        raise dqn.UserError(f"{folder} already holds a run, and the peer can't resume. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    config = dataclasses.asdict(args) | {"mode": "eager", "exp_name": "sb3_dqn" + "_squared" * squared_loss}
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    (folder / "script.py").write_bytes(Path(__file__).read_bytes())

    torch.set_num_threads(args.num_threads)
    env = Logged(dqn.Episodes(dqn.make_env(args)))
    settings = peer_models.settings("dqn", args, env)
    if squared_loss:
        settings["max_grad_norm"] = math.inf
    model = DQN("MlpPolicy", env, seed=args.seed, device=args.device, **settings)
    with mock.patch.object(F, "smooth_l1_loss", F.mse_loss if squared_loss else F.smooth_l1_loss):  # SB3 has no option
        model.learn(args.total_timesteps)
    with dqn.Episodes(dqn.make_env(args)) as fresh, torch.no_grad():
        rows = [dqn.play_episode(Agent(model), args, fresh, 1_000_000 + i) for i in range(args.eval_episodes)]
    returns = [row["charts/episodic_return"] for row in rows]
    env.log({"eval/return_mean": float(np.mean(returns))} if returns else {})
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in env.rows))


if __name__ == "__main__":
    train(parse_args(sys.argv[1:]), "--squared-loss" in sys.argv)
