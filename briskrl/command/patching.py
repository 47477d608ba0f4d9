"""Apply hunks that have no line numbers, each of which must match one place."""

import dataclasses
import difflib
import re
from collections import defaultdict


@dataclasses.dataclass
class Edit:
    """What some hunks do to a file, by the numbers of its lines."""

    needed: set[int] = dataclasses.field(default_factory=set)
    deleted: set[int] = dataclasses.field(default_factory=set)
    added: dict[tuple[str, int], list[str]] = dataclasses.field(default_factory=lambda: defaultdict(list))

    def undoes(self, other: "Edit") -> bool:
        return bool(self.deleted & other.needed)


@dataclasses.dataclass
class Hunk:
    lines: list[str]  # each after its mark: a space, - or +
    wildcards: bool  # whether ... at a line's end stands for the rest of it, and alone for any number of lines

    def matches(self, text: str) -> list[re.Match]:
        """With a group for each line that the hunk keeps or deletes."""
        pattern = "".join(f"({self._pattern(line[1:])})" for line in self.lines if line[:1] != "+")
        return list(re.finditer(f"(?m)^(?={pattern})", text)) if pattern else []

    def _pattern(self, line: str) -> str:
        if self.wildcards and line == "...":
            return r"(?:.*\n)*?"
        if self.wildcards and line.endswith("..."):
            return re.escape(line[:-3]) + r".*\n"
        return re.escape(line.rstrip()) + r"[ \t]*\n"

    def add_to(self, edit: Edit, match: re.Match) -> None:
        """New lines go in place of the line above if it is deleted, or else before the line below, or else after."""
        at = match.string.count("\n", 0, match.start())
        groups = list(match.groups())
        deleting = False
        for line in self.lines:
            if line[:1] == "+":
                place = ("at", at - 1) if deleting else ("before", at) if groups else ("after", at - 1)
                edit.added[place].append(line[1:])
                continue
            numbers = range(at, at + groups.pop(0).count("\n"))
            deleting = line[:1] == "-"
            edit.needed.update(numbers)
            edit.deleted.update(numbers if deleting else ())
            at = numbers.stop


def apply(edits: list[Edit], text: str) -> str:
    deleted = {number for edit in edits for number in edit.deleted}
    new = []
    for number, line in enumerate(text.removesuffix("\n").split("\n")):
        for place in ("before", "at", "after"):
            if place == "at" and number not in deleted:
                new.append(line)
            for edit in edits:
                new += edit.added.get((place, number), [])
    return "\n".join(new) + "\n"


def as_patch(old: str, new: str, name: str) -> str:
    """As `git diff` would write it."""
    before, after = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in (old, new))
    lines = difflib.unified_diff(before, after, f"a/{name}", f"b/{name}")
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
