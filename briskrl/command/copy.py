"""Copy a script, with any recipes applied. With no arguments, list the scripts and the recipes."""

import dataclasses
import re
import shlex
import sys
from pathlib import Path

import tyro
from tabulate import tabulate

from ..common import loading
from ..common.errors import UserError
from . import recipes

SCRIPTS = {path.stem.removesuffix("_fast"): path for path in sorted(loading.ALGOS.glob("[a-z]*.py"))}


@dataclasses.dataclass
class Options:
    script: tyro.conf.Positional[str | None] = None  # one of ours, such as sac
    out: tyro.conf.Positional[Path] = Path()  # a new file, or a folder for my_SCRIPT.py
    recipe: tyro.conf.UseAppendAction[list[list[str]]] = dataclasses.field(default_factory=list)  # one or several


def main(options: Options) -> None:
    known = recipes.read_all()
    if options.script is None:
        return show(known)
    name = Path(options.script.lower().replace("-", "_")).stem.removesuffix("_fast")
    if name not in SCRIPTS:
        raise UserError(f"No script {options.script}. Choose from {', '.join(SCRIPTS)}.")
    script = SCRIPTS[name]
    fitting = {key: recipe for key, recipe in known.items() if script.name in recipe.diffs}
    wanted = " ".join(sum(options.recipe, [])).lower().replace("_", "-").replace(",", " ").split()
    for key in wanted:
        if key not in fitting:
            raise UserError(f"{name} has no recipe {key}. Choose from {', '.join(fitting)}.")
    chosen = [fitting[key] for key in dict.fromkeys(wanted)]
    source = recipes.apply(chosen, script.read_text("utf-8"), script.name)

    out = options.out.expanduser()
    out = out / f"my_{name}.py" if out.is_dir() else out
    taken = {*sys.stdlib_module_names, *re.findall(r"^import (\w+)", source, re.M), "wandb", "briskrl"}
    if out.suffix != ".py" or out.stem in taken:
        raise UserError(f"{out} must end in .py, and not hide a module of its name. Try my_{name}.py.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("x", encoding="utf-8") as file:
            file.write(source)
    except OSError as error:
        raise UserError(f"Can't write {out} ({error.strerror}). Give another name.") from error

    flags = {}  # where recipes set the same flag, the last one's value holds
    for recipe in chosen:
        print(f"{recipe.head['Title']}\n{recipe.notes}\n")
        for words in map(str.split, re.findall(r"--\S+(?:\s+(?!--)\S+)*", recipe.head.get("Flags", ""))):
            flags[words[0]] = words
    print(f"Wrote {out}. Next:\n    {shlex.join(sum(flags.values(), ['python', str(out), '--compile']))}")


def show(known: dict[str, recipes.Recipe]) -> None:
    about = {name: re.findall(r'^"""(.*)', path.read_text("utf-8"), re.M)[0] for name, path in SCRIPTS.items()}
    print(tabulate([(name, re.sub(r" \(.*?\)", "", text)) for name, text in about.items()], ["script", ""]), end="\n\n")
    rows = []
    for key, recipe in known.items():
        names = [name for name, path in SCRIPTS.items() if path.name in recipe.diffs]
        rows.append((key, "any" if names == [*SCRIPTS] else " ".join(names), recipe.head["Title"]))
    print(tabulate(sorted(rows, key=lambda row: row[1]), ["recipe", "for", ""]))
    print(f"\nThe diffs are in {loading.RECIPES}. Try: briskrl copy sac my_sac.py --recipe crossq")
