"""Train a script in each fast mode beside its baseline, and compare every action, and every tensor after every update.

Also counts --compile's graphs, and checks that the update and the policy can be captured: for real with
--device cuda, and otherwise by a CPU stand-in.
"""

import dataclasses
import math
import re
import sys
import traceback
from pathlib import Path
from typing import Any

import torch
import tyro

from .. import output, scripts
from . import lockstep


@dataclasses.dataclass
class Options:
    script: tyro.conf.Positional[str]  # a path, or a name such as sac_mini
    modes: tuple[str, ...] = ()  # such as compile or baseline+lerp; all that apply if empty
    updates: int = 48  # gradient steps per mode, roughly
    tolerance: float = 2e-4  # the largest lasting difference allowed, as a share of an update's move
    device: str = "cpu"
    out: Path = Path("results/check.json")
    steps: float = 0  # env steps per mode, in place of --updates: enough to reach your edit


def short_run(module: Any, flags: list[str], updates: int, steps: int = 0) -> list[str]:
    """Flags for a run of that many updates or steps, which wraps the replay and evaluates on the way."""
    if "num_steps" in scripts.fields(module):
        flags = ["--num-steps=64", "--num-minibatches=4", "--update-epochs=4", *flags]
        args = scripts.parse(module, flags)
        size = args.num_steps * args.num_envs
        total = size * (math.ceil(steps / size) or max(updates // (args.num_minibatches * args.update_epochs), 2))
    else:
        args = scripts.parse(module, flags := ["--learning-starts=100", *flags])
        total = steps or args.learning_starts + max(updates // args.gradient_steps, 8) * args.train_frequency
        wanted = {"buffer_size": max(total - 4, 1)}
        if getattr(args, "target_network_frequency", 1) > 20:
            wanted["target_network_frequency"] = max(total // 8, 1)
        flags = [*scripts.flags_for(module, **wanted), *flags]
    evaluation = scripts.flags_for(module, eval_every=total * 5 // 6, eval_episodes=1, eval_max_steps=9, save_every=0)
    return [*flags, f"--total-timesteps={total}", *evaluation]


def blame(error: BaseException, path: Path) -> str:
    """The error's gist, and the deepest line of the script's algorithm that it names or passed through."""
    if isinstance(error, lockstep.Differs | SystemExit) or type(error).__name__ == "UserError":
        return str(error).removeprefix("error: ")
    source = path.read_text().splitlines()
    ends = (scripts.FOOT, "# -------- That is all of", "def numpy_forward", "def speed_up")
    foot = next((i for i, line in enumerate(source) if line.startswith(ends)), len(source))
    lines = [frame.lineno or 0 for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    lines += map(int, re.findall(rf'{re.escape(path.name)}(?:", line |:)(\d+)', str(error)))
    line = ([n for n in lines if n <= foot] or lines or [1])[-1]
    gist = (str(error).strip().splitlines() or [repr(error)])[0]
    return f"{gist[:400]}\n    {path.name}:{line}: {source[line - 1].strip()}"


def stray_tensors(agent: Any) -> list[str]:
    """Those that .to(device) doesn't move."""
    parts = agent.named_modules()
    return [f"{name}.{key}".strip(".") for name, part in parts for key, x in vars(part).items() if torch.is_tensor(x)]


def judge(path: Path, flags: list[str], mode: str, options: Options) -> output.Row:
    stand_in = "cudagraphs" in mode and options.device == "cpu"
    counters, fault = torch._dynamo.utils.counters, ""
    torch.compiler.reset()
    counters.clear()
    run = lockstep.Comparison(path, flags, mode, options.device, options.tolerance)
    try:
        with lockstep.quiet():
            run.run()
    except (Exception, SystemExit, lockstep.Differs) as error:
        if isinstance(error, SystemExit) and isinstance(error.code, int):  # a signal
            raise
        fault = blame(error, path)
    if not fault and not run.fast.updates:
        raise scripts.UserError("No update ran, so there is nothing to compare. Raise --steps, or name it `update`.")
    if not fault and stand_in and stray_tensors(run.fast.agent):
        fault = f"{stray_tensors(run.fast.agent)[0]} would stay on the CPU. Make it an nn.Buffer."
    row: output.Row = {"mode": mode + " (stand-in)" * stand_in, "result": "FAIL" if fault else "ok"}
    if stand_in and run.fast.advice and run.fast.advice in fault:  # nothing is wrong with what it computes
        row["result"], fault = "stops: needs one graph", ""
    row |= {"steps": run.fast.steps, "updates": run.fast.updates, "difference": run.lasting, "largest": run.single}
    if "compile" in mode and not stand_in:
        row["graphs"] = counters["stats"]["unique_graphs"]
        if not fault and (run.fast.advice or counters["graph_break"]):
            row["result"] = f"right, but in {row['graphs']} graph" + "s" * (row["graphs"] != 1)
    if run.fast.advice and row["result"] != "ok":
        row["_advice"] = run.fast.advice
    return row | {"_fault": fault} if fault else row


def check(options: Options, flags: list[str]) -> list[output.Row]:
    path = scripts.find(options.script)
    module = scripts.load(path)
    flags = short_run(module, flags, options.updates, int(options.steps))
    alone = [f"baseline+{name}" for name in scripts.eager_switches(module, options.device)]
    modes = options.modes or (*alone, "eager", "cudagraphs", "compile+cudagraphs", "compile")
    for mode in modes:
        words = {word.removeprefix("no_") for word in mode.replace("-", "_").split("+")}
        if unknown := words - {"eager", *scripts.fields(module)}:
            raise scripts.UserError(f"No switch {min(unknown)}. Join some of {scripts.switches(module)} with +.")
    return [judge(path, flags, mode, options) for mode in modes]


def main(options: Options, flags: list[str]) -> None:
    scripts.require(options.device)
    print("Training each mode beside the baseline; compiling may take a minute.", flush=True)
    rows = check(options, flags)
    print(output.table(rows))
    output.write_json(options.out, options.device, rows=rows)
    for advice in dict.fromkeys(row["_advice"] for row in rows if "_advice" in row):
        print(advice)
    if faults := [f"{row['mode']}: {row['_fault']}" for row in rows if "_fault" in row]:
        sys.exit("\n".join(faults))
    print(f"Looked at the first {rows[0]['steps']:,} env steps. An edit that acts later needs --steps to reach it.")
