"""Copy a run for one of today's scripts to open, resume or start from. The original stays as it is.

It is for a run without its script.py, as from a notebook, and for --init-from on a run of an earlier release.
Only the weights carry over: if the run's script was edited, make that edit again and give the copy as --script.
"""

import dataclasses
import json
import shutil
import tempfile
from pathlib import Path

import torch
import tyro

from ..common import loading
from ..common.errors import UserError
from . import legacy, logs, saved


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


def main(options: Options) -> None:
    if options.out.exists():
        raise UserError(f"{options.out} exists. Name a new folder.")
    script = loading.find(options.script or legacy.algorithm(logs.read_config(options.run)))
    try:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=options.out.parent) as scratch:
            draft = Path(scratch, "run")
            draft.mkdir()
            _copy(options.run, script, draft)
            draft.rename(options.out)
    except OSError as error:
        raise UserError(f"Can't write {options.out} ({error}). Mend that, and run this again.") from error
    print(f"Wrote {options.out}, for {script.name}.")
