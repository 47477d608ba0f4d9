"""Find and load training scripts, ours or a user's copy, and read their flags."""

import importlib.util
import itertools
import json
import os
import sys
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
_EXTRAS |= dict.fromkeys(("stable_baselines3", "sb3_contrib", "sbx"), "peers") | {"rltools": "rltools"}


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
    return execute(path, path.read_bytes())


def execute(path: Path, source: bytes) -> Any:
    spec = importlib.util.spec_from_file_location(f"{path.stem.replace('.', '_')}_{next(COUNTER)}", path)
    if spec is None or spec.loader is None:
        raise UserError(f"{path} is not a Python file. Give a training script.")
    sys.path += [folder for folder in (str(path.parent), os.getcwd()) if folder not in sys.path]  # the user's modules
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(source, path, "exec"), vars(module))  # no __pycache__ in run folders
    if hasattr(module, "UserError"):
        USER_ERRORS.append(module.UserError)
    return module


def is_mini(module: Any) -> bool:
    return not hasattr(module, "Run")


def fields(module: Any) -> list[str]:
    if not hasattr(module, "Args") or not hasattr(module, "train"):
        raise UserError(f"{module.__file__} is cut off, or has no Args or no train. Give a copy of one of our scripts.")
    return list(module.Args.__dataclass_fields__)


def algorithm(module: Any) -> str:
    """The name of the script that this one was copied from, by its flags."""
    marks = {"lstm_size": "ppo_lstm", "num_steps": "ppo", "start_e": "dqn", "policy_noise": "td3"}
    name = next((name for mark, name in marks.items() if mark in fields(module)), "sac")
    return f"{name}_atari" if "frame_stack" in fields(module) else name


def flags_for(module: Any, **values: Any) -> list[str]:
    """Flags for those of the values that this script has a field for."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if name in fields(module)]


def spelled(values: dict[str, Any]) -> list[str]:
    """Flags in the spelling that scripts of both sizes read."""
    words = []
    for name, value in values.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        else:
            words.append(f"--{name}={value}")
    return words


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parse_args(module: Any, flags: list[str]) -> Any:
    if hasattr(module, "parse_args"):
        return module.parse_args(flags)
    parser = load("dqn_mini")  # a copy that has no parser of its own borrows one
    parser.Args = module.Args
    return parser.parse_args(flags)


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


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return config | {"env_id": config["env_id"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder} is no run: it has no readable config.json. Give a run's own folder.") from error


def __getattr__(name: str) -> Any:
    """open_run and OpenRun live in runs.py, and go by this module's name too."""
    if name in ("open_run", "OpenRun"):
        return getattr(importlib.import_module(".runs", __package__), name)
    raise AttributeError(name)
