"""The small questions behind the switches."""

import contextlib
import dataclasses
import functools
import io
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch

from .. import arguments, envs, extras, loading, output
from ..output import Row
from . import clock, race

Part = Literal["adam", "polyak", "values", "compile", "breakdown", "matmul", "scaling"]


@dataclasses.dataclass
class Options:
    parts: tuple[Part, ...] = ("adam", "polyak", "values", "compile", "breakdown", "matmul", "scaling")
    device: str = "cpu"
    out: Path = Path("results/micro.json")


def now(device: str) -> float:
    if device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def microseconds(functions: dict[str, Callable[[], Any]], device: str, rounds: int = 7) -> dict[str, float]:
    """The median time of a call, over interleaved windows of at least 50 ms. The first round warms up."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds + 1):
        for name, function in functions.items():
            began, calls = now(device), 0
            while time.perf_counter() - began < 0.05:
                function()
                calls += 1
            times[name].append(1e6 * (now(device) - began) / calls)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def adam(device: str) -> list[Row]:
    """Microseconds for a --baseline update, on our optimizer and on torch.optim.Adam."""

    def updates(script: str, flags: str, *branch: bool) -> Row:
        ways: dict[str, Callable[[], Any]] = {}
        for way in ("ours", "torch.optim.Adam"):
            module, args, env, agent = build(script, f"{flags} --baseline --buffer-size 1000", device)
            replay = module.Replay(args, env.observation_space, env.action_space)
            replay.rows.uniform_()
            replay.size.fill_(1000)
            for optimizer in agent.modules():
                if isinstance(optimizer, module.Optimizer) and way != "ours":
                    theirs = torch.optim.Adam(optimizer.params, optimizer.lr.item())
                    optimizer.step = theirs.step
            ways[way] = functools.partial(agent.update, replay, *branch)
        return {"script": f"{script} {flags}".strip()} | microseconds(ways, device, 15)

    return [updates("sac", "", True, True), updates("td3", "", False), updates("dqn", "")]


def polyak(device: str) -> list[Row]:
    """Microseconds to average a network with two hidden layers."""

    def ways(width: int) -> dict[str, Callable[[], Any]]:
        source, target = ([p.data.to(device) for p in mlp(23, width, width, 1).parameters()] for _ in range(2))
        pairs, one, tau = list(zip(source, target)), torch.ones(1, device=device), 0.005
        return {
            "copy_": lambda: [t.copy_(tau * s + (1 - tau) * t) for s, t in pairs],
            "mul_, add_": lambda: [t.mul_(1 - tau).add_(s, alpha=tau) for s, t in pairs],
            "mul_, addcmul_": lambda: [t.mul_(1 - tau).addcmul_(s, one, value=tau) for s, t in pairs],
            "lerp_": lambda: [t.lerp_(s, tau) for s, t in pairs],
            "_foreach_lerp_": lambda: torch._foreach_lerp_(target, source, tau),
        }

    rows, mlp = [], loading.load("sac").mlp
    for threads in (min(os.cpu_count() or 1, 8), 1):
        torch.set_num_threads(threads)
        rows += [{"threads": threads, "width": w} | microseconds(ways(w), device) for w in (32, 512)]
    return rows


def build(script: str, flags: str, device: str) -> tuple[Any, Any, Any, Any]:
    """A script's module, args, env and agent."""
    module = loading.load(script)
    args = arguments.parse(module, [*flags.split(), "--device", device])
    module.prepare_machine(args)
    env = module.make_env(args)
    return module, args, env, module.Agent(args, env.observation_space, env.action_space).to(device)


@torch.no_grad()
def values(device: str) -> list[Row]:
    """Milliseconds for the network calls of one PPO rollout, with values at each step or in one pass afterwards."""

    def compare(name: str, obs: torch.Tensor, act: Callable, both: Callable, value: Callable) -> Row:
        ways: dict[str, Callable[[], Any]] = {
            "per step": lambda: [both(x) for x in obs],
            "batched": lambda: ([act(x) for x in obs], value(obs.flatten(0, 1))),
        }
        return {"network": name} | {k: v / 1000 for k, v in microseconds(ways, device, 3).items()}

    mlp, cnn = build("ppo", "", device)[3], build("ppo_atari", f"--env-id {envs.__name__}:Catch-v0", device)
    trunk = cnn[3].trunk = cnn[0].make_trunk(cnn[1], (4, 84, 84)).to(device)
    vectors, frames = torch.randn(128, 4, 4, device=device), torch.randint(256, (128, 8, 4, 84, 84), device=device)
    return [
        compare("two 64x64 MLPs, 128 x 4", vectors, mlp.actor, lambda x: (mlp.actor(x), mlp.critic(x)), mlp.critic),
        compare("shared CNN, 128 x 8", frames.byte(), lambda x: cnn[3].actor(trunk(x)), cnn[3], cnn[3]),
    ]


def compile(device: str) -> list[Row]:
    """Seconds that DQN's first update takes with an empty Inductor cache, by gradient steps per round."""
    rows = []
    for steps in (1, 1, 10, 100, 1000):  # the first also pays for the process's imports and headers, so is dropped
        with torch._inductor.utils.fresh_cache():
            graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
            first = profile("dqn", f"--compile --gradient-steps {steps} --total-timesteps 1020", device)["first"]
            graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs
        rows.append({"gradient steps": steps, "compile s": first, "graphs": graphs})
    return rows[1:]


