"""Notice that a module of the user's has changed since a run trained."""

import contextlib
import importlib.util
import re
import sys
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import loading


def recorded(folder: Path, config: dict[str, Any]) -> dict[str, int]:
    """Each module's checksum, less the script itself, the program that called it, and our tools."""
    scripts = {zlib.crc32(path.read_bytes()) for path in folder.glob("script*.py")}
    ours = re.compile(r"__\w+__$|(bench|briskrl)\b")
    return {name: x for name, x in config.get("modules", {}).items() if x not in scripts and not ours.match(name)}


def edited(folder: Path, config: dict[str, Any]) -> list[Path]:
    """The files that an import would now find in their place, where those differ."""
    paths = []
    for name, checksum in recorded(folder, config).items():
        with contextlib.suppress(ImportError, ValueError, AttributeError, OSError):  # a run that needs it says so
            path = Path(importlib.util.find_spec(name).origin)  # type: ignore[union-attr, arg-type]
            if zlib.crc32(path.read_bytes()) != checksum:
                paths.append(path)
    return paths


def newer(folder: Path, config: dict[str, Any], script: Any) -> list[Path]:
    """Of the modules that the run didn't record, those whose date is later than its."""
    began = (folder / "config.json").stat().st_mtime
    env_module = sys.modules.get(config["env_id"].rpartition(":")[0])
    modules = _users_modules([*vars(script).values(), env_module], {script.__name__})
    paths = [Path(module.__file__) for module in modules if module.__name__ not in config.get("modules", {})]
    return [path for path in paths if path.stat().st_mtime > began]


def _users_modules(values: list[Any], seen: set[str]) -> Iterator[Any]:
    """The modules behind these values, and behind theirs, that are neither installed nor ours."""
    installed = (sysconfig.get_path("stdlib"), str(loading.ROOT / "bench"))
    for value in values:
        module = value if isinstance(value, type(sys)) else sys.modules.get(getattr(value, "__module__", None) or "")
        file = vars(module).get("__file__") if module else None
        if not module or not file or module.__name__ in seen or "-packages" in file or file.startswith(installed):
            continue
        seen.add(module.__name__)
        if Path(file).is_file():
            yield module
            yield from _users_modules(list(vars(module).values()), seen)
