"""Apply several recipes to a script, or say why they don't fit it or each other."""

import itertools
import re

from ..common.errors import UserError
from . import patching
from .recipes import SCRIPTS, Recipe, read_all, with_included

_RECORD = re.compile(r"(?m)^# Recipes: (.*)\n")  # a copy's line, which names those that it has


def parent(source: str) -> str:
    """The script of ours that has the fewest lines that this copy lacks, or the other way round."""
    lines = set(source.splitlines())
    return min(SCRIPTS, key=lambda name: len(lines ^ set(SCRIPTS[name].read_text("utf-8").splitlines())))


def apply(wanted: list[Recipe], source: str, script: str) -> str:
    """Two recipes clash if one deletes a line that the other needs, or names it under Clashes."""
    known = read_all()
    record = _RECORD.search(source)
    earlier = record[1].split() if record else []
    for recipe in wanted:
        if recipe.name in earlier:
            raise UserError(f"This script has the recipe {recipe.name} already. Drop it from the command.")
    recipes = [recipe for recipe in with_included(wanted, known) if recipe.name not in earlier]
    for a, b in itertools.permutations(recipes + [known[name] for name in earlier if name in known], 2):
        if b.name in a.words("Clashes"):
            raise _clash(a, b)

    source = source.removesuffix("\n") + "\n"
    edits = [_edit(recipe, source, script) for recipe in recipes]
    for (a, first), (b, second) in itertools.permutations(zip(recipes, edits), 2):
        if first.undoes(second):
            raise _clash(a, b)
    return _recorded(patching.apply(edits, source), earlier + [recipe.name for recipe in recipes])


def _clash(a: Recipe, b: Recipe) -> UserError:
    return UserError(f"{a.name} and {b.name} clash. Copy with one, and merge the other's --diff by hand.")


def _edit(recipe: Recipe, source: str, script: str) -> patching.Edit:
    edit = patching.Edit()
    if script not in recipe.hunks:
        raise UserError(f"{recipe.name} is for {', '.join(recipe.hunks)}, and this script is a {script}.")
    for hunk in recipe.hunks[script]:
        matches = hunk.matches(source)
        if len(matches) != 1:
            cause = f"Nothing was written, as this hunk of {recipe.name} fits {len(matches) or 'no'} places"
            raise UserError("\n".join([f"{cause}. Restore its lines, or make the change by hand.", *hunk.lines]))
        hunk.add_to(edit, matches[0])
    return edit


def _recorded(source: str, names: list[str]) -> str:
    """With the record above its imports."""
    line = f"# Recipes: {' '.join(names)}\n"
    place = _RECORD if _RECORD.search(source) else re.compile(r"(?m)^(?=import )")
    return place.sub(lambda _: line, source, count=1)
