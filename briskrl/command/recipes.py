"""Recipes: diffs without line numbers, each of whose hunks matches one place in a script."""

import email
import itertools
import re
from collections import defaultdict
from dataclasses import dataclass

from ..common.errors import UserError
from ..common.loading import RECIPES


@dataclass
class Recipe:
    name: str
    head: dict[str, str]  # Title, and perhaps Paper, Flags and Clashes
    notes: str
    diffs: dict[str, str]  # by the script's file name

    def edits(self, lines: list[str], script: str) -> tuple[set[int], set[int], dict[int, list[str]]]:
        """The numbers of the lines that it needs and of those that it deletes, and what it adds before each line."""
        needed, deleted, added = set(), set(), defaultdict(list)
        for hunk in map(str.splitlines, self.diffs[script].rstrip("\n").split("\n@@\n")):
            old = [line[1:] for line in hunk if line[:1] != "+"]
            places = [i for i in range(len(lines)) if lines[i : i + len(old)] == old]
            if len(places) != 1:
                raise UserError(f"{self.name} needs `{old[0].strip()}` once. Apply {RECIPES / self.name}.diff by hand.")
            at = places[0]
            for line in hunk:
                if line[:1] == "+":
                    added[at].append(line[1:])
                    continue
                needed.add(at)
                deleted |= {at} if line[:1] == "-" else set()
                at += 1
        return needed, deleted, added


def read_all() -> dict[str, Recipe]:
    found = {}
    for path in sorted(RECIPES.glob("*.diff")):
        message = email.message_from_string(path.read_text("utf-8"))
        notes, *parts = re.split(r"^--- (.*)\n", str(message.get_payload()), flags=re.M)
        diffs = {script: diff for scripts, diff in zip(parts[::2], parts[1::2]) for script in scripts.split()}
        found[path.stem] = Recipe(path.stem, dict(message.items()), notes.strip(), diffs)
    return found


def apply(recipes: list[Recipe], source: str, script: str) -> str:
    """Two recipes clash if one deletes a line that the other needs, or names it under Clashes."""
    lines = source.split("\n")
    edits = [(recipe, *recipe.edits(lines, script)) for recipe in recipes]
    for (a, _, deleted, _), (b, needed, _, _) in itertools.permutations(edits, 2):
        if deleted & needed or b.name in a.head.get("Clashes", "").split():
            raise UserError(f"{a.name} and {b.name} clash. Copy with one, and merge the other from {RECIPES} by hand.")
    new = []
    for i, line in enumerate(lines):
        new += [text for *_, added in edits for text in added.get(i, [])]
        if not any(i in deleted for _, _, deleted, _ in edits):
            new.append(line)
    return "\n".join(new)
