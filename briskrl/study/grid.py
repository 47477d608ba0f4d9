"""The points of sweep's --grid, and the folder that each gets."""

import hashlib
import itertools
import re
from collections.abc import Iterable
from typing import Any

from ..common.errors import UserError

_TRUTH = {"true": True, "false": False, "1": True, "0": False}


def axes(words: Iterable[str]) -> dict[str, list[str]]:
    """Each flag's name and its values as typed, from words such as learning_rate=1e-3,3e-4."""
    found = {}
    for word in re.split(r"\s+(?=-*[a-zA-Z][\w-]*=)", " ".join(words)):  # a value may hold spaces
        if not word:
            continue
        name, _, text = word.partition("=")
        name = name.lstrip("-").replace("-", "_")
        values = _split(text[1:-1] if re.fullmatch(r"\[\s*\[.*\]\s*\]", text) else text)  # [[8, 8], [16]] lists two
        if re.search(r"(?:^|,)-?\d+,0\d", text) or len({*values}) < len(values):
            raise UserError(f"--grid {word} is ambiguous. Write numbers as 0.001 or 1024, and layers as [64,64].")
        if not all(values):
            raise UserError(f"Can't read --grid {word}. Write it as in learning_rate=1e-3,3e-4.")
        if name in found:
            raise UserError(f"--grid names {name} twice. Give all its values at once.")
        found[name] = values
    return found


def _split(text: str) -> list[str]:
    """At the commas that are outside brackets."""
    values = [""]
    depth = 0
    for character in text:
        depth += (character in "[({") - (character in "])}")
        if character == "," and not depth:
            values.append("")
        else:
            values[-1] += character
    return [value.strip() for value in values]


def points(grid: dict[str, list[str]]) -> list[dict[str, str]]:
    return [dict(zip(grid, values)) for values in itertools.product(*grid.values())]


def typed(point: dict[str, str], module: Any) -> dict[str, Any]:
    """The point's values as arguments.spelled takes them: a switch as a bool, and a tuple as a list."""
    fields = module.Args.__dataclass_fields__
    values: dict[str, Any] = {}
    for name, text in point.items():
        if name not in fields:
            raise UserError(f"--grid names {name}, which {module.__file__} lacks. Its --help lists its flags.")
        kind = str(fields[name].type)
        if "tuple" in kind or "list" in kind:
            if len(re.findall(r"[\[(]", text)) > 1 and kind.count("[") < 2:
                raise UserError(f"--grid gives {name} the nested value {text}. Write it as in [64,64],[256,256].")
            values[name] = re.findall(r"[^][(), ]+", text)
        elif "bool" in kind:
            if text.lower() not in _TRUTH:
                raise UserError(f"--grid gives {name} the value {text}. Write true or false.")
            values[name] = _TRUTH[text.lower()]
        else:
            values[name] = text
    return values


def folder_name(names: Iterable[str], config: dict[str, Any]) -> str:
    """From the parsed values, so that 1e-3 and 0.001 are one folder."""
    parts = []
    for name in sorted(names):
        value = config[name]
        parts.append(f"{name}={'x'.join(map(str, value)) if isinstance(value, tuple) else value}")
    return safe_name(",".join(parts))


def safe_name(text: str) -> str:
    """For a folder. A name that loses anything gets a hash."""
    safe = re.sub(r"[^a-zA-Z0-9_.,=+-]", "_", text)[:120].lstrip(".")
    return safe if safe == text else f"{safe}-{hashlib.sha256(text.encode()).hexdigest()[:7]}"
