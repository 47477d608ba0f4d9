"""Train a script in each fast mode beside its baseline, and compare every action, and every tensor after every update.

Also counts --compile's graphs, and checks that the update and the policy can be captured: for real with
--device cuda, and otherwise by a CPU stand-in. The mode `resume` stops and resumes it, and names what is lost.
"""

import contextlib
import dataclasses
import io
import json
import math
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import tyro

from ..common import arguments, extras, loading, records, tables
from ..common.errors import UserError
from ..runs import legacy
from ..runs.interface import describe
from . import lockstep, mistakes, resuming


@dataclasses.dataclass
class Options:
    script: tyro.conf.Positional[str]  # a path, or a name such as sac
    modes: tuple[str, ...] = ()  # such as compile or baseline+lerp; all that apply if empty
    updates: int = 48  # gradient steps per mode, roughly
    tolerance: float = 2e-4  # the largest lasting difference allowed, as a share of an update's move
    device: str = "cpu"
    out: Path = Path("results/check.json")
    steps: float = 0  # env steps per mode, in place of --updates: enough to reach your edit


def short_run(module: Any, flags: list[str], updates: int, steps: int = 0) -> list[str]:
    """Flags for a run of that many updates or steps, which wraps the replay and evaluates on the way.

    A script with other names for its flags keeps its length, and is stopped from outside.
    """
    names = {*arguments.fields(module)}
    if names >= {"num_envs", "num_steps", "num_minibatches", "update_epochs"}:
        flags = ["--num-steps=64", "--num-minibatches=4", "--update-epochs=4", *flags]
        args = arguments.parse(module, flags)
        size = args.num_steps * args.num_envs
        total = size * (math.ceil(steps / size) or max(updates // (args.num_minibatches * args.update_epochs), 2))
    elif names >= {"learning_starts", "train_frequency"}:
        args = arguments.parse(module, flags := ["--learning-starts=100", *flags])
        width = args.num_envs if describe(module).batched else 1
        rounds = max(updates // getattr(args, "gradient_steps", 1), 8)
        total = steps or args.learning_starts + rounds * args.train_frequency * width
        wanted = {"buffer_size": max(total - 4 * width, width)}
        if getattr(args, "target_network_frequency", 1) > 20:
            wanted["target_network_frequency"] = max(total // 8, 1)
        flags = [*arguments.flags_for(module, **wanted), *flags]
    else:
        return flags
    evaluation = {"eval_every": total * 5 // 6, "eval_episodes": 1, "eval_max_steps": 9, "save_every": 0}
    return [*flags, f"--total-timesteps={total}", *arguments.flags_for(module, **evaluation)]


def without_chance(module: Any, flags: list[str]) -> list[str]:
    """Flags that turn off a game's no-ops and sticky actions, which the ALE's threads draw from their own generator."""
    if "noop_max" not in arguments.fields(module):
        return []
    args = module.parse_args(flags)
    with module.make_env(args) as env:
        if not env.has_wrapper_attr("ale"):
            return []
    return ["--noop-max=0", f"--env-kwargs={json.dumps(args.env_kwargs | {'repeat_action_probability': 0.0})}"]


def blame(error: BaseException, path: Path) -> str:
    """The error's gist, and the deepest line of the script's algorithm that it names or passed through."""
    if isinstance(error, lockstep.Differs | SystemExit) or type(error).__name__ == "UserError":
        return str(error).removeprefix("error: ")
    source = path.read_text().splitlines()
    foot = loading.load(path).speed_up.__code__.co_firstlineno  # where the algorithm ends
    lines = [frame.lineno or 0 for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    lines += map(int, re.findall(rf'{re.escape(path.name)}(?:", line |:)(\d+)', str(error)))
    line = ([n for n in lines if n <= foot] or lines or [1])[-1]
    gist = (str(error).strip().splitlines() or [repr(error)])[0]
    return f"{gist[:400]}\n    {path.name}:{line}: {source[line - 1].strip()}"


def attempt(path: Path, work: Callable[[], None]) -> tuple[str, str]:
    """Its fault, if it has one, and what the script said."""
    said = io.StringIO()
    try:
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said), mistakes.choices_checked():
            work()
    except (Exception, SystemExit, lockstep.Differs) as error:
        if isinstance(error, SystemExit) and isinstance(error.code, int):  # a signal
            raise
        return blame(error, path), said.getvalue()
    return "", said.getvalue()


def judge(path: Path, flags: list[str], mode: str, options: Options, shortened: bool = True) -> tables.Row:
    if mode == "resume":
        most = math.inf if shortened else options.updates
        fault, _ = attempt(path, lambda: resuming.compare(path, [*flags, "--device", options.device], most))
        return {"mode": mode, "result": "FAIL", "_fault": fault} if fault else {"mode": mode, "result": "ok"}
    args = loading.load(path).parse_args([*flags, *arguments.mode_flags(mode), "--device", options.device])
    stand_in = args.cudagraphs and options.device == "cpu"
    counters = torch._dynamo.utils.counters
    torch.compiler.reset()
    counters.clear()
    run = lockstep.Comparison(path, flags, mode, options.device, options.tolerance)
    if not shortened:
        run.most_updates = math.inf if options.steps else options.updates
        run.most_steps = options.steps or math.inf
    fault, said = attempt(path, lambda: run.run(stand_in))
    if not fault and not run.fast.updates:
        raise UserError("No update ran, so there is nothing to compare. Raise --steps, or name it `update`.")
    if stand_in and not fault:
        fault = next(mistakes.stray_tensors(run.fast.agent), "")
    row: tables.Row = {"mode": arguments.true_mode(mode, args) + " (stand-in)" * stand_in}
    row["result"] = "FAIL" if fault else "ok"
    advice = run.fast.advice[0] if run.fast.advice else legacy.broken_graph(f"{fault}\n{said}")
    if advice and advice in fault:  # nothing is wrong with what it computes
        row["result"] = "stops: needs one graph"
        fault = ""
    row |= {"steps": run.fast.steps, "updates": run.fast.updates, "difference": run.lasting, "largest": run.single}
    if args.compile and not stand_in:
        row["graphs"] = counters["stats"]["unique_graphs"]
        if row["result"] == "ok" and advice:
            row["result"] = "right, but not in one graph"
    if advice:
        row["_advice"] = advice
    return row | {"_fault": fault} if fault else row


def check(options: Options, flags: list[str]) -> list[tables.Row]:
    path = loading.find(options.script)
    module = loading.load(path)
    short = short_run(module, flags, options.updates, int(options.steps))
    shortened = short != flags
    short = short + without_chance(module, short)
    alone = [f"baseline+{name}" for name in describe(module).eager_switches(options.device)]
    uncaptured = "compile" if options.device == "cpu" else "compile+no_cudagraphs"
    modes = options.modes or (*alone, "eager", "cudagraphs", "compile+cudagraphs", uncaptured, "resume")
    for mode in modes:
        words = {word.removeprefix("no_") for word in mode.replace("-", "_").split("+")}
        if unknown := words - {"eager", *arguments.fields(module)}:
            raise UserError(f"No switch {min(unknown)}. Join some of {describe(module).switches} with +.")
    return [judge(path, short, mode, options, shortened) for mode in modes]


def main(options: Options, flags: list[str]) -> None:
    extras.require(options.device)
    print("Training each mode beside the baseline; compiling may take a minute.", flush=True)
    rows = check(options, flags)
    records.write_json(options.out, options.device, tables.table(rows), rows=rows)
    for advice in dict.fromkeys(row["_advice"] for row in rows if "_advice" in row):
        print(advice)
    if faults := [f"{row['mode']}: {row['_fault']}" for row in rows if "_fault" in row]:
        sys.exit("\n".join(faults))
    if steps := max(row.get("steps", 0) for row in rows):
        print(f"Looked at the first {steps:,} env steps. An edit that acts later needs --steps to reach it.")
