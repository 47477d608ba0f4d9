"""Compare a planned run with what its folder already holds."""

import shlex
from pathlib import Path
from typing import Any

from ..common import files
from ..common.errors import UserError
from ..runs import logs, modules
from . import settings
from .task import Task


def reconcile(task: Task, config: dict[str, Any]) -> None:
    """Refuse a folder that holds another run's results, and mark one that holds this run's as finished."""
    marker, mend = task.folder / "finished", "Choose another --out."
    task.require_free()
    if not (task.folder / "config.json").exists():
        return
    if settings.code(task.folder) not in (None, settings.fingerprint(Path(task.command[0]))):
        mend = f"To add to these runs, give {task.folder / 'script.py'} as the script. Or choose another --out."
        raise UserError(f"{task.folder} was trained by another version of {task.command[0]}. {mend}")
    for path in modules.edited(task.folder, logs.read_config(task.folder)):
        raise UserError(f"{task.folder} was trained with another version of {path}. {mend}")
    if compare_settings(task, config, mend):
        marker.unlink(missing_ok=True)
    elif marker.exists():
        files.write(marker, shlex.join(task.command))


def compare_settings(task: Task, config: dict[str, Any], mend: str) -> bool:
    """Whether the run is to go on to another length: the one change that a resume can make."""
    saved = logs.read_config(task.folder)
    old, new = settings.settings(saved), settings.settings(config)
    same_kind = saved["device"].split(":")[0] == config["device"].split(":")[0]  # --cudagraphs follows the device
    for name in ["env_id", "seed", "baseline", "compile"] + ["cudagraphs"] * same_kind:
        old[name], new[name] = saved[name], config[name]
    total, last_row = new["total_timesteps"] or 0, task.logged_step
    longer = total != old["total_timesteps"] and total > min(last_row, old["total_timesteps"])
    if longer and not any(word.replace("_", "-").startswith("--total-timesteps") for word in task.command):
        task.command.append(f"--total-timesteps={total}")  # or the resume would keep the old one
    for name in old.keys() & new.keys() - ({"total_timesteps"} if longer else set()):
        if old[name] != new[name]:
            raise UserError(f"{task.folder} has {name} {old[name]}, and this sweep {new[name]}. {mend}")
    return longer
