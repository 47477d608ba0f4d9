"""Read recipes: ours, or a user's in the same form or as an ordinary patch. docs/recipes.md describes the form."""

import email
import functools
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import UserError
from ..common.loading import ALGOS, RECIPES
from .patching import Hunk

SCRIPTS = {path.stem.removesuffix("_fast"): path for path in sorted(ALGOS.glob("*.py"))}


@dataclass
class Recipe:
    name: str
    head: dict[str, str]  # Title, and perhaps Paper, Flags, Flags-SCRIPT, Includes and Clashes
    notes: str
    hunks: dict[str, list[Hunk]]  # by the script's short name

    def words(self, key: str) -> list[str]:
        return self.head.get(key, "").split()

    def flags(self, script: str) -> list[str]:
        return self.words("Flags") + self.words(f"Flags-{script}")


def short_name(script: str) -> str:
    """sac for algos/sac_fast.py."""
    return Path(script.lower().replace("-", "_")).stem.removesuffix("_fast")


def read(path: Path) -> Recipe:
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Can't read {path} ({error}). Give a recipe or a patch, saved as UTF-8.") from error
    recipe = _from_patch(path, text) if re.search(r"(?m)^@@ -\d", text) else _from_ours(path, text)
    if not any(recipe.hunks.values()):
        raise UserError(f"{path} has no hunks. Give a patch, or a recipe with a `--- SCRIPT` line before its hunks.")
    return recipe


def _from_ours(path: Path, text: str) -> Recipe:
    preamble, *sections = re.split(r"(?m)^--- (.*)\n", text)
    message = email.message_from_string(preamble)
    hunks: dict[str, list[Hunk]] = defaultdict(list)
    for scripts, section in zip(sections[::2], sections[1::2]):
        for script in SCRIPTS if scripts.strip() == "any" else scripts.split():
            parts = re.split(r"(?m)^@@\s*\n", section.rstrip("\n"))
            hunks[short_name(script)] += [Hunk(part.splitlines(), wildcards=True) for part in parts if part]
    head = {"Title": path.name} | dict(message.items())
    return Recipe(path.stem, head, str(message.get_payload()).strip(), dict(hunks))


def _from_patch(path: Path, text: str) -> Recipe:
    """It is offered for every script, and fits where its lines do."""
    if len(re.findall(r"(?m)^--- .*\n\+\+\+ ", text)) > 1:
        raise UserError(f"{path} changes several files. Give the patch of the script alone.")
    text = re.sub(r"(?m)^\\ No newline.*\n", "", text)
    hunks = [Hunk(part.splitlines(), wildcards=False) for part in re.split(r"(?m)^@@ -\d.*\n", text)[1:]]
    return Recipe(path.stem, {"Title": path.name}, "", dict.fromkeys(SCRIPTS, hunks))


@functools.cache
def read_all() -> dict[str, Recipe]:
    """Ours. One whose name begins with _ is only for others to include."""
    return {path.stem: read(path) for path in sorted(RECIPES.glob("*.diff"))}


def with_included(recipes: list[Recipe], known: dict[str, Recipe]) -> list[Recipe]:
    """Each once, after those that it includes."""
    found: dict[str, Recipe] = {}
    for recipe in recipes:
        for name in set(recipe.words("Includes")) - known.keys():
            raise UserError(f"{recipe.name} includes {name}, which is no recipe. `briskrl copy` lists them.")
        included = with_included([known[name] for name in recipe.words("Includes")], known)
        found |= {each.name: each for each in [*included, recipe]}
    return list(found.values())
