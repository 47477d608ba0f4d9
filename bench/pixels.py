"""On Pong: our own Python in an env step, and what Rainbow's parts add to DQN's update."""

import contextlib
import dataclasses
import io
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from briskrl.command import combining, recipes
from briskrl.common import extras, loading, records, tables
from briskrl.common.tables import Row

from . import micro, race


@dataclasses.dataclass
class Options:
    steps: int = 512  # of each env, after as many of warm-up
    buffer_size: int = 1_000_000  # of the full replay, which takes 7.1 GB a million
    device: str = "cpu"
    out: Path = Path("results/pixels.json")


class _Stopwatch:
    """This thread's processor time, less what it spends in the functions that are left out."""

    def __init__(self) -> None:
        self.left_out = 0.0

    def without(self, function: Callable) -> Callable:
        def call(*inputs: Any) -> Any:
            began = time.thread_time()
            out = function(*inputs)
            self.left_out += time.thread_time() - began
            return out

        return call

    def read(self) -> float:
        return time.thread_time() - self.left_out


def own_microseconds(script: str, num_envs: int, options: Options) -> float:
    """In an env step of a real run: the loop, the rules, storing and the log, but no emulator or network."""
    import ale_py

    module = loading.load(script)
    watch = _Stopwatch()
    on_arrays = module.on_arrays
    module.on_arrays = lambda *inputs: watch.without(on_arrays(*inputs))
    module.learn = lambda *_: {}
    module.Agent.update = lambda *_: {}
    module.Run.checkpoint = lambda run: setattr(run, "next_checkpoint", np.inf)
    module.polyak = lambda *_: None
    if hasattr(module, "Rollout"):
        module.Rollout.rows = lambda _: [torch.zeros(1)]
    marks = {}
    record = module.Run.record
    half = options.steps * num_envs

    def marking(run: Any, step: int, stats: dict) -> None:
        if step % half == 0:
            marks[step] = watch.read()
        record(run, step, stats)

    module.Run.record = marking
    games = ale_py.AtariVectorEnv
    flags = [
        f"--num-envs={num_envs}",
        f"--total-timesteps={2 * half}",
        "--eval-episodes=0",
        f"--device={options.device}",
    ]
    flags += ["--learning-starts=0", "--start-e=0.05", "--end-e=0.05"] * ("dqn" in script)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        mock.patch.multiple(games, send=watch.without(games.send), recv=watch.without(games.recv)),
    ):
        module.train(module.parse_args([*flags, f"--run-dir={folder}"]))
    return 1e6 * (marks[2 * half] - marks[half]) / half


def _full(recipe: str, options: Options, frames: Any) -> tuple[Any, Any, Any]:
    """dqn_atari's module with this recipe, its agent for Pong, and a full replay on these frames, if any."""
    path = loading.find("dqn_atari")
    chosen = [recipes.read_all()[recipe]] if recipe else []
    module = loading.execute(path, combining.apply(chosen, path.read_text(), "dqn_atari").encode())
    flags = [word for each in recipes.with_included(chosen, recipes.read_all()) for word in each.flags("dqn_atari")]
    flags += [f"--buffer-size={options.buffer_size}", f"--device={options.device}", *race.fastest(options.device)]
    args = module.parse_args(flags)
    module.set_up(args)
    with module.make_env(args) as env:
        agent = module.Agent(args, env.observation_space, env.action_space).to(args.device)
    replay = module.Replay(args, env.observation_space.shape)
    replay.frames = replay.frames.fill_(100) if frames is None else frames
    replay.rows.zero_()[:, 0] = torch.arange(replay.capacity) + args.frame_stack
    replay.count = replay.capacity
    replay.flush()
    return module, agent, replay


def update_microseconds(options: Options) -> Row:
    """Compiled, at the default batch of 32. `priorities` is a draw, its weights and the new priorities, alone."""
    plain, agent, replay = _full("", options, None)
    module, rainbow, ranked = _full("rainbow", options, replay.frames)
    ranked.goes_on.fill_(1)
    ranked.priorities.values[: ranked.capacity].uniform_(0.1, 1)
    errors = torch.rand(rainbow.args.batch_size, 1, device=options.device)

    def by_priority(errors: torch.Tensor) -> torch.Tensor:
        ranked.priorities.draw()
        return ranked.priorities.weigh(errors)

    updates = [plain.speed_up(agent.update, agent.args), module.speed_up(rainbow.update, rainbow.args)]
    priorities = module.speed_up(by_priority, rainbow.args)
    ways: dict[str, Callable] = {"DQN": lambda: updates[0](replay), "Rainbow": lambda: updates[1](ranked)}
    times = micro.microseconds(ways | {"priorities": lambda: priorities(errors)}, options.device)
    return times | {"priorities/Rainbow": times["priorities"] / times["Rainbow"]}


def main(options: Options) -> None:
    extras.need("`pixels`", "ale_py")
    extras.require(options.device)
    sizes = [("ppo_atari", 8), ("ppo_atari", 64), ("dqn_atari", 1), ("dqn_atari", 8)]
    steps = [{"script": name, "envs": n, "microseconds": own_microseconds(name, n, options)} for name, n in sizes]
    updates = [update_microseconds(options)]
    text = f"{tables.table(steps)}\n\nMicroseconds for an update:\n{tables.table(updates)}"
    records.write_json(options.out, options.device, text, steps=steps, updates=updates)
