"""Copy a run for one of today's scripts to open, resume or start from. The original stays as it is.

It is for a run without its script.py, as from a notebook, and for --init-from on a run of an earlier release.
Only the weights carry over: if the run's script was edited, make that edit again and give the copy as --script.
"""

import dataclasses
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import tyro

from ..common import loading
from ..common.errors import UserError
from ..runs import legacy, logs, saved
from . import playing, values
from .policy import Policy


@dataclasses.dataclass
class Options:
    run: tyro.conf.Positional[Path]
    out: tyro.conf.Positional[Path]  # a new folder
    script: str | None = None  # ours for the run's algorithm by default


def _copy(folder: Path, script: Path, draft: Path) -> None:
    for name in ("metrics.jsonl", logs.EVALUATIONS, logs.LABEL):
        if (folder / name).exists():
            shutil.copyfile(folder / name, draft / name)
    shutil.copyfile(script, draft / "script.py")
    steps = saved.saved_steps(folder)
    checkpoint = folder / "checkpoint.pt"
    for step, path in steps.items():
        run = saved.open_run(folder, script=script, step=step)
        run.make_env(getattr(run.args, "num_envs", 1)).close()
        path = checkpoint if step == max(steps) and checkpoint.exists() else path
        state = legacy.as_today(run, path)
        weights = {name: x for name, x in state.items() if name != "replay"}
        if path.name == "checkpoint.pt":
            torch.save(state, draft / path.name)
        if step in saved.snapshots(folder):
            (draft / "snapshots").mkdir(exist_ok=True)
            torch.save(weights, draft / f"snapshots/{step}.pt")
    torch.save(weights, draft / "weights.pt")
    kept = {name: x for name, x in run.saved.config.items() if name in ("modules", "wandb_id", "wandb_run")}
    run.args.save_every *= bool(saved.snapshots(folder))  # it once timed the checkpoints
    config = vars(run.args) | run.spaces | kept | {"format": logs.FORMAT, "exp_name": run.args.exp_name or script.stem}
    (draft / "config.json").write_text(json.dumps(config, indent=1, default=str))


def _require_same_policy(folder: Path, copy: Path, script: Path) -> None:
    """In what it does and, since a changed network may still make the same choice, in what it values."""
    own = folder / "script.py"
    if not own.exists() or own.read_bytes() in (b"", script.read_bytes()):
        return
    old, new = Policy(folder), Policy(copy)
    new.gave_env = True
    discrete = not hasattr(old.action_space, "low")
    names = [name for name in values.offered(old.run, old.outer.action_space) if discrete and name != "value"]
    for first, obs, action in playing.steps(old, 100):
        if first:
            new.reset()
        pairs = [(new(obs), action), *[(getattr(new, name)(obs), getattr(old, name)(obs)) for name in names]]
        if not all(np.allclose(ours, theirs, rtol=1e-3, atol=1e-4) for ours, theirs in pairs):
            raise UserError(
                f"{script.name} acts otherwise than {own}. Make that edit in a copy, and give it as --script."
            )


def main(options: Options) -> None:
    if options.out.exists():
        raise UserError(f"{options.out} exists. Name a new folder.")
    config = logs.read_config(options.run)
    if not options.script:
        saved.refuse_patched(options.run, config)
    script = loading.find(options.script or legacy.algorithm(config))
    try:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=options.out.parent) as scratch:
            draft = Path(scratch, "run")
            draft.mkdir()
            _copy(options.run, script, draft)
            if not saved.patched(config):  # or its own script is no measure
                _require_same_policy(options.run, draft, script)
            draft.rename(options.out)
    except OSError as error:
        raise UserError(f"Can't write {options.out} ({error}). Mend that, and run this again.") from error
    print(f"Wrote {options.out}, for {script.name}.")
