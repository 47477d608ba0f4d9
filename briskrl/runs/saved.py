"""Open a saved run at one of its steps, and notice what has changed around it since it trained."""

import contextlib
import copy
import dataclasses
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..common import arguments, extras, loading
from ..common.errors import USER_ERRORS, UserError
from . import env_state, legacy, logs, modules, restore

Step = int | str | None  # a saved step, "best", or None for the last
_GIVE_A_COPY = "Make that edit in a copy of the script, and give it as --script."
# What only training uses, so that replacing it leaves the policy to its weights.
_TRAINING = "Run|Log|Folder|Stop|Replay|Rollout|Optimizer|CudaGraph|Tally|InTurn|InThreads|Agent.update|train|learn|gae"
_TRAINING += "|polyak|annealed_rate|speed_up|inductor|open_envs|set_up|say|play|play_episode|parse_args"


@dataclasses.dataclass
class Saved:
    """All that building the agent takes, as plain data that pickles."""

    script: Path
    source: bytes
    config: dict[str, Any]
    state: dict[str, Any]  # the agent's, each normaliser's, and the envs'
    step: int


class OpenRun:
    """A run's script and flags. Its agent is built for the first env that is made: some simulators allow only one."""

    agent: Any = None  # in eval mode, with its normalisers

    def __init__(self, saved: Saved, device: str, module: Any = None) -> None:
        extras.require(device)
        self.saved = saved
        self.step = saved.step
        with _running(saved.script):
            self.module = module or loading.execute(saved.script, saved.source)
            self.script = legacy.describe(self.module)
            self.converts = saved.config.get("format") != logs.FORMAT and not isinstance(self.script, legacy.Earlier)
            dropped = {*self.script.switches, "device", "resume"}
            values = restore.values(self.module, {name: x for name, x in saved.config.items() if name not in dropped})
            self.args = self.module.Args(**values, device=device)

    def make_env(self, num_envs: int = 1) -> Any:
        """The env as the agent sees it. `num_envs` is for a vector script."""
        args = copy.copy(self.args)  # the checks of training's flags don't apply
        if self.script.batched:
            args.num_envs = num_envs
        with _running(self.saved.script):
            env = self.script.make_env(args)
            if self.agent is None:
                self.spaces = self.script.spaces(env)
                recorded = legacy.spaces(self.saved.config) if self.converts else self.saved.config
                _require_same_spaces(recorded, self.spaces)
                with torch.random.fork_rng(devices=[]):
                    agent = self.module.Agent(self.args, env.observation_space, env.action_space)
                self.agent = self._restored(agent.to(args.device).eval())
        return env

    def give_state(self, env: Any, num_envs: int = 1) -> bool:
        """To an env from `make_env`, the state that training's had. False if that fits only as many envs."""
        if not env_state.keys(self.saved.state):
            return True
        layers = self.script.stateful(env)
        if layers:
            env.reset(seed=0)  # its state may not exist before
        trained = getattr(self.args, "num_envs", 1)
        return env_state.load(layers, self.saved.state, trained, num_envs, self.script.batched)

    def _restored(self, agent: Any) -> Any:
        state = self.saved.state
        built = " ".join(type(layer).__name__ for layer in agent.modules())
        for trained, now in itertools.zip_longest(state.get("layer_types", built).split(), built.split()):
            if trained != now:
                cause = f"{self.saved.script} acts otherwise than the run did, with a {now} for its {trained}"
                raise UserError(f"{cause}. {_GIVE_A_COPY}")
        try:
            agent.load_state_dict(legacy.weights(state["agent"], agent) if self.converts else state["agent"])
        except RuntimeError as error:
            cause = " ".join(str(error).split())
            raise UserError(f"The weights don't fit the Agent in {self.saved.script}: {cause}") from error
        parts = state.keys() & vars(agent).keys()  # the normalisers
        for name in parts:
            part = getattr(agent, name)
            if hasattr(part, "load_state_dict"):
                part.load_state_dict(copy.deepcopy(state[name]))
            else:
                vars(part).update(
                    {key: x.numpy().copy() if torch.is_tensor(x) else x for key, x in state[name].items()}
                )
        norm = self.script.normalizer(agent)
        if norm and not isinstance(norm, torch.nn.Module) and all(getattr(agent, name) is not norm for name in parts):
            raise UserError(f"The normaliser wasn't saved under its name in {self.saved.script}'s Agent. Use one name.")
        self.saved.state = {name: x for name, x in state.items() if name in ("agent", *env_state.keys(state), *parts)}
        return agent

    def as_saved(self) -> Saved:
        """With the weights as they are now."""
        if self.agent is None:
            return self.saved
        names = self.saved.state.keys() - env_state.keys(self.saved.state)
        state = {name: getattr(self.agent, name, self.agent).state_dict() for name in names}
        return dataclasses.replace(self.saved, state=self.saved.state | state)


