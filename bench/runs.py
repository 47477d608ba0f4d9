"""Open a saved run at one of its steps, and notice what has changed around it since it trained."""

import contextlib
import copy
import dataclasses
import re
import sys
import sysconfig
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from . import logs, scripts
from .scripts import UserError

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

    def as_saved(self) -> Saved:
        """With the weights as they are now."""
        state = {name: getattr(self.agent, name, self.agent).state_dict() for name in self.saved.state}
        return dataclasses.replace(self.saved, state=state)


def snapshots(folder: Path) -> dict[int, Path]:
    paths = [path for path in folder.glob("snapshots/*.pt") if path.stem.isdigit()]
    return dict(sorted((int(path.stem), path) for path in paths))


def _last_file(folder: Path) -> Path | None:
    return next((folder / name for name in ("checkpoint.pt", "weights.pt") if (folder / name).exists()), None)


def saved_steps(folder: Path) -> dict[int, Path]:
    """Each step that has weights, in order, and their file."""
    steps = snapshots(folder)
    if last := _last_file(folder):
        with _as_damaged(last):
            state = torch.load(last, "cpu", weights_only=True, mmap=True)
        steps[state.get("global_step", scripts.read_config(folder).get("total_timesteps"))] = last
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
            f"{folder} has snapshots that aren't evaluated. Run {scripts.PROGRAM} evaluate --snapshots on it."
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
        if isinstance(error, (SystemExit, *scripts.USER_ERRORS)):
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
    config = scripts.read_config(folder)
    step, path = choose(folder, step)
    with _as_damaged(path), zipfile.ZipFile(path) as archive:
        if archive.testzip():  # torch.load skips the checksums
            raise zipfile.BadZipFile
    script = scripts.find(script) if script else _own_script(folder, config)
    with _running(script):
        module = scripts.load(script)
        if scripts.is_mini(module):
            state = torch.load(path, "cpu", weights_only=True)
        else:
            config = {"rescale_actions": False} | module.read_config(folder)
            state = module.read_checkpoint(folder)
    if env_id and env_id != config["env_id"]:
        config |= {"env_id": env_id, "env_kwargs": {}}
    if env_kwargs:
        if "env_kwargs" not in scripts.fields(module):
            raise UserError(f"{script} has no --env-kwargs. Register the env under an id, and give that.")
        config["env_kwargs"] = config.get("env_kwargs", {}) | env_kwargs
    run = build(Saved(script, script.read_bytes(), config, state, step), device, module)
    _warn_of_edited_modules(module, config, folder)
    return run


def _own_script(folder: Path, config: dict[str, Any]) -> Path:
    script = folder / "script.py"
    if script.exists() and script.stat().st_size:  # a notebook's is empty
        return script.resolve()
    script = scripts.ALGOS / f"{config.get('exp_name')}.py"
    if not script.exists():
        raise UserError(f"{folder} has no script.py. Put the script that trained it there.")
    warnings.warn(f"{folder} has no script.py, so the unedited {script.name} stands in.", stacklevel=2)
    return script


def build(saved: Saved, device: str, module: Any = None) -> OpenRun:
    scripts.require(device)
    with _running(saved.script):
        module = module or scripts.execute(saved.script, saved.source)
        kept = {*scripts.fields(module)} - {*scripts.switches(module), "device", "resume"}
        values = {name: tuple(x) if isinstance(x, list) else x for name, x in saved.config.items() if name in kept}
        args = module.Args(**values, device=device)
        with module.make_env(args) as env, torch.random.fork_rng(devices=[]):
            _require_same_spaces(saved.config, env.metadata.get("spaces", {}))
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
    saved.state = dict.fromkeys(["agent", *parts])  # a checkpoint's replay is of no use here
    return OpenRun(module, args, agent, saved.step, saved)


def _require_same_spaces(before: dict[str, Any], now: dict[str, str]) -> None:
    """Where the run has recorded them. The bounds of observations may move; those of actions set their scale."""
    for name in before.keys() & now.keys():
        ignored = r"Box\([^(]*" if name == "observation_space" else "^"
        if re.sub(ignored, "", before[name]) != re.sub(ignored, "", now[name]):
            change = " ".join(f"{name} was {before[name]} in training, and is now {now[name]}".split())
            raise UserError(f"The env's {change}. Restore it, in the same order.")


def _warn_of_edited_modules(script: Any, config: dict[str, Any], folder: Path) -> None:
    """By the checksum that the run recorded, or else by the file's date."""
    checksums = config.get("modules", {})
    began = (folder / "config.json").stat().st_mtime
    env_module = sys.modules.get(config["env_id"].rpartition(":")[0])
    for module in _users_modules([*vars(script).values(), env_module], {script.__name__}):
        path = Path(module.__file__)
        if module.__name__ in checksums:
            edited = zlib.crc32(path.read_bytes()) != checksums[module.__name__]
        else:
            edited = path.stat().st_mtime > began
        if edited:
            warnings.warn(f"{path} has changed since {folder} trained, so its policy may act otherwise.", stacklevel=4)


def _users_modules(values: list[Any], seen: set[str]) -> Iterator[Any]:
    """The modules behind these values, and behind theirs, that are neither installed nor ours."""
    installed = (sysconfig.get_path("stdlib"), str(scripts.ROOT / "bench"))
    for value in values:
        module = value if isinstance(value, type(sys)) else sys.modules.get(getattr(value, "__module__", None) or "")
        file = vars(module).get("__file__") if module else None
        if not module or not file or module.__name__ in seen or "-packages" in file or file.startswith(installed):
            continue
        seen.add(module.__name__)
        if Path(file).is_file():
            yield module
            yield from _users_modules(list(vars(module).values()), seen)
