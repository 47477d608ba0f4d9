"""Turn the values of a config.json back into those of a script's Args."""

import ast
import contextlib
import dataclasses
import enum
import json
import re
import types
import typing
import warnings
from pathlib import Path
from typing import Any


def values(module: Any, config: dict[str, Any]) -> dict[str, Any]:
    """For each field that the config has. One that can't be restored is named in a warning."""
    found = {}
    for field in dataclasses.fields(module.Args):
        if field.name not in config or not field.init:
            continue
        saved = config[field.name]
        try:
            found[field.name] = _value(saved, _hint(module, field), _candidates(field, config))
        except ValueError:
            warnings.warn(
                f"config.json holds {field.name} only as {saved!r}, so the run may act otherwise.", stacklevel=2
            )
            found[field.name] = saved
    return found


def _hint(module: Any, field: dataclasses.Field) -> Any:
    with contextlib.suppress(NameError):  # an annotation may name what only a type checker imports
        return eval(field.type, vars(module)) if isinstance(field.type, str) else field.type
    return Any


def _candidates(field: dataclasses.Field, config: dict[str, Any]) -> list[Any]:
    """Values that the run may have had: the literal that it recorded beside the JSON, and the default."""
    found = []
    with contextlib.suppress(KeyError, ValueError, SyntaxError):
        found.append(ast.literal_eval(config[f"{field.name}_typed"]))
    if field.default is not dataclasses.MISSING:
        found.append(field.default)
    elif field.default_factory is not dataclasses.MISSING:
        found.append(field.default_factory())
    return found


def _as_saved(value: Any) -> str:
    return json.dumps(value, default=repr, skipkeys=True)


def _value(saved: Any, hint: Any, candidates: list[Any]) -> Any:
    hints = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    kinds = [typing.get_origin(hint) or hint for hint in hints]
    members = [x for kind in kinds if isinstance(kind, enum.EnumType) for x in kind]  # type: ignore[var-annotated]
    for candidate in [*members, *candidates]:
        if _as_saved(candidate) == _as_saved(saved):
            return candidate

    if isinstance(saved, list):
        inner = next((part for hint in hints for part in typing.get_args(hint)), Any)
        items = [_value(item, inner, []) for item in saved]
        return items if list in kinds else tuple(items)
    if isinstance(saved, dict):
        if re.search(r'"(<.+>|[\w.]+\(.*\))"', _as_saved(saved)) or any(map(dataclasses.is_dataclass, kinds)):
            raise ValueError  # an object's repr, or its fields
        return saved
    if not isinstance(saved, str) or {str, Any, typing.Literal} & {*kinds}:
        return saved
    if Path in kinds and (match := re.fullmatch(r"\w+Path\((.*)\)", saved)):
        return Path(ast.literal_eval(match[1]))
    try:
        return ast.literal_eval(saved)  # a set, bytes or a complex number
    except SyntaxError as error:
        raise ValueError from error
