"""Play a policy's episodes, on the seeds of a run's own evaluation."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import extras, randomness
from .policy import Policy

_FIRST_SEED = 1_000_000


@dataclasses.dataclass
class Episode:
    total: float = 0.0
    info: dict[str, Any] = dataclasses.field(default_factory=dict)  # the last
    judged: bool = False  # whether any info said if it had succeeded
    succeeded: bool = False  # at its last step
    ever_succeeded: bool = False
    cut: bool = True


def episodes(policy: Policy, count: int, max_steps: int, video: Path | None) -> Iterator[Episode]:
    """A vector script's envs each play the same number, so `count` may be rounded up."""
    kwargs: dict[str, Any] = {"render_mode": "rgb_array"} if video else {}
    batched = policy.run.script.batched
    width = min(count, policy.run.args.num_envs) if batched else 1
    if batched:
        kwargs["num_envs"] = width
    with contextlib.ExitStack() as stack:
        stack.enter_context(randomness.seeded(policy.run.args.device))
        env = stack.enter_context(contextlib.closing(policy.make_agent_env(**kwargs)))
        film = stack.enter_context(_writer(video, env.env)) if video else None
        for i in range(math.ceil(count / width)):
            play = _side_by_side if batched else _alone
            yield from play(policy, env, _FIRST_SEED + i * width, max_steps, None if i else film)


def _alone(policy: Policy, env: Any, seed: int, max_steps: int, film: Any) -> list[Episode]:
    episode = Episode()
    policy.reset()
    obs, _ = env.reset(seed=seed)
    for _ in range(max_steps):
        obs, reward, terminated, truncated, episode.info = env.step(policy.act(np.asarray(obs)[None])[0])
        episode.total += np.asarray(reward).item()
        success = episode.info.get("is_success", episode.info.get("success"))
        episode.judged |= success is not None
        episode.succeeded = bool(success)
        episode.ever_succeeded |= episode.succeeded
        if film:
            film.append_data(np.asarray(env.render()))
        if terminated or truncated:
            episode.info = dict(episode.info)  # a reset may change it
            obs = _after_a_lost_life(env)
            if obs is None:
                episode.cut = False
                break
            policy.reset()
    recorded = episode.info.get("episode")
    if isinstance(recorded, dict) and "r" in recorded:  # before any reward wrapper
        episode.total = np.asarray(recorded["r"]).item()
    return [episode]


def _after_a_lost_life(env: Any) -> Any:
    """The next observation, if the innermost recorder counts on through a reset. None if the episode is over."""
    recorder = None
    layer = env
    while hasattr(layer, "env"):
        layer = layer.env
        recorder = layer if hasattr(layer, "episode_lengths") else recorder
    if recorder in (None, env.env):  # no wrapper stands above it
        return None
    length = recorder.episode_lengths
    obs, _ = env.reset()
    return obs if recorder.episode_lengths >= length else None


def _side_by_side(policy: Policy, envs: Any, seed: int, max_steps: int, film: Any) -> list[Episode]:
    """The first episode of each env. Taking the first that end would favour short ones."""
    envs.reset(seed=seed)
    totals = np.zeros(len(envs.obs))
    playing = np.ones(len(envs.obs), bool)
    for _ in range(max_steps):
        action = torch.as_tensor(policy.act(envs.obs.cpu().numpy()), device=envs.obs.device)
        reward, terminated, truncated = (x.cpu().numpy() for x in envs.step(action)[1:4])
        if film and playing[0]:
            film.append_data(np.asarray(envs.env.render()[0]))
        totals += playing * reward
        playing &= ~(terminated | truncated)
        if not playing.any():
            break
    with contextlib.redirect_stdout(None):
        envs.episodes()  # which refuses a NaN from the env
    return [Episode(float(total), cut=bool(cut)) for total, cut in zip(totals, playing)]


def _writer(folder: Path, env: Any) -> Any:
    extras.need("Filming", "imageio")
    import imageio

    folder.mkdir(parents=True, exist_ok=True)
    fps = env.metadata.get("render_fps", 30)
    return imageio.get_writer(folder.resolve() / "rl-video-episode-0.mp4", fps=fps, macro_block_size=2)


def summary(episodes: list[Episode]) -> dict[str, float]:
    returns = [episode.total for episode in episodes]
    means = {"return_mean": np.mean(returns), "return_std": np.std(returns)}
    if any(episode.judged for episode in episodes):
        means["success_rate"] = np.mean([episode.succeeded for episode in episodes])
        means["ever_success_rate"] = np.mean([episode.ever_succeeded for episode in episodes])
    counts = {"cut": sum(episode.cut for episode in episodes), "played": len(episodes)}
    return {name: float(x) for name, x in means.items()} | counts
