"""Where a step's time goes, and how near the update runs to a bare matmul."""

import contextlib
import dataclasses
import functools
import io
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
from torch.utils.flop_counter import FlopCounterMode

from briskrl.common import arguments, extras, loading, records, tables
from briskrl.common.tables import Row

from . import clock, race


@dataclasses.dataclass
class Options:
    parts: tuple[Literal["adam", "breakdown", "matmul"], ...] = ("adam", "breakdown", "matmul")
    device: str = "cpu"
    out: Path = Path("results/micro.json")


def now(device: str) -> float:
    if device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def microseconds(functions: dict[str, Callable[[], Any]], device: str, rounds: int = 15) -> dict[str, float]:
    """The median time of a call, over interleaved windows of at least 50 ms. The first round warms up."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds + 1):
        for name, function in functions.items():
            began = now(device)
            calls = 0
            while time.perf_counter() - began < 0.05:
                function()
                calls += 1
            times[name].append(1e6 * (now(device) - began) / calls)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def build(script: str, flags: str, device: str) -> tuple[Any, Any, Any]:
    """A script's module, its agent, and a replay whose rows are all written."""
    module = loading.load(script)
    args = arguments.parse(module, [*flags.split(), "--buffer-size=1000", "--device", device])
    module.set_up(args)
    env = module.make_env(args)
    agent = module.Agent(args, env.observation_space, env.action_space).to(device)
    replay = module.Replay(args, env.observation_space.shape[0], getattr(agent, "action_dim", 1))
    replay.rows.uniform_()
    replay.size.fill_(1000)
    return module, agent, replay


def adam(device: str) -> list[Row]:
    """Microseconds for a --baseline update, on our optimizer and on torch.optim.Adam."""

    def updates(script: str, *branch: bool) -> Row:
        ways: dict[str, Callable[[], Any]] = {}
        for way in ("ours", "torch.optim.Adam"):
            module, agent, replay = build(script, "--baseline", device)
            for optimizer in agent.modules():
                if isinstance(optimizer, module.Optimizer) and way != "ours":
                    optimizer.step = torch.optim.Adam(optimizer.params, optimizer.lr.item()).step
            ways[way] = functools.partial(agent.update, replay, *branch)
        return {"script": script} | microseconds(ways, device)

    return [updates("sac", True, True), updates("td3", False), updates("dqn")]


def profile(script: str, flags: str, device: str) -> dict[str, float]:
    """Each part's share of a real run, from its 30th update on."""
    module = loading.load(script)
    spent: dict[str, float] = defaultdict(float)
    updates = 0

    def timed(part: str, function: Callable) -> Callable:
        def call(*inputs: Any) -> Any:
            nonlocal updates
            began = now(device)
            out = function(*inputs)
            updates += part == "update"
            if updates > 30:
                spent[part] += now(device) - began
                spent.setdefault("began", began)
                spent["ended"] = now(device)
            return out

        return call

    def timing(part: str, speeder: Callable) -> Callable:
        def wrap(fn: Callable, args: Any) -> Callable:
            fast = speeder(fn, args)
            return timed(part, fast) if (part == "update") == (fn.__name__ == "update") else fast

        return wrap

    acting = "in_numpy" if hasattr(module, "in_numpy") else "on_arrays"
    setattr(module, acting, timing("acting", getattr(module, acting)))
    module.speed_up = timing("update", module.speed_up)
    module.Episodes.step = timed("env", module.Episodes.step)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        module.train(arguments.parse(module, [*clock.steady_flags(module), *flags.split(), "--run-dir", folder]))
    shares = {part: spent[part] / (spent["ended"] - spent["began"]) for part in ("env", "acting", "update")}
    return shares | {"other": 1 - sum(shares.values())}


def breakdown(device: str) -> list[Row]:
    """Each part's share of a step, on each default task. `other` is mostly storage, normalisers and GAE."""
    rows = []
    for script, steps in (("sac", 1300), ("td3", 1400), ("dqn", 30_000), ("ppo", 51_200)):
        for mode in ("--baseline", " ".join(race.fastest(device))):
            shares = profile(script, f"{mode} --device {device} --total-timesteps {steps}", device)
            rows.append({"script": script, "mode": mode} | {part: f"{x:.0%}" for part, x in shares.items()})
    return rows


def matmul(device: str) -> list[Row]:
    """The compiled 256x256 update on HalfCheetah-v5, against torch.mm on 256x256 matrices in the same library."""

    def measure(script: str, branches: list[tuple[bool, ...]]) -> Row:
        module, agent, replay = build(script, f"--env-id HalfCheetah-v5 {' '.join(race.fastest(device))}", device)
        with FlopCounterMode(display=False) as counter:
            for branch in branches:
                agent.update(replay, *branch)
        update = module.speed_up(agent.update, agent.args)
        a = torch.randn(256, 256, device=device)
        ways: dict[str, Callable] = {"ours": lambda: [update(replay, *b) for b in branches], "mm": lambda: a @ a}
        with contextlib.ExitStack() as stack:
            if agent.args.onednn:
                module.use_onednn(stack)
            times = microseconds(ways, device, 25)
        ours = counter.get_total_flops() / times["ours"] / 1e3
        peak = 2 * 256**3 / times["mm"] / 1e3
        return {"script": script, "GFLOP/s": ours, "mm GFLOP/s": peak, "share": f"{ours / peak:.0%}"}

    return [measure("sac", [(True, True)]), measure("td3", [(False,), (True,)])]


def main(options: Options) -> None:
    extras.require(options.device)
    results = {}
    for part in options.parts:
        results[part] = globals()[part](options.device)
        print(f"\n{globals()[part].__doc__}\n{tables.table(results[part])}", flush=True)
    records.write_json(options.out, options.device, **results)
