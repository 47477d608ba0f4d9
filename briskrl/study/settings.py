"""What makes two runs comparable: their code and their settings."""

import ast
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

from ..runs import legacy
from ..runs.switches import LESSER_SWITCHES, MODES

_NOT_SETTINGS = {*MODES, *LESSER_SWITCHES, *legacy.RETIRED_FLAGS, "env_id", "seed", "device", "num_threads", "gpu"}
_NOT_SETTINGS |= {"run_dir", "resume", "log_every", "save_every", "eval_every", "track", "exp_name", "format"}
_NOT_SETTINGS |= {"observation_space", "action_space", "modules", "versions", "launches"}


def settings(config: dict[str, Any]) -> dict[str, Any]:
    """Every flag that may change a result, a user's own included, as JSON would give it back."""
    names = [name for name in sorted(config) if name not in _NOT_SETTINGS and not name.startswith("wandb_")]
    names = [name for name in names if name != "patched" or config[name]]
    return json.loads(json.dumps({name: config[name] for name in names}, default=str, skipkeys=True))


def switches(config: dict[str, Any]) -> dict[str, bool]:
    """The lesser ones. They tell runs apart only where those differ in them."""
    return {name: config[name] for name in LESSER_SWITCHES if name in config}


def mode(config: dict[str, Any]) -> str:
    """The main switches as they would be typed, and any that --baseline hasn't turned off."""
    names = [*MODES, *LESSER_SWITCHES] if config["baseline"] else MODES
    words = [name for name in names if config.get(name)]
    if "cuda" in config["device"] and "compile" in words and not {"baseline", "cudagraphs"} & {*words}:
        words.insert(1, "no_cudagraphs")
    return config.get("mode") or "+".join(words) or "eager"


def fingerprint(*scripts: Path) -> str:
    """Comments and layout don't count."""
    trees = [_bare(script.read_bytes()) for script in scripts]
    return hashlib.sha256("".join(dict.fromkeys(trees)).encode()).hexdigest()[:7]


def same_code(script: Path, source: bytes) -> bool:
    return _bare(script.read_bytes()) == _bare(source)


@functools.cache
def _bare(source: bytes) -> str:
    return ast.unparse(ast.parse(source))


def code(folder: Path) -> str | None:
    """The fingerprint of all the scripts that have trained this run."""
    scripts = [*sorted(folder.glob("script-until-*.py")), *folder.glob("script.py")]
    return fingerprint(*scripts) if scripts else None
