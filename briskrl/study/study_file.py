"""Read a study's TOML file, and refuse a mistyped key or value with its place."""

import difflib
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from ..common.errors import UserError

_FILLED = msgspec.Meta(min_length=1)


class _Table(msgspec.Struct, forbid_unknown_fields=True):
    pass


class Method(_Table):
    label: str
    script: str  # a path from the file's folder, or a name such as sac
    mode: str | None = None
    flags: dict = {}
    grid: dict = {}
    envs: Annotated[list[str], _FILLED] | None = None  # the ids that it runs on, if not all


class Env(_Table):
    id: str
    tuned: bool = False
    flags: dict = {}


class Evaluation(_Table):
    episodes: int = 20  # 0 turns it off
    max_steps: int | None = None
    epsilon: float = 0.0  # the chance of a random action


class Report(_Table):
    metric: str | None = None
    format: Literal["png", "pdf", "svg"] = "pdf"
    band: Literal["interval", "stderr", "seeds", "none"] = "interval"
    smooth: int = 1
    y_label: str | None = None
    decimals: int | None = None
    lower_is_better: bool = False
    against: str | None = None
    targets: dict = {}
    ranges: dict = {}


class Study(_Table):
    methods: Annotated[list[Method], _FILLED]
    envs: Annotated[list[Env], _FILLED]
    seeds: Annotated[list[int], _FILLED] = msgspec.field(default_factory=lambda: [1, 2, 3, 4, 5])
    mode: str = "compile"
    flags: dict = {}
    evaluate: Evaluation = msgspec.field(default_factory=Evaluation)
    report: Report = msgspec.field(default_factory=Report)


def read(path: Path) -> Study:
    try:
        data = tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeError:
        raise UserError(f"{path} isn't UTF-8. Save it as that.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} isn't valid TOML: {error}. Mend that line.") from None
    except OSError as error:
        raise UserError(f"Can't read {path} ({error.strerror}). Give a study's TOML file.") from None
    if isinstance(data.get("envs"), list):
        data["envs"] = [{"id": env} if isinstance(env, str) else env for env in data["envs"]]
    for name in ("evaluate", "report"):
        if isinstance(data.get(name), dict):
            data[name] = by_name(data[name], f"{path}, {name}")
    try:
        return msgspec.convert(data, Study, strict=False)  # so that 1e6 is a whole number
    except msgspec.ValidationError as error:
        unknown = re.search(r"unknown field `(.*?)`", str(error))
        keys = [key for table in _Table.__subclasses__() for key in table.__struct_fields__]
        mend = suggestion(unknown[1], list(dict.fromkeys(keys))) if unknown else "Mend that entry."
        raise UserError(f"{path}: {str(error).replace('$.', '')}. {mend}") from None


def by_name(table: dict[str, Any], place: str) -> dict[str, Any]:
    """With underscores for dashes, as a flag may be written either way."""
    found = {}
    for key, value in table.items():
        name = key.lstrip("-").replace("-", "_")
        if name in found:
            raise UserError(f"{place} gives {name} twice. Drop one.")
        found[name] = value
    return found


def suggestion(word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word, known, 1)
    return f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(known)}."