def profile(script: str, flags: str, device: str) -> dict[str, float]:
    """Microseconds per env step in each part of a real run, from its 30th update on; "first" is the first update."""
    module, spent, marks = loading.load(script), defaultdict[str, float](float), dict[str, float]()

    def timed(part: str, function: Callable) -> Callable:
        def call(*inputs: Any) -> Any:
            began = now(device)
            out = function(*inputs)
            spent[part] += now(device) - began
            spent[f"{part} calls"] += 1
            if part == "update" and spent["update calls"] == 1:
                marks["first"] = spent["update"]
            if part == "env" and spent["update calls"] >= 30 and "began" not in marks:
                spent.clear()
                spent["update calls"], marks["began"] = 30, now(device)
            marks["ended"] = now(device)
            return out

        return call

    fast_policy, fast_update = module.fast_policy, module.fast_update
    module.fast_policy = lambda fn, args: timed("acting", fast_policy(fn, args))
    module.fast_update = lambda *inputs, **options: timed("update", fast_update(*inputs, **options))
    module.Envs.step = timed("env", module.Envs.step)
    storage, methods = (module.Replay, ("add", "flush")) if hasattr(module, "Replay") else (module.Rollout, ("finish",))
    for method in methods:
        setattr(storage, method, timed("storage", getattr(storage, method)))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        words = [*clock.steady_flags(module), *flags.split(), "--device", device, "--eval-episodes=0"]
        args = arguments.parse(module, [*words, "--run-dir", folder])
        if script == "dqn" and args.numpy_policy:  # it then acts without fast_policy
            module.Agent.best_action = timed("acting", module.Agent.best_action)
            module._takes_arrays = lambda method: True  # the timer would count as an edit
        module.train(args)
    steps = max(spent["env calls"] * args.num_envs, 1)
    parts = {part: 1e6 * spent[part] / steps for part in ("env", "acting", "storage", "update")}
    total = 1e6 * (marks["ended"] - marks.get("began", marks["ended"])) / steps
    return parts | {"other": total - sum(parts.values()), "total": total, "first": marks["first"]}


def breakdown(device: str) -> list[Row]:
    """Microseconds per env step on each default task. PPO's storage includes GAE and batched values."""
    rows = []
    for script, steps in (("sac", 1300), ("td3", 1400), ("dqn", 12_000), ("ppo", 20_480)):
        for mode in ("--baseline", " ".join(race.fastest(device))):
            parts = profile(script, f"{mode} --total-timesteps {steps}", device)
            rows.append({"script": script, "mode": mode} | {k: v for k, v in parts.items() if k != "first"})
    return rows


def updater(script: str, flags: str, device: str) -> tuple[Any, Any]:
    """A script's fastest update, and a replay whose rows are all written."""
    module, args, env, agent = build(script, f"{flags} {' '.join(race.fastest(device))}", device)
    replay = module.Replay(args, env.observation_space, env.action_space)
    replay.rows.uniform_()
    replay.size.fill_(args.buffer_size)
    return module.fast_update(agent.update, args), replay


def matmul(device: str) -> list[Row]:
    """The compiled 256x256 update on HalfCheetah-v5, against torch.mm on 256x256 matrices in the same library."""
    from torch.utils.flop_counter import FlopCounterMode

    def measure(script: str, branches: list[tuple[bool, ...]]) -> Row:
        update, replay = updater(script, "--env-id HalfCheetah-v5", device)
        eager, a = build(script, "--env-id HalfCheetah-v5", device)[3], torch.randn(256, 256, device=device)
        with FlopCounterMode(display=False) as counter:
            for branch in branches:
                eager.update(replay, *branch)
        ways: dict[str, Callable[[], Any]] = {
            "ours": lambda: [update(replay, *b) for b in branches],
            "mm": lambda: a @ a,
        }
        with loading.load(script).onednn_matmuls(device) if eager.args.onednn else contextlib.nullcontext():
            times = microseconds(ways, device, 25)
        ours, peak = counter.get_total_flops() / times["ours"] / 1e3, 2 * 256**3 / times["mm"] / 1e3
        row = {"script": script, "GFLOP": counter.get_total_flops() / 1e9 / len(branches), "GFLOP/s": ours}
        return row | {"mm GFLOP/s": peak, "share": f"{ours / peak:.0%}"}

    return [measure("sac", [(True, True)]), measure("td3", [(False,), (True,)])]


def scaling(device: str) -> list[Row]:
    """How a loop iteration's time grows at ten times the usual replay fill, gradient steps or envs."""
    update, replay = updater("dqn", "--buffer-size 1e6", device)

    def at_fill(size: int) -> Callable[[], Any]:
        return lambda: (replay.size.fill_(size), update(replay))

    fill = microseconds({"usual": at_fill(100_000), "tenfold": at_fill(1_000_000)}, device, 15)
    rows: list[Row] = [
        {"script": "dqn", "tenfold": "replay fill, 1e5 to 1e6", "time grows": fill["tenfold"] / fill["usual"]}
    ]
    for script, flag, usual in (("dqn", "--gradient-steps", 1), ("dqn", "--num-envs", 1), ("ppo", "--num-envs", 4)):
        jobs = {
            str(n): race.script_job(script, *race.fastest(device), "--device", device, flag, n)
            for n in (usual, 10 * usual)
        }
        small, large = race.race(jobs, 5, 0.5).values()
        growth = small.over(large) * (10 if flag == "--num-envs" else 1)
        rows.append({"script": script, "tenfold": f"{flag} {usual} to {10 * usual}", "time grows": growth})
    return rows


def main(options: Options) -> None:
    extras.require(options.device)
    results = {}
    for part in options.parts:
        results[part] = globals()[part](options.device)
        print(f"\n{globals()[part].__doc__}\n{output.table(results[part])}", flush=True)
    output.write_json(options.out, options.device, **results)
