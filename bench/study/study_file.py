"""Read a study's TOML file, and refuse a mistyped key or value with its place."""

import dataclasses
import difflib
import json
import tomllib
import types
import typing
from pathlib import Path
from typing import Any, Literal

from ..errors import UserError


@dataclasses.dataclass
class Method:
    label: str
    script: str  # a path from the file's folder, or a name such as sac_mini
    mode: str | None = None
    flags: dict = dataclasses.field(default_factory=dict)
    grid: dict = dataclasses.field(default_factory=dict)
    envs: list[str] | None = None  # the ids that it runs on, if not all


@dataclasses.dataclass
class Env:
    id: str
    tuned: bool = False
    flags: dict = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Evaluation:
    episodes: int = 20  # 0 turns it off
    max_steps: int | None = None


@dataclasses.dataclass
class Report:
    metric: str | None = None
    format: Literal["png", "pdf", "svg"] = "pdf"
    band: Literal["interval", "stderr", "seeds", "none"] = "interval"
    smooth: int = 1
    y_label: str | None = None
    decimals: int | None = None
    lower_is_better: bool = False
    against: str | None = None
    targets: dict = dataclasses.field(default_factory=dict)
    ranges: dict = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Study:
    methods: list[Method]
    envs: list[Env]
    seeds: list[int] = dataclasses.field(default_factory=lambda: [1, 2, 3, 4, 5])
    mode: str = "compile"
    flags: dict = dataclasses.field(default_factory=dict)
    evaluate: Evaluation = dataclasses.field(default_factory=Evaluation)
    report: Report = dataclasses.field(default_factory=Report)


def read(path: Path) -> Study:
    try:
        data = tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeError:
        raise UserError(f"{path} isn't UTF-8. Save it as that.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} isn't valid TOML: {error}. Mend that line.") from None
    except OSError as error:
        raise UserError(f"Can't read {path} ({error.strerror}). Give a study's TOML file.") from None
    return _typed(Study, data, str(path))


def suggestion(word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word, known, 1)
    return f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(known)}."


def _typed(kind: Any, value: Any, place: str) -> Any:
    """The value as this type, where it is one."""
    origin = typing.get_origin(kind)
    options = typing.get_args(kind)
    if origin is types.UnionType:  # with None, which TOML can't write
        return _typed(options[0], value, place)
    if dataclasses.is_dataclass(kind):
        return _table(kind, {"id": value} if kind is Env and isinstance(value, str) else value, place)
    if origin is list and isinstance(value, list) and value:
        return [_typed(options[0], item, f"{place} {i}") for i, item in enumerate(value, 1)]
    if kind is int and isinstance(value, float) and value.is_integer():  # 1e6
        return int(value)
    if (origin is Literal and value in options) or type(value) is kind:
        return value
    names = {list: "a list that isn't empty", int: "a whole number", str: "text in quotes", bool: "true or false"}
    wanted = f"one of {', '.join(options)}" if origin is Literal else names.get(origin or kind, "a table")
    raise UserError(f"{place} is {json.dumps(value, default=str)}. Write {wanted}.")


def _table(kind: Any, value: Any, place: str) -> Any:
    fields = {field.name: field for field in dataclasses.fields(kind)}
    found = {}
    for key, item in _typed(dict, value, place).items():
        name = key.replace("-", "_")
        if name not in fields:
            raise UserError(f"{place} has no key {key}. {suggestion(name, list(fields))}")
        found[name] = _typed(fields[name].type, item, f"{place}, {key}")
    for name, field in fields.items():
        if name not in found and field.default is field.default_factory:  # both are MISSING
            raise UserError(f"{place} lacks {name}. Add it.")
    return kind(**found)
