"""One import for a program that works on scripts. The tools themselves import the modules behind it."""

from typing import Any

from .arguments import fields, flags_for, mode_flags, parse, parse_args, spelled
from .errors import USER_ERRORS, UserError
from .extras import need, require
from .interface import describe
from .loading import ALGOS, CORE, COUNTER, FOOT, PROGRAM, ROOT, execute, find, load
from .logs import read_config
from .processes import cores
from .runs import OpenRun, open_run

__all__ = [
    "ALGOS", "CORE", "COUNTER", "FOOT", "PROGRAM", "ROOT", "USER_ERRORS", "OpenRun", "UserError", "algorithm", "cores",
    "eager_switches", "execute", "fields", "find", "flags_for", "is_mini", "load", "mode_flags", "need", "open_run",
    "parse", "parse_args", "read_config", "require", "spelled", "switches",
]  # fmt: skip


def is_mini(module: Any) -> bool:
    return not describe(module).resumes


def algorithm(module: Any) -> str:
    return describe(module).algorithm


def switches(module: Any) -> list[str]:
    return describe(module).switches


def eager_switches(module: Any, device: str) -> list[str]:
    return describe(module).eager_switches(device)
