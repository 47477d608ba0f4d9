"""Train, evaluate and report all that a study's file lists. Run it again, and it does only what is missing."""

import contextlib
import dataclasses
import difflib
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
from ..policy import evaluate, jobs
from ..runs import legacy
from . import atari, planning, report, study_file, sweep
from .results import GREEDY, RETURN
from .study_file import Env, Method, Study
from .task import Task

_OWNED = {"seed": "seeds", "env_id": "envs", "device": "--device", "run_dir": "--out", "track": "--track"}
_METRICS = f"{RETURN} charts/episodic_length charts/success_rate charts/return_so_far charts/SPS {GREEDY}"
_METRICS += " eval/return_std eval/episodic_return eval/success_rate eval/ever_success_rate"


@dataclasses.dataclass
class Options(planning.Machine):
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


def _tasks(study: Study, method: Method, env: Env, shared: planning.Options, file: Path) -> list[Task]:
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
        return planning.plan(options, arguments.spelled({name: _plain(value) for name, value in flags.items()}))


def _require_env(env: Env, file: Path) -> None:
    module, _, name = env.id.rpartition(":")
    with _at(f"{file}, env {env.id!r}"):
        try:
            if module:
                importlib.import_module(module)
            elif name not in gym.registry and atari.game(name):  # the Atari scripts import this late
                importlib.import_module("ale_py")
            gym.spec(name)
        except (ImportError, gym.error.Error) as error:
            raise UserError(str(error)) from error


def plan(study: Study, shared: planning.Options, file: Path) -> list[Task]:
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
    if len(tasks) > planning.MOST_RUNS:
        raise UserError(f"{file} has over {planning.MOST_RUNS:,} runs. Split it.")
    return sorted(tasks, key=lambda task: study.seeds.index(int(task.folder.name.removeprefix("seed-"))))


def _require_metric(metric: str, place: str) -> None:
    """A script may log any name, so this refuses only what looks like a slip for one that all of them log."""
    known = _METRICS.split()
    close = difflib.get_close_matches(metric, known, 1, cutoff=0.9)
    close += [name for name in known if name.endswith(f"/{metric}")]
    if close and metric not in known:
        raise UserError(f"{place}: no script logs {metric}. Did you mean {close[0]}?")


def _report_options(study: Study, tasks: list[Task], playing: evaluate.Options, file: Path) -> report.Options:
    settings = msgspec.structs.asdict(study.report)
    settings["metric"] = settings["metric"] or (
        f"{jobs.prefix(playing)}/return_mean" if study.evaluate.episodes else RETURN
    )
    _require_metric(settings["metric"], f"{file}, report, metric")
    ids = [env.id for env in study.envs]
    for key, example in report.EXAMPLES.items():
        numbers = {env: str(value).strip("[]") for env, value in settings[key].items()}
        settings[key] = tuple(f"{env}={text}" for env, text in numbers.items())
        with _at(f"{file}, report, {key}"):
            report.by_env(key, settings[key], example, ids)
    labels = [method.label for method in study.methods]
    if settings["against"] and not any(settings["against"].startswith(label) for label in labels):
        raise UserError(f"{file}, report, against is no label. {study_file.suggestion(settings['against'], labels)}")
    options = report.Options(tuple(task.folder for task in tasks), out=playing.run / "report", **settings)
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
    shared = planning.Options((), seeds=tuple(study.seeds), out=out, **machine)
    tasks = plan(study, shared, file)
    folders = [task.folder for task in tasks]
    playing = evaluate.Options(out, snapshots=True, track=options.track, **msgspec.structs.asdict(study.evaluate))
    playing.jobs = 0 if options.slurm else options.jobs
    with _at(f"{file}, evaluate"):
        evaluate.refuse_nonsense(playing, folders)
    reporting = _report_options(study, tasks, playing, file)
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
