"""Copy a script, ours or yours, with any recipes applied. With no arguments, list the scripts and the recipes."""

import dataclasses
import os
import re
import shlex
import sys
from pathlib import Path

import tyro
from tabulate import tabulate

from ..common import loading
from ..common.errors import UserError
from . import combining, patching, recipes
from .recipes import SCRIPTS, Recipe


@dataclasses.dataclass
class Options:
    script: tyro.conf.Positional[str | None] = None  # one of ours, such as sac, or the path of your copy
    out: tyro.conf.Positional[Path] = Path()  # a new file, or a folder for my_SCRIPT.py
    # names of our recipes, or paths of yours
    recipe: tyro.conf.UseAppendAction[list[list[str]]] = dataclasses.field(default_factory=list)
    diff: bool = False  # write nothing, and print the change as a patch for `git apply`


def main(options: Options) -> None:
    known = {name: recipe for name, recipe in recipes.read_all().items() if not name.startswith("_")}
    if options.script is None:
        return _show(known)
    path = Path(options.script).expanduser()
    is_ours = not path.is_file()
    if is_ours and recipes.short_name(path.name) not in SCRIPTS:
        raise UserError(f"No script {options.script}. Choose from {', '.join(SCRIPTS)}, or give a file.")
    original = _read(SCRIPTS[recipes.short_name(path.name)] if is_ours else path)
    script = combining.parent(original)
    chosen = [_choose(word, script, known) for word in _words(sum(options.recipe, []))]
    source = original
    if chosen:
        source = combining.apply(chosen, original.replace("\r\n", "\n"), script)
        source = source.replace("\n", "\r\n") if "\r\n" in original else source

    out = options.out.expanduser()
    out = out / f"my_{script}.py" if out.is_dir() else out
    if options.diff:
        return print(patching.as_patch(original, source, os.path.relpath(out if is_ours else path)), end="")
    _write(out, source, script)
    flags = {}  # where recipes set the same flag, the last one's value holds
    for recipe in recipes.with_included(chosen, recipes.read_all()):
        if not recipe.name.startswith("_"):
            print(f"{recipe.head['Title']}\n{recipe.notes}\n")
        for words in map(str.split, re.findall(r"--\S+(?:\s+(?!--)\S+)*", " ".join(recipe.flags(script)))):
            flags[words[0]] = words
    print(f"Wrote {out}. Next:\n    {shlex.join(sum(flags.values(), ['python', str(out), '--compile']))}")


def _read(path: Path) -> str:
    try:
        return path.read_bytes().decode()
    except (OSError, UnicodeError) as error:
        raise UserError(f"Can't read {path} ({error}). Give a script that is saved as UTF-8.") from error


def _words(given: list[str]) -> list[str]:
    """Names may be joined by commas. A path stays as it is."""
    return [part for word in given for part in ([word] if _is_path(word) else word.replace(",", " ").split())]


def _is_path(word: str) -> bool:
    return word.endswith((".diff", ".patch")) or os.sep in word


def _choose(word: str, script: str, known: dict[str, Recipe]) -> Recipe:
    if _is_path(word):
        recipe = recipes.read(Path(word).expanduser())
        recipe.name = re.sub(r"\s", "_", Path(word).name)  # with its suffix, so that it is none of ours
        return recipe
    fitting = [name for name, recipe in known.items() if script in recipe.hunks]
    name = word.lower().replace("_", "-")
    if name not in fitting:
        raise UserError(f"{script} has no recipe {name}. Choose from {', '.join(fitting)}.")
    return known[name]


def _write(out: Path, source: str, script: str) -> None:
    taken = {*sys.stdlib_module_names, *re.findall(r"^import (\w+)", source, re.M), "wandb", "briskrl"}
    if out.suffix != ".py" or out.stem in taken:
        raise UserError(f"{out} must end in .py, and not hide a module of its name. Try my_{script}.py.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("xb") as file:
            file.write(source.encode())
    except OSError as error:
        raise UserError(f"Can't write {out} ({error.strerror}). Give another name.") from error


def _show(known: dict[str, Recipe]) -> None:
    about = {name: re.findall(r'^"""(.*)', path.read_text("utf-8"), re.M)[0] for name, path in SCRIPTS.items()}
    print(tabulate([(name, re.sub(r" \(.*?\)", "", text)) for name, text in about.items()], ["script", ""]), end="\n\n")
    rows = []
    for name, recipe in known.items():
        scripts = [script for script in SCRIPTS if script in recipe.hunks]
        rows.append((name, "any" if scripts == [*SCRIPTS] else " ".join(scripts), recipe.head["Title"]))
    print(tabulate(rows, ["recipe", "for", ""], maxcolwidths=[None, 32, None]))
    print(f"\nThe diffs are in {loading.RECIPES}. Try: briskrl copy sac my_sac.py --recipe crossq")
