"""Train a script briefly in each fast mode from one seed, and compare every tensor with its baseline's.

Also checks that --compile gives one graph for each branch of the update and never recompiles, and that the update
and the policy can be captured: for real with --device cuda, and otherwise by a CPU stand-in.
"""

import contextlib
import dataclasses
import io
import re
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import tyro

from bench import output, race, scripts, standin


@dataclasses.dataclass
class Options:
    script: tyro.conf.Positional[str]  # a path, or a name such as sac
    modes: tuple[str, ...] = ()  # such as compile or baseline+lerp; all that apply if empty
    updates: int = 48  # gradient steps per mode, roughly
    tolerance: float = 0.02  # the largest difference allowed, as a share of how far training moved the tensor
    device: str = "cpu"
    out: Path = Path("results/check.json")


@dataclasses.dataclass
class Trace:
    before: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    after: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    calls: Counter = dataclasses.field(default_factory=Counter)  # by function and branch
    stray: list[str] = dataclasses.field(default_factory=list)  # tensors that .to(device) doesn't move


def short_run(module: Any, flags: list[str], updates: int) -> list[str]:
    """Flags for a run of about `updates` gradient steps that wraps the replay and evaluates on the way."""
    if "num_steps" in module.Args.__dataclass_fields__:
        flags = ["--num-steps=64", "--num-minibatches=4", "--update-epochs=4", *flags]
        args = scripts.parse(module, flags)
        total = max(updates // (args.num_minibatches * args.update_epochs), 2) * args.num_steps * args.num_envs
    else:
        args = scripts.parse(module, flags)
        total = 100 + max(updates // args.gradient_steps, 8) * args.train_frequency
        sync = [f"--target-network-frequency={total // 8}"] * (getattr(args, "target_network_frequency", 1) > 20)
        flags = [*sync, *flags, "--learning-starts=100", f"--buffer-size={total - 4}"]
    ending = [f"--total-timesteps={total}", f"--eval-every={total * 5 // 6}", "--eval-episodes=1", "--eval-max-steps=9"]
    return flags + ending


def snapshot(agent: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor.detach().to("cpu", torch.float64, copy=True) for name, tensor in agent.state_dict().items()}


def train(script: str | Path, flags: list[str], mode: str, device: str = "cpu") -> Trace:
    module, trace = scripts.load(script), Trace()
    fast_update, start = module.fast_update, module.Run.start

    def watched(fn: Any, args: Any) -> Any:
        fast = fast_update(fn, args)

        def call(*inputs: Any) -> Any:
            branch = (fn, *[x for x in inputs if isinstance(x, bool)])
            trace.calls[branch] += 1
            with torch.compiler.set_stance("fail_on_recompile" if trace.calls[branch] > 1 else "default"):
                return fast(*inputs)

        return call

    def watched_start(run: Any, **parts: Any) -> Any:
        trace.before = snapshot(parts["agent"])
        for name, part in parts["agent"].named_modules():
            trace.stray += [f"{name}.{key}".strip(".") for key, x in vars(part).items() if torch.is_tensor(x)]
        return start(run, **parts)

    module.fast_update, module.Run.start = watched, watched_start
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        if "cudagraphs" in mode and device == "cpu":
            stack.enter_context(standin.fake_cuda(module))
        args = module.parse_args([*flags, *scripts.mode_flags(mode), "--device", device, "--run-dir", folder])
        trace.after = snapshot(module.train(args))
    return trace


def difference(baseline: Trace, other: Trace) -> tuple[float, str]:
    """The tensor that differs most, measured against how far the baseline moved it. Weights are named first."""
    gaps = {}
    for name, after in baseline.after.items():
        moved = (after - baseline.before[name]).norm() + 1e-5 * after.norm() + 1e-12
        gaps[name] = float((other.after[name] - after).norm() / moved)
    return max(gaps.values()), max(gaps, key=lambda name: gaps[name] * (1e-3 if "optimizer" in name else 1))


def blame(error: BaseException, path: Path) -> str:
    """The error's gist, and the deepest line of the script that it names or passed through."""
    source = path.read_text().splitlines()
    foot = next((i for i, line in enumerate(source) if line.startswith(scripts.FOOT)), len(source))
    lines = [frame.lineno or 0 for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    lines += map(int, re.findall(rf'{re.escape(path.name)}(?:", line |:)(\d+)', str(error)))
    line = ([n for n in lines if n <= foot] or lines or [1])[-1]
    text = str(error).strip().splitlines() or [repr(error)]
    guards = [part.strip() for part in text if re.match(r"\s*- \d+/\d+:", part)]
    gist = f"recompiled, because of {guards[0]}" if guards else text[0]
    return f"{gist[:200]}\n    {path.name}:{line}: {source[line - 1].strip()}"


def judge(path: Path, flags: list[str], mode: str, baseline: Trace, options: Options) -> output.Row:
    stand_in = "cudagraphs" in mode and options.device == "cpu"
    row: output.Row = {"mode": mode + " (stand-in)" * stand_in, "result": "FAIL"}
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    try:
        trace = train(path, flags, mode, options.device)
    except Exception as error:
        return row | {"_fault": blame(error, path)}
    row["difference"], tensor = difference(baseline, trace)
    if "compile" in mode and not stand_in:
        row["graphs"] = torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs
    if not row["difference"] <= options.tolerance:
        return row | {
            "_fault": f"{tensor} differs from the baseline's. Look for a frozen value or another random draw."
        }
    if row.get("graphs", len(trace.calls)) != len(trace.calls):
        return row | {"_fault": f"{row['graphs']} graphs for {len(trace.calls)} branches. Keep fullgraph=True."}
    if stand_in and trace.stray:
        return row | {"_fault": f"{trace.stray[0]} would stay on the CPU. Make it an nn.Buffer."}
    return row | {"result": "ok"}


def check(options: Options, flags: list[str]) -> list[output.Row]:
    path = scripts.find(options.script)
    module = scripts.load(path)
    flags = short_run(module, flags, options.updates)
    alone = [f"baseline+{name}" for name in scripts.eager_switches(module, options.device)]
    # Compiling comes last, since it turns torch.distributions' validation off for the whole process.
    modes = options.modes or (*alone, "eager", "cudagraphs", "compile+cudagraphs", "compile")
    baseline = train(path, flags, "baseline", options.device)
    if not baseline.calls:
        raise scripts.UserError("No update ran through fast_update, so there is nothing to compare.")
    return [judge(path, flags, mode, baseline, options) for mode in modes]


def main(options: Options, flags: list[str]) -> None:
    race.require(options.device)
    print("Training each mode briefly; compiling may take a minute.", flush=True)
    rows = check(options, flags)
    print(output.table(rows))
    output.write_json(options.out, options.device, rows=rows)
    if faults := [f"{row['mode']}: {row['_fault']}" for row in rows if "_fault" in row]:
        sys.exit("\n".join(faults))
