"""Find and load training scripts, ours or a user's copy, and the runs that they have saved."""

import dataclasses
import importlib.util
import itertools
import json
import os
import re
import sys
import warnings
import zipfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent  # the checkout, or the installed package
ALGOS = ROOT / "algos" if (ROOT / "algos").is_dir() else ROOT
PROGRAM = "./benchmark.sh" if __package__ == "bench" else "briskrl"
CORE = ("sac", "td3", "dqn", "ppo")
FOOT = "# ======== The algorithm ends here."  # where the code shared by all full scripts begins
COUNTER = itertools.count()
_EXTRAS = {"matplotlib": "bench", "scipy": "bench", "submitit": "slurm", "imageio": "video", "mujoco": "mujoco"}
_EXTRAS |= dict.fromkeys(("onnx", "onnxscript", "onnxruntime"), "export") | {"ale_py": "atari"}
_EXTRAS |= dict.fromkeys(("stable_baselines3", "sb3_contrib", "sbx"), "peers")


class UserError(Exception):
    """A cause and its mend, shown without a traceback."""


USER_ERRORS: list[type[Exception]] = [UserError]  # and that of each script loaded


def need(user: str, *modules: str) -> None:
    for module in modules:
        if not importlib.util.find_spec(module):
            extra = _EXTRAS[module]
            raise UserError(
                f"{user} needs {module}. Run pip install 'briskrl[{extra}]', or '.[{extra}]' in a checkout."
            )


def require(device: str) -> None:
    import torch

    try:
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"Can't use --device {device}. Use --device cpu, or a torch built for that device.") from error


def find(script: str | Path) -> Path:
    """A path, or a short name such as `sac` or `sac_mini`."""
    for path in (Path(script), ALGOS / f"{script}_fast.py", ALGOS / f"{script}.py", ALGOS / script):
        if path.is_file():
            return path.resolve()
    raise UserError(f"No script {script}. Give a path, or a name such as sac_mini, {', '.join(CORE)}.")


def load(script: str | Path) -> Any:
    """Import a fresh copy of the script, which the caller may patch freely."""
    path = find(script)
    spec = importlib.util.spec_from_file_location(f"{path.stem.replace('.', '_')}_{next(COUNTER)}", path)
    if spec is None or spec.loader is None:
        raise UserError(f"{path} is not a Python file. Give a training script.")
    sys.path += [folder for folder in (str(path.parent), os.getcwd()) if folder not in sys.path]  # the user's modules
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # no __pycache__ in run folders
    if hasattr(module, "UserError"):
        USER_ERRORS.append(module.UserError)
    return module


def is_mini(module: Any) -> bool:
    return not hasattr(module, "Run")


def fields(module: Any) -> list[str]:
    if not hasattr(module, "Args") or not hasattr(module, "train"):
        raise UserError(f"{module.__file__} has no Args or no train. Give a copy of one of our scripts.")
    return list(module.Args.__dataclass_fields__)


def algorithm(module: Any) -> str:
    """The name of the script that this one was copied from, by its flags."""
    marks = {"lstm_size": "ppo_lstm", "num_steps": "ppo", "start_e": "dqn", "policy_noise": "td3"}
    name = next((name for mark, name in marks.items() if mark in fields(module)), "sac")
    return f"{name}_atari" if "frame_stack" in fields(module) else name


def flags_for(module: Any, **values: Any) -> list[str]:
    """Flags for those of the values that this script has a field for."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if name in fields(module)]


def parse_args(module: Any, flags: list[str]) -> Any:
    if hasattr(module, "parse_args"):
        return module.parse_args(flags)
    import tyro

    flags = [re.sub(r"(?<![^=])[\d.]+e\d+$", lambda n: f"{float(n[0]):.0f}", word) for word in flags]  # as a mini does
    return tyro.cli(module.Args, args=flags, prog=module.__file__, config=(tyro.conf.DisallowNone,))


def parse(module: Any, flags: list[str]) -> Any:
    """The script's Args, with any defaults that follow the env filled in."""
    args = parse_args(module, flags)
    return module.with_defaults(args) if hasattr(module, "with_defaults") else args


def switches(module: Any) -> list[str]:
    """The names of the script's speed switches, a user's own included."""
    names = fields(module)
    return names[names.index("baseline") + 1 : names.index("device")]


def eager_switches(module: Any, device: str) -> list[str]:
    """The switches that do something on this device without a graph."""
    idle = {"compile", "cudagraphs", "few_guards", "fuse_thin"} | (set() if device == "cpu" else {"numpy_policy"})
    idle |= {"fused_adam"} if hasattr(module, "Optimizer") else set()
    idle |= set() if is_mini(module) or module.has_onednn(device) else {"onednn"}
    return [name for name in switches(module) if name not in idle]


def mode_flags(mode: str) -> list[str]:
    """baseline+lerp to --baseline --lerp."""
    return [f"--{word.replace('_', '-')}" for word in mode.split("+") if word != "eager"]


@dataclasses.dataclass
class OpenRun:
    module: Any
    args: Any
    agent: Any  # in eval mode, with its normalisers
    step: int


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return config | {"env_id": config["env_id"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder} is no run: it has no readable config.json. Give a run's own folder.") from error


def open_run(folder: str | Path, device: str = "cpu", script: str | Path | None = None) -> OpenRun:
    """A run of any script. This executes the folder's script.py, unless another `script` is named."""
    import torch

    config = read_config(folder := Path(folder))
    path = next((folder / name for name in ("checkpoint.pt", "weights.pt") if (folder / name).exists()), None)
    if path is None:
        raise UserError(f"{folder} has no checkpoint.pt or weights.pt. Give a run that has saved; a mini saves last.")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile
    except (zipfile.BadZipFile, OSError) as error:
        raise UserError(f"{path} is cut off or damaged. Restore it from a copy.") from error
    if not script and not (folder / "script.py").exists():
        script = ALGOS / f"{config.get('exp_name')}.py"
        if not script.exists():
            raise UserError(f"{folder} has no script.py. Put the script that trained it there.")
        warnings.warn(f"{folder} has no script.py, so the unedited {script.name} stands in.", stacklevel=2)
    module = load(script or folder / "script.py")
    if is_mini(module):
        state = torch.load(path, map_location="cpu", weights_only=True)
    else:
        config, state = {"rescale_actions": False} | module.read_config(folder), module.read_checkpoint(folder)
    kept = {*fields(module)} - {*switches(module), "device", "resume"}
    values = {name: tuple(x) if isinstance(x, list) else x for name, x in config.items() if name in kept}
    args = module.Args(**values, device=device)
    require(device)
    with module.make_env(args) as env, torch.random.fork_rng(devices=[]):
        agent = module.Agent(args, env.observation_space, env.action_space).to(device).eval()
    try:
        agent.load_state_dict(state["agent"])
    except RuntimeError as error:
        raise UserError(f"{path} doesn't fit the Agent in {module.__file__}: {' '.join(str(error).split())}") from error
    for name in state.keys() & vars(agent).keys():  # the normalisers
        part = getattr(agent, name)
        if hasattr(part, "load_state_dict"):
            part.load_state_dict(state[name])
        else:
            vars(part).update({key: x.numpy() if torch.is_tensor(x) else x for key, x in state[name].items()})
    return OpenRun(module, args, agent, state.get("global_step", args.total_timesteps))
