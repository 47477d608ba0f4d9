"""Refuse early what this install or this machine can't do."""

import importlib.util

from .errors import UserError

_EXTRAS = {"matplotlib": "bench", "scipy": "bench", "submitit": "slurm", "imageio": "video", "mujoco": "mujoco"}
_EXTRAS |= dict.fromkeys(("onnx", "onnxscript", "onnxruntime"), "export") | {"ale_py": "atari"}
_EXTRAS["mujoco_playground"] = "playground"
_EXTRAS |= dict.fromkeys(("stable_baselines3", "sb3_contrib", "sbx", "rsl_rl", "jax"), "peers") | {"rltools": "rltools"}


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
