"""Evaluate or film a saved run, with the flags and the copy of the script that its folder holds."""

import contextlib
import dataclasses
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from gymnasium.error import DependencyNotInstalled

from . import scripts
from .policy import Policy


@dataclasses.dataclass
class Options:
    run: tyro.conf.Positional[Path]  # a run folder; its script.py is executed, so trust it as you would any code
    episodes: int | None = None  # the run's --eval-episodes by default, or 20
    video: Path | None = None  # a folder for a film of the first episode
    script: str | None = None  # use this script instead of the folder's copy
    device: str = "cpu"
    sample: bool = False  # act as in training, where the default is greedy
    epsilon: float = 0.0  # the chance of a uniformly random action


class SavedRun:
    """`agent.greedy()` gives a full script's policy for one episode, and `make_env()` an env that it can act in."""

    def __init__(self, folder: str | Path, device: str = "cpu", script: str | None = None) -> None:
        self.policy = Policy(folder, device=device, script=script)
        run = self.policy.run
        self.module, self.args, self.agent, self.step = run.module, run.args, run.agent, run.step

    def make_env(self, **kwargs: Any) -> Any:
        return self.policy.make_agent_env(**kwargs).env

    def evaluate(self, episodes: int, video: Path | None = None) -> list[float]:
        return [total for total, _ in play(self.policy, episodes, video)]


def play(policy: Policy, episodes: int, video: Path | None = None) -> list[tuple[float, dict[str, Any]]]:
    """Each episode's return and last info, on the seeds of a run's own evaluation."""
    results = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        env = stack.enter_context(policy.make_agent_env(**{"render_mode": "rgb_array"} if video else {}))
        film = stack.enter_context(_writer(video, env)) if video else None
        for episode in range(episodes):
            policy.reset()
            obs, total = env.reset(seed=1_000_000 + episode)[0], 0.0
            for _ in range(getattr(policy.run.args, "eval_max_steps", 10_000)):
                obs, reward, terminated, truncated, info = env.step(policy.act(np.asarray(obs)[None])[0])
                total += np.asarray(reward).item()
                if film and episode == 0:
                    film.append_data(np.asarray(env.render()))
                if terminated or truncated:
                    break
            inner = info.get("episode")
            results.append((np.asarray(inner["r"]).item() if isinstance(inner, dict) else total, info))
    return results


def _writer(folder: Path, env: Any) -> Any:
    scripts.need("Filming", "imageio")
    import imageio

    folder.mkdir(parents=True, exist_ok=True)
    fps = env.metadata.get("render_fps", 30)
    return imageio.get_writer(folder.resolve() / "rl-video-episode-0.mp4", fps=fps, macro_block_size=2)


def main(options: Options) -> None:
    if not 0 <= (options.episodes or 0) <= 100_000:
        raise scripts.UserError(f"--episodes is {options.episodes}. Choose a value from 1 to 100000.")
    torch.set_num_threads(1)
    policy = Policy(options.run, options.sample, options.epsilon, options.device, options.script)
    episodes = options.episodes or getattr(policy.run.args, "eval_episodes", 0) or 20
    try:
        returns, infos = zip(*play(policy, episodes, options.video))
    except DependencyNotInstalled as error:
        raise scripts.UserError(f"Can't film: {error}. Or run pip install 'briskrl[video]'.") from error
    kind = f"epsilon {options.epsilon}" if options.epsilon else "sampled" if options.sample else "greedy"
    line = (
        f"step {policy.run.step}: {kind} return {np.mean(returns):.1f} +/- {np.std(returns):.1f}, {episodes} episodes"
    )
    if any("is_success" in info for info in infos):
        line += f", success rate {np.mean([bool(info.get('is_success')) for info in infos]):.2f}"
    print(line)