def snapshots(folder: Path) -> dict[int, Path]:
    """Those that are whole."""
    paths = [path for path in folder.glob("snapshots/*.pt") if path.stem.isdigit() and zipfile.is_zipfile(path)]
    return dict(sorted((int(path.stem), path) for path in paths))


def _last_file(folder: Path) -> Path | None:
    return next((folder / name for name in ("weights.pt", "checkpoint.pt") if (folder / name).exists()), None)


def saved_steps(folder: Path) -> dict[int, Path]:
    """Each step that has weights, in order, and their file."""
    steps = snapshots(folder)
    last = _last_file(folder)
    if last and steps and not zipfile.is_zipfile(last):
        warnings.warn(f"{last} is cut off, so the latest snapshot, {max(steps)}, is the last step.", stacklevel=2)
    elif last:
        with _as_damaged(last):
            steps[logs.saved_step(last, logs.read_config(folder).get("total_timesteps"))] = last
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
        raise UserError(f"{folder} has only its last weights. To keep more, train with --save-every.")
    rows = logs.evaluations(folder, "eval/return_mean")
    if not rows.keys() >= set(steps):
        raise UserError(f"{folder} has snapshots that aren't evaluated. Run briskrl evaluate --snapshots on it.")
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
    config = legacy.flags(logs.read_config(folder))
    step, path = choose(folder, step)
    with _as_damaged(path), zipfile.ZipFile(path) as archive:
        if archive.testzip():  # torch.load skips the checksums
            raise zipfile.BadZipFile
    script = loading.find(script if Path(script).exists() else legacy.script_name(str(script))) if script else None
    if not script:
        refuse_patched(folder, config)
    script = script or _own_script(folder, config)
    with _running(script):
        module = loading.load(script)
        state = legacy.describe(module).read(path)
    if env_id and env_id != config["env_id"]:
        config |= {"env_id": env_id, "env_kwargs": {}, "eval_env_kwargs": {}}
    if env_kwargs:
        if "env_kwargs" not in arguments.fields(module):
            raise UserError(f"{script} has no --env-kwargs. Register the env under an id, and give that.")
        config["env_kwargs"] = config.get("env_kwargs", {}) | env_kwargs
    if (env_id or env_kwargs) and (dropped := env_state.keys(state)):
        state = {name: x for name, x in state.items() if name not in dropped}
        warnings.warn("These envs start as their kwargs say, without the state that training's had.", stacklevel=3)
    run = OpenRun(Saved(script, script.read_bytes(), config, state, step), device, module)
    for path in modules.edited(folder, config):
        warnings.warn(f"{path} has changed since {folder} trained, so its policy may act otherwise.", stacklevel=3)
    return run


def patched(config: dict[str, Any]) -> list[str]:
    """What a program had replaced in the script when it trained, as far as the policy may depend on it."""
    return [name for name in config.get("patched", []) if not re.match(rf"({_TRAINING})(\.|$)", name)]


def refuse_patched(folder: Path, config: dict[str, Any]) -> None:
    if names := patched(config):
        raise UserError(f"{folder} trained with another {names[0]} than its script.py has. {_GIVE_A_COPY}")


def _own_script(folder: Path, config: dict[str, Any]) -> Path:
    script = folder / "script.py"
    if script.exists() and script.stat().st_size:  # a notebook's is empty
        return script.resolve()
    script = loading.ALGOS / f"{legacy.script_name(config.get('exp_name', ''))}.py"
    if not script.exists():
        raise UserError(f"{folder} has no script.py. Put the script that trained it there, or use `convert`.")
    warnings.warn(f"{folder} has no script.py, so the unedited {script.name} stands in.", stacklevel=2)
    return script


def _require_same_spaces(before: dict[str, Any], now: dict[str, str]) -> None:
    """Where the run has recorded them. Float widths and observations' bounds may move, but actions' set a scale."""
    for name in before.keys() & now.keys():
        ignored = r"float\d+" + r"|Box\([^(]*" * (name == "observation_space")
        if re.sub(ignored, "", before[name]) != re.sub(ignored, "", now[name]):
            change = " ".join(f"{name} was {before[name]} in training, and is now {now[name]}".split())
            raise UserError(f"The env's {change}. Restore it, in the same order.")
