"""Train, evaluate and report all that a study's file lists. Run it again, and it does only what is missing."""

import contextlib
import dataclasses
import importlib
import io
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import msgspec
import tyro

from ..common import arguments, loading
from ..common.errors import USER_ERRORS, UserError
from ..policy import evaluate
from ..runs import legacy
from . import report, study_file, sweep
from .results import GREEDY, RETURN
from .study_file import Env, Method, Study
from .task import Task

_OWNED = {"seed": "seeds", "env_id": "envs", "device": "--device", "run_dir": "--out", "track": "--track"}


@dataclasses.dataclass
class Options(sweep.Machine):
    file: tyro.conf.Positional[Path]  # the study, in TOML
    out: Path | None = None  # runs/NAME by default, after the file; the report goes to OUT/report
    dry_run: bool = False  # check the file, and list the runs


@contextlib.contextmanager
def _at(place: str) -> Iterator[None]:
    """Any refusal, the script's parser's too, as one line that begins with its place in the file."""
    said = io.StringIO()
    try:
        with contextlib.redirect_stderr(said), contextlib.redirect_stdout(said):
            yield
    except (Exception, SystemExit) as error:
        if not isinstance(error, (SystemExit, *USER_ERRORS)):
            raise
        text = said.getvalue().split("For full helptext")[0] if str(error).isdigit() else str(error)
        cause = " ".join(re.sub(r"\x1b\[.*?m|[\u2500-\u257f]", " ", text).split())
        raise UserError(f"{place}: {cause}") from None


def _flags(table: dict[str, Any], module: Any, place: str) -> dict[str, Any]:
    """By their fields' names, each checked against the script."""
    fields = arguments.fields(module)
    found = study_file.by_name(table, place)
    for name, value in found.items():
        if name in _OWNED:
            raise UserError(f"{place} sets {name}, which the study owns. Use {_OWNED[name]}.")
        if name not in fields:
            hint = study_file.suggestion(name, fields)
            raise UserError(f"{place}: {Path(module.__file__).name} has no flag {name}. {hint}")
        is_switch = "bool" in str(module.Args.__dataclass_fields__[name].type)
        if is_switch and not all(isinstance(x, bool) for x in (value if isinstance(value, list) else [value])):
            raise UserError(
                f"{place}, {name} is {json.dumps(value, default=str)}. Write true or false, without quotes."
            )
    return found


def _plain(value: Any) -> Any:
    """As arguments.spelled takes it."""
    return json.dumps(value) if isinstance(value, dict) else value


def _axis(name: str, values: Any, place: str) -> str:
    """As --grid takes it."""
    if not isinstance(values, list) or not values:
        raise UserError(f"{place}, {name} is {values!r}. Write a list of values.")
    return f"{name}=" + ", ".join(x if isinstance(x, str) else json.dumps(x, default=str) for x in values)


def _tasks(study: Study, method: Method, env: Env, shared: sweep.Options, file: Path) -> list[Task]:
    """A method's flags replace its env's, which replace the study's, which replace the tuned ones."""
    place = f"{file}, method {method.label!r}"
    beside = file.parent / method.script
    with _at(place):
        script = loading.find(beside if beside.is_file() else legacy.script_name(method.script))
        module = loading.load(script)
    flags = _flags(study.flags, module, f"{file}, flags")
    flags |= _flags(env.flags, module, f"{file}, env {env.id!r}, flags")
    own = _flags(method.flags, module, f"{place}, flags")
    grid = _flags(method.grid, module, f"{place}, grid")
    flags = {name: value for name, value in flags.items() if name not in grid} | own
    options = dataclasses.replace(
        shared,
        scripts=(str(script),),
        envs=(env.id,),
        modes=(method.mode or study.mode,),
        grid=(tuple(_axis(name, values, f"{place}, grid") for name, values in grid.items()),),
        tuned=env.tuned,
        label=method.label,
    )
    with _at(f"{place}, on {env.id!r}"):
        return sweep.plan(options, arguments.spelled({name: _plain(value) for name, value in flags.items()}))


def _require_env(env: Env, file: Path) -> None:
    module, _, name = env.id.rpartition(":")
    with _at(f"{file}, env {env.id!r}"):
        try:
            if module:
                importlib.import_module(module)
            if not name.startswith("ALE/") and "NoFrameskip" not in name:  # the Atari scripts import those late
                gym.spec(name)
        except (ImportError, gym.error.Error) as error:
            raise UserError(str(error)) from error


