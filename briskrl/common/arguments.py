"""Read and write a script's flags."""

from typing import Any

from .errors import UserError


def fields(module: Any) -> list[str]:
    if not hasattr(module, "Args") or not hasattr(module, "train"):
        raise UserError(f"{module.__file__} is cut off, or has no Args or no train. Give a copy of one of our scripts.")
    return list(module.Args.__dataclass_fields__)


def flags_for(module: Any, **values: Any) -> list[str]:
    """Flags for those of the values that this script has a field for."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if name in fields(module)]


def spelled(values: dict[str, Any]) -> list[str]:
    """Flags for these values."""
    words = []
    for name, value in values.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        else:
            words.append(f"--{name}={value}")
    return words


def mode_flags(mode: str) -> list[str]:
    """baseline+lerp to --baseline --lerp."""
    return [f"--{word.replace('_', '-')}" for word in mode.split("+") if word != "eager"]


def true_mode(mode: str, args: Any) -> str:
    """The mode as typed, with the graphs that `args` shows --compile to have turned on."""
    return mode + "+cudagraphs" * (args.cudagraphs and "cudagraphs" not in mode.split("+"))


def parse(module: Any, flags: list[str]) -> Any:
    """The script's Args, with any defaults that follow the env filled in."""
    args = module.parse_args(flags)
    return module.with_defaults(args) if hasattr(module, "with_defaults") else args
