"""Send a run's kept evaluations to wandb."""

import json
from pathlib import Path

from ..common import files
from ..common.errors import UserError
from ..runs import logs


def send_evaluations(folder: Path, metric: str) -> None:
    """As a wandb run of their own, in the training run's group. What was sent before isn't sent again."""
    import wandb

    record = folder / "wandb" / "evaluations-sent.json"
    sent = json.loads(record.read_text()) if record.exists() else {"id": None, "rows": []}
    rows = [row for _, row in sorted(logs.evaluations(folder, metric).items()) if row not in sent["rows"]]
    if not rows:
        return
    config = logs.read_config(folder)
    if "wandb_run" not in config:
        raise UserError(f"{folder} records no wandb group. Train with --track, or drop --track here.")
    project, group, name = config["wandb_run"]
    where = {"project": project, "entity": config.get("wandb_entity"), "group": group, "job_type": logs.label(folder)}
    if (folder / logs.TAGS).exists():
        where["tags"] = (folder / logs.TAGS).read_text("utf-8").split(",")
    try:
        run = wandb.init(
            **where, name=f"{name}__eval", config=config, id=sent["id"], resume="allow", reinit="create_new", dir=folder
        )
    except wandb.Error as error:
        raise UserError(f"wandb can't start ({error}). Run wandb login, or set WANDB_MODE=offline.") from error
    with run:
        run.define_metric("*", step_metric=logs.STEP)
        for row in rows:
            run.log({key: value for key, value in row.items() if "/" in key or key == logs.STEP})
    files.write(record, json.dumps({"id": run.id, "rows": sent["rows"] + rows}))
