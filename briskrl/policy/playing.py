"""Play a policy's episodes, on the seeds of a run's own evaluation."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch

from ..common import randomness
from ..common.observations import in_numpy
from ..runs import env_state
from .film import filming
from .policy import Policy

_FIRST_SEED = 1_000_000


@dataclasses.dataclass
class Episode:
    total: float = 0.0
    judged: bool = False  # whether any info said if it had succeeded
    succeeded: bool = False  # at its last step
    ever_succeeded: bool = False
    cut: bool = True

    def judge(self, success: Any) -> None:
        self.judged |= success is not None
        self.succeeded = bool(success)
        self.ever_succeeded |= self.succeeded


def episodes(policy: Policy, count: int, max_steps: int, video: Path | None) -> Iterator[Episode]:
    """A vector script's envs each play the same number, so `count` may be rounded up."""
    run = policy.run
    kwargs: dict[str, Any] = {"render_mode": "rgb_array"} if video else {}
    batched = run.script.batched
    width = 1
    if batched:  # as many as training had, unless fewer episodes were asked for and the envs have no state
        whole = env_state.keys(run.saved.state) or count == getattr(run.args, "eval_episodes", 0)
        width = run.args.num_envs if whole else min(count, run.args.num_envs)
        kwargs["num_envs"] = width
    with contextlib.ExitStack() as stack:
        stack.enter_context(randomness.seeded(run.args.device, run.script.evaluation_seed))
        env = stack.enter_context(contextlib.closing(policy.make_agent_env(**kwargs)))
        if batched:  # training's own evaluation finds them made
            stack.enter_context(randomness.seeded(run.args.device, run.script.evaluation_seed))
        film = stack.enter_context(filming(video, env.env)) if video else None
        play = _side_by_side if batched else _alone
        for i in range(math.ceil(count / width)):
            played = play(policy, env, _FIRST_SEED + i * width, max_steps, None if i else film)
            yield from played
            if played[0].cut and not batched:  # a wrapper for lives would go on with that game
                env.close()
                env = stack.enter_context(contextlib.closing(policy.make_agent_env()))
            run.give_state(env if batched else env.env, width)  # a curriculum learns nothing from evaluation


def steps(policy: Policy, count: int) -> Iterator[tuple[bool, Any, Any]]:
    """Whether an episode begins, its observation and the action, for this many steps in the policy's own env."""
    policy.gave_env = over = True
    with policy.new_layers().single_env() as env:
        for step in range(count):
            if over:
                policy.reset()
                obs = env.reset(seed=step)[0]
            action = policy(obs)
            yield over, obs, action
            obs, _, terminated, truncated, _ = env.step(action)
            over = terminated or truncated


def _alone(policy: Policy, env: Any, seed: int, max_steps: int, film: Any) -> list[Episode]:
    episode = Episode()
    recorder = next(layer for layer in _layers(env) if isinstance(layer, gym.wrappers.RecordEpisodeStatistics))
    policy.reset()
    obs, _ = env.reset(seed=seed)
    for _ in range(max_steps):
        obs, _, terminated, truncated, info = env.step(policy.act(np.asarray(obs)[None])[0])
        episode.total = np.asarray(recorder.episode_returns).item()  # from under any reward wrapper
        episode.judge(_success(info))
        if film:
            film()
        if terminated or truncated:
            info.pop("own", None)  # the recorder refuses a dict that it has written to
            length = recorder.episode_lengths
            obs, _ = env.reset()
            if recorder.episode_lengths < length:  # or only a life was lost
                episode.cut = False
                break
            policy.reset()
    return [episode]


def _layers(env: Any) -> Iterator[Any]:
    """From the outermost wrapper to the env itself."""
    yield env
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield from _layers(env.env)


def _success(info: dict) -> Any:
    return info.get("is_success", info.get("success"))


def _side_by_side(policy: Policy, envs: Any, seed: int, max_steps: int, film: Any) -> list[Episode]:
    """The first episode of each env. Taking the first that end would favour short ones."""
    *_, own = _layers(envs.env)
    own_step = own.step
    seen: dict[str, Any] = {}

    def step(action: Any) -> tuple:  # under any reward wrapper
        outcome = own_step(action)
        seen.update(reward=np.nan_to_num(in_numpy(outcome[1]), posinf=0, neginf=0).ravel(), info=outcome[4])
        return outcome

    envs.reset(seed=seed)
    played = [Episode() for _ in envs.obs]
    with mock.patch.object(own, "step", step):
        for _ in range(max_steps):
            action = torch.as_tensor(policy.act(envs.obs.cpu().numpy()), device=envs.obs.device)
            _, _, terminated, truncated, _ = envs.step(action)
            if film and played[0].cut:
                film()
            now, at_ends = (in_numpy(_success(info)) for info in (seen["info"], seen["info"].get("final_info", {})))
            for i, (episode, done) in enumerate(zip(played, (terminated | truncated).tolist())):
                if episode.cut:
                    success = at_ends if done and at_ends is not None else now
                    episode.total += float(seen["reward"][i])
                    episode.judge(None if success is None else np.resize(success, len(played))[i])
                    episode.cut = not done
            if not any(episode.cut for episode in played):
                break
    return played


def summary(episodes: list[Episode]) -> dict[str, float]:
    returns = [episode.total for episode in episodes]
    means = {"return_mean": np.mean(returns), "return_std": np.std(returns)}
    if any(episode.judged for episode in episodes):
        means["success_rate"] = np.mean([episode.succeeded for episode in episodes])
        means["ever_success_rate"] = np.mean([episode.ever_succeeded for episode in episodes])
    counts = {"cut": sum(episode.cut for episode in episodes), "played": len(episodes)}
    return {name: float(x) for name, x in means.items()} | counts