def plan(study: Study, shared: sweep.Options, file: Path) -> list[Task]:
    ids = [env.id for env in study.envs]
    lists: dict[str, list] = {"envs": ids, "seeds": study.seeds, "labels": [method.label for method in study.methods]}
    for kind, names in lists.items():
        if len({*names}) < len(names) or "" in names:
            raise UserError(f"{file} has an empty or repeated entry among its {kind}. Give each once.")
    tasks = []
    for method in study.methods:
        for id in set(method.envs or []) - {*ids}:
            raise UserError(f"{file}, method {method.label!r}: no env {id}. {study_file.suggestion(id, ids)}")
        for env in study.envs:
            if env.id in (method.envs or ids):
                tasks += _tasks(study, method, env, shared, file)
    for env in study.envs:  # now that the scripts have registered theirs
        _require_env(env, file)
    if len(tasks) > sweep.MOST_RUNS:
        raise UserError(f"{file} has over {sweep.MOST_RUNS:,} runs. Split it.")
    return sorted(tasks, key=lambda task: study.seeds.index(int(task.folder.name.removeprefix("seed-"))))


def _require_metric(metric: str, tasks: list[Task], place: str) -> None:
    """A name that no script's text holds can't be logged. Those from an env's `info` are the env's to choose."""
    sources = b"".join({task.source for task in tasks}).decode(errors="replace")
    groups = {"eval", "charts", "losses", *re.findall(r"[\"'](\w+)/", sources)}
    group, _, name = metric.partition("/")
    if "info" in metric.split("/") or group.startswith("eval-"):
        return
    words = {*re.findall(r"\w+", sources), "ever_success_rate", "played"}
    if group not in groups or not (name in words or re.fullmatch(r"qf\d+_(values|loss)", name)):
        known = [GREEDY, RETURN, *re.findall(r"\"((?:eval|charts|losses)/\w+)\"", sources)]
        raise UserError(
            f"{place}: no script logs {metric}. {study_file.suggestion(metric, list(dict.fromkeys(known)))}"
        )


def _report_options(study: Study, tasks: list[Task], out: Path, file: Path) -> report.Options:
    settings = msgspec.structs.asdict(study.report)
    settings["metric"] = settings["metric"] or (GREEDY if study.evaluate.episodes else RETURN)
    _require_metric(settings["metric"], tasks, f"{file}, report, metric")
    ids = [env.id for env in study.envs]
    for key, example in report.EXAMPLES.items():
        numbers = {env: str(value).strip("[]") for env, value in settings[key].items()}
        settings[key] = tuple(f"{env}={text}" for env, text in numbers.items())
        with _at(f"{file}, report, {key}"):
            report.by_env(key, settings[key], example, ids)
    labels = [method.label for method in study.methods]
    if settings["against"] and not any(settings["against"].startswith(label) for label in labels):
        raise UserError(f"{file}, report, against is no label. {study_file.suggestion(settings['against'], labels)}")
    options = report.Options(tuple(task.folder for task in tasks), out=out / "report", **settings)
    with _at(f"{file}, report"):
        report.refuse_nonsense(options)
    return options


def _with_today_s_ids(study: Study) -> Study:
    for env in study.envs:
        env.id = legacy.env_id(env.id)
    for method in study.methods:
        method.envs = method.envs and [legacy.env_id(id) for id in method.envs]
    for table in ("targets", "ranges"):
        setattr(study.report, table, {legacy.env_id(id): x for id, x in getattr(study.report, table).items()})
    return study


def main(options: Options) -> None:
    file = options.file
    study = _with_today_s_ids(study_file.read(file))
    out = options.out or Path("runs", file.stem)
    home = str(file.parent.resolve())  # where the study's own envs are
    sys.path.append(home)
    machine = {name: x for name, x in vars(options).items() if name not in ("file", "out", "dry_run")}
    shared = sweep.Options((), seeds=tuple(study.seeds), out=out, **machine)
    tasks = plan(study, shared, file)
    reporting = _report_options(study, tasks, out, file)
    folders = [task.folder for task in tasks]
    playing = evaluate.Options(out, snapshots=True, track=options.track, **msgspec.structs.asdict(study.evaluate))
    playing.jobs = 0 if options.slurm else options.jobs
    with _at(f"{file}, evaluate"):
        evaluate.refuse_nonsense(playing, folders)
    if options.dry_run:
        for task in tasks:
            print("finished" if task.finished else "to go   ", os.path.relpath(task.folder), *task.command[1:])
        return

    for task in tasks:
        task.variables["PYTHONPATH"] += os.pathsep + home
    sweep.run(tasks, shared)
    if study.evaluate.episodes:
        evaluate.evaluate_folders(playing, folders)
    report.main(reporting)
