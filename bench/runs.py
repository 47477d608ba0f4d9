"""Open a saved run at one of its steps, and notice what has changed around it since it trained."""

import contextlib
import copy
import dataclasses
import functools
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from . import arguments, extras, loading, logs, modules, restore
from .errors import USER_ERRORS, UserError
from .interface import Script, describe

Step = int | str | None  # a saved step, "best", or None for the last


@dataclasses.dataclass
class Saved:
    """All that building the agent takes, as plain data that pickles."""

    script: Path
    source: bytes
    config: dict[str, Any]
    state: dict[str, Any]  # the agent's, and each normaliser's
    step: int


@dataclasses.dataclass
class OpenRun:
    module: Any
    args: Any
    agent: Any  # in eval mode, with its normalisers
    step: int
    saved: Saved

    @functools.cached_property
    def script(self) -> Script:
        return describe(self.module)

    def as_saved(self) -> Saved:
        """With the weights as they are now."""
        state = {name: getattr(self.agent, name, self.agent).state_dict() for name in self.saved.state}
        return dataclasses.replace(self.saved, state=state)


def snapshots(folder: Path) -> dict[int, Path]:
    """Those that are whole."""
    paths = [path for path in folder.glob("snapshots/*.pt") if path.stem.isdigit() and zipfile.is_zipfile(path)]
    return dict(sorted((int(path.stem), path) for path in paths))


def _last_file(folder: Path) -> Path | None:
    return next((folder / name for name in ("checkpoint.pt", "weights.pt") if (folder / name).exists()), None)


def saved_steps(folder: Path) -> dict[int, Path]:
    """Each step that has weights, in order, and their file."""
    steps = snapshots(folder)
    last = _last_file(folder)
    if last and steps and not zipfile.is_zipfile(last):
        warnings.warn(f"{last} is cut off, so the latest snapshot, {max(steps)}, is the last step.", stacklevel=2)
    elif last:
        with _as_damaged(last):
            state = torch.load(last, "cpu", weights_only=True, mmap=True)
        steps[state.get("global_step", logs.read_config(folder).get("total_timesteps"))] = last
    if not steps:
        raise UserError(f"{folder} has no checkpoint.pt or weights.pt. Give a run that has saved.")
    return dict(sorted(steps.items()))


def choose(folder: Path, step: Step) -> tuple[int, Path]:
    steps = saved_steps(folder)
    if step is None:
        step = max(steps)
    elif step == "best":
        step = _best(folder, list(steps))
    else:
        with contextlib.suppress(ValueError):
            step = float(step)  # type: ignore[assignment]
    if step not in steps:
        listed = ", ".join(map(str, steps)) if len(steps) < 9 else f"{min(steps)} to {max(steps)} (see snapshots/)"
        raise UserError(f"{folder} has no weights for that step. Choose best, or from {listed}.")
    return int(step), steps[int(step)]


def _best(folder: Path, steps: list[int]) -> int:
    """The snapshot of the highest kept evaluation; of equals, the latest."""
    if not snapshots(folder):
        raise UserError(f"{folder} has only its last weights. To keep more, train a mini with --save-every.")
    rows = logs.evaluations(folder, "eval/return_mean")
    if not rows.keys() >= set(steps):
        raise UserError(
            f"{folder} has snapshots that aren't evaluated. Run {loading.PROGRAM} evaluate --snapshots on it."
        )
    return max(steps, key=lambda step: (rows[step]["eval/return_mean"], step))


