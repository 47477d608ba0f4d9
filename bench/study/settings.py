"""What makes two runs comparable: their code and their settings."""

import ast
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

from .. import legacy

SWITCHES = ("lerp", "batched_values", "fused_adam", "lean_envs", "keep_heap", "channels_last", "onednn", "fuse_thin")
SWITCHES += ("numpy_policy", "few_guards", "baseline", "compile", "cudagraphs")  # type: ignore[assignment]
NOT_SETTINGS = {*SWITCHES, "env_id", "seed", "device", "num_threads", "async_envs", "run_dir", "resume", "log_every"}
NOT_SETTINGS |= {"save_every", "eval_every", "capture_video", "track", "exp_name", "mode", "run_name", "wandb_id"}
NOT_SETTINGS |= {"wandb_project_name", "wandb_entity", "wandb_group", "torch_version", "gymnasium_version"}
NOT_SETTINGS |= {"numpy_version", "env_kwargs_typed", "observation_space", "action_space", "modules", "wandb_run"}


def settings(config: dict[str, Any]) -> dict[str, Any]:
    """Every flag that may change a result, a user's own included, as JSON would give it back."""
    found = {name: config[name] for name in sorted(config) if name not in NOT_SETTINGS}
    found = json.loads(json.dumps(found, default=repr, skipkeys=True))
    typed = config.get("env_kwargs_typed") or repr(config.get("env_kwargs"))
    if typed != repr(found.get("env_kwargs")) and ("(" in typed or "env_kwargs_typed" not in config):
        found["env_kwargs"] = typed  # JSON has no tuples
    return found


def mode(config: dict[str, Any]) -> str:
    """The switches as they would be typed. A mini doesn't record it."""
    words = [name for name in ("baseline", "compile", "cudagraphs") if config.get(name)]
    defaults = dict.fromkeys(("lerp", "batched_values"), not config["baseline"])
    if "num_critics" in config and not legacy.batches_critics_by_default(config):
        defaults["batched_values"] &= config["compile"] and config["device"] != "cpu"
    for name, default in defaults.items():
        if config.get(name, default) != default:
            words.append(f"no_{name}" if default else name)
    return config.get("mode") or "+".join(words) or "eager"


def fingerprint(*scripts: Path) -> str:
    """Comments and layout don't count."""
    trees = [_bare(script.read_bytes()) for script in scripts]
    return hashlib.sha256("".join(dict.fromkeys(trees)).encode()).hexdigest()[:7]


@functools.cache
def _bare(source: bytes) -> str:
    return ast.unparse(ast.parse(source))


def code(folder: Path) -> str | None:
    """The fingerprint of all the scripts that have trained this run."""
    scripts = [*sorted(folder.glob("script-until-*.py")), *folder.glob("script.py")]
    return fingerprint(*scripts) if scripts else None
