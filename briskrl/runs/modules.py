"""Notice that a module of the user's has changed since a run trained."""

import contextlib
import importlib.util
import re
import zlib
from pathlib import Path
from typing import Any


def recorded(folder: Path, config: dict[str, Any]) -> dict[str, int]:
    """Each module's checksum, less the script itself, the program that called it, and our tools."""
    scripts = {zlib.crc32(path.read_bytes()) for path in folder.glob("script*.py")}
    ours = re.compile(r"__\w+__$|(briskrl_)?script_\d+$|(bench|briskrl)\b")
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
