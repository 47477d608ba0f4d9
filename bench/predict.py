"""Microseconds for a loaded SAC policy to act, beside Stable-Baselines3's `predict` on the same network."""

import contextlib
import dataclasses
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np

from briskrl.common import extras, loading, records, tables
from briskrl.policy.policy import Policy

from . import micro, race


@dataclasses.dataclass
class Options:
    env_id: str = "HalfCheetah-v5"
    batches: tuple[int, ...] = (1, 4096)  # 1 is a single observation
    rounds: int = 21
    out: Path = Path("results/predict.json")


def main(options: Options) -> None:
    extras.need("`predict`", "stable_baselines3")
    from stable_baselines3 import SAC

    race.pin(1)
    sac = loading.load("sac")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        sac.train(sac.Args(options.env_id, total_timesteps=1, eval_episodes=0, run_dir=folder))
        policy = Policy(folder)
    env = gym.make(options.env_id)
    peer = SAC("MlpPolicy", env, buffer_size=1, device="cpu")

    def measure(size: int) -> tables.Row:
        obs = np.array([env.reset(seed=i)[0] for i in range(size)]) if size > 1 else env.reset(seed=0)[0]
        ways = {"sb3": lambda: peer.predict(obs, deterministic=True), "ours": lambda: policy(obs)}
        times = micro.microseconds(ways, "cpu", options.rounds)
        return {"observations": size} | times | {"ours/sb3": times["ours"] / times["sb3"]}

    rows = [measure(size) for size in options.batches]
    records.write_json(options.out, "cpu", tables.table(rows), rows=rows)
