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
            found[field.name] = _value(saved, _hint(module, field), _default(field))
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


def _default(field: dataclasses.Field) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _spellings(value: Any) -> set[str]:
    """The JSON that a run may hold for it."""
    return {json.dumps(value, default=spell, skipkeys=True) for spell in (str, repr)}


def _value(saved: Any, hint: Any, default: Any = dataclasses.MISSING) -> Any:
    nested, *_ = typing.get_args(hint) or (hint,)
    if isinstance(saved, dict) and hasattr(nested, "__dataclass_fields__"):
        fields = dataclasses.fields(nested)
        return nested(**{field.name: _value(saved[field.name], field.type) for field in fields})
    if isinstance(saved, dict) and not re.search(r'"(<.+>|[\w.]+\(.*\))"', json.dumps(saved, default=str)):
        return saved
    hints = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    kinds = [typing.get_origin(hint) or hint for hint in hints]
    members = [x for kind in kinds if isinstance(kind, enum.EnumType) for x in kind]  # type: ignore[var-annotated]
    for candidate in [*members, default]:
        if json.dumps(saved) in _spellings(candidate):
            return candidate

    if isinstance(saved, list):
        inner = next((part for hint in hints for part in typing.get_args(hint)), Any)
        items = [_value(item, inner) for item in saved]
        return items if list in kinds else tuple(items)
    if isinstance(saved, dict):
        raise ValueError  # it holds an object's repr
    if not isinstance(saved, str) or {str, Any, typing.Literal} & {*kinds}:
        return saved
    if Path in kinds:
        match = re.fullmatch(r"\w+Path\((.*)\)", saved)
        return Path(ast.literal_eval(match[1]) if match else saved)
    try:
        return ast.literal_eval(saved)  # a set, bytes or a complex number
    except SyntaxError as error:
        raise ValueError from error