@contextlib.contextmanager
def _as_damaged(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UserError(f"{path} is cut off or damaged. Restore it from a copy.") from error


@contextlib.contextmanager
def _running(script: Path) -> Iterator[None]:
    """What goes wrong in the run's own code, as one line."""
    try:
        yield
    except UserError:
        raise
    except ModuleNotFoundError as error:
        mend = "Run from the folder that holds it, put that folder on PYTHONPATH, or install it."
        raise UserError(f"{script} needs the module {error.name}. {mend}") from error
    except (Exception, SystemExit) as error:
        cause = " ".join(str(error).split())
        if isinstance(error, (SystemExit, *USER_ERRORS)):
            raise UserError(cause.removeprefix("error: ")) from error
        mend = "If it is cut off, restore it, or name another with --script."
        raise UserError(f"{script} can't build the agent ({type(error).__name__}: {cause}). {mend}") from error


def open_run(
    folder: str | Path,
    device: str = "cpu",
    script: str | Path | None = None,
    step: Step = None,
    env_id: str | None = None,
    env_kwargs: dict[str, Any] | None = None,
) -> OpenRun:
    """A run of any script. This executes the folder's script.py, unless another `script` is named.

    `env_kwargs` are added to the run's own, which another `env_id` drops.
    """
    folder = Path(folder)
    config = logs.read_config(folder)
    step, path = choose(folder, step)
    with _as_damaged(path), zipfile.ZipFile(path) as archive:
        if archive.testzip():  # torch.load skips the checksums
            raise zipfile.BadZipFile
    script = loading.find(script) if script else _own_script(folder, config)
    with _running(script):
        module = loading.load(script)
        config, state = describe(module).read(folder, path, config)
    if env_id and env_id != config["env_id"]:
        config |= {"env_id": env_id, "env_kwargs": {}}
    if env_kwargs:
        if "env_kwargs" not in arguments.fields(module):
            raise UserError(f"{script} has no --env-kwargs. Register the env under an id, and give that.")
        config["env_kwargs"] = restore.values(module, config).get("env_kwargs", {}) | env_kwargs
        config["env_kwargs_typed"] = repr(config["env_kwargs"])
    run = build(Saved(script, script.read_bytes(), config, state, step), device, module)
    for path in modules.edited(folder, config) + modules.newer(folder, config, module):
        warnings.warn(f"{path} has changed since {folder} trained, so its policy may act otherwise.", stacklevel=3)
    return run


def _own_script(folder: Path, config: dict[str, Any]) -> Path:
    script = folder / "script.py"
    if script.exists() and script.stat().st_size:  # a notebook's is empty
        return script.resolve()
    script = loading.ALGOS / f"{config.get('exp_name')}.py"
    if not script.exists():
        raise UserError(f"{folder} has no script.py. Put the script that trained it there.")
    warnings.warn(f"{folder} has no script.py, so the unedited {script.name} stands in.", stacklevel=2)
    return script


def with_envs(args: Any, count: int) -> Any:
    """For a vector script's make_env. The checks of training's flags don't apply."""
    args = copy.copy(args)
    args.num_envs = count
    return args


def build(saved: Saved, device: str, module: Any = None) -> OpenRun:
    extras.require(device)
    with _running(saved.script):
        module = module or loading.execute(saved.script, saved.source)
        script = describe(module)
        dropped = {*script.switches, "device", "resume"}
        values = restore.values(module, {name: x for name, x in saved.config.items() if name not in dropped})
        args = module.Args(**values, device=device)
        env = script.make_env(with_envs(args, 1) if script.batched else args)
        with contextlib.closing(env), torch.random.fork_rng(devices=[]):
            _require_same_spaces(saved.config, script.spaces(env))
            agent = module.Agent(args, env.observation_space, env.action_space).to(device).eval()
    try:
        agent.load_state_dict(saved.state["agent"])
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise UserError(f"The weights don't fit the Agent in {saved.script} on {args.env_id}: {cause}") from error
    parts = saved.state.keys() & vars(agent).keys()  # the normalisers
    for name in parts:
        part = getattr(agent, name)
        state = copy.deepcopy(saved.state[name])
        if hasattr(part, "load_state_dict"):
            part.load_state_dict(state)
        else:
            vars(part).update({key: x.numpy() if torch.is_tensor(x) else x for key, x in state.items()})
    norm = script.normalizer(agent)
    if norm and not isinstance(norm, torch.nn.Module) and all(getattr(agent, name) is not norm for name in parts):
        raise UserError(f"The normaliser wasn't saved under its name in {saved.script}'s Agent. Use one name for both.")
    saved.state = dict.fromkeys(["agent", *parts])  # a checkpoint's replay is of no use here
    return OpenRun(module, args, agent, saved.step, saved)


def _require_same_spaces(before: dict[str, Any], now: dict[str, str]) -> None:
    """Where the run has recorded them. The bounds of observations may move; those of actions set their scale."""
    for name in before.keys() & now.keys():
        ignored = r"Box\([^(]*" if name == "observation_space" else "^"
        if re.sub(ignored, "", before[name]) != re.sub(ignored, "", now[name]):
            change = " ".join(f"{name} was {before[name]} in training, and is now {now[name]}".split())
            raise UserError(f"The env's {change}. Restore it, in the same order.")
