"""Tables, as Markdown and as LaTeX."""

import re
from typing import Any

from tabulate import tabulate

Row = dict[str, Any]
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",  # or at a row's start it would be an option of the line break before it
}


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


def escaped(text: str) -> str:
    """Text that Markdown shows as it is. An underscore inside a word is plain already."""
    return re.sub(r"[\\|*`<$~&]|\](?=\()|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.splitlines()))


def _columns(rows: list[Row]) -> list[str]:
    """Those named like _this are for the JSON only."""
    return list(dict.fromkeys(key for row in rows for key in row if key[0] != "_" or key[-1] == "_"))


def table(rows: list[Row]) -> str:
    """Markdown, aligned for a terminal."""
    columns = _columns(rows)
    return aligned([columns] + [[escaped(cell(row.get(column))) for column in columns] for row in rows])


def aligned(lines: list[list[str]]) -> str:
    """A table of cells that are Markdown already, the first line being its head."""
    return tabulate(lines, headers="firstrow", tablefmt="github", disable_numparse=True)


def latex_text(text: str) -> str:
    text = " ".join(text.splitlines()).translate(str.maketrans(_LATEX))
    return re.sub(r"(?<!\S)-(?=\d)", "$-$", text)  # a minus, not a hyphen


def latex(rows: list[Row], notes: list[str]) -> str:
    """A booktabs table of the columns that hold anything, under its notes as comments."""
    columns = [column for column in _columns(rows) if any(row.get(column) is not None for row in rows)]
    sides = "".join("l" if column in ("env", "setting") else "r" for column in columns)
    cells = [columns] + [[cell(row.get(column)) for column in columns] for row in rows]
    return booktabs([list(map(latex_text, line)) for line in cells], sides, notes)


def booktabs(cells: list[list[str]], sides: str, notes: list[str]) -> str:
    """A table of cells that are LaTeX already."""
    head, *body = [" & ".join(line) + r" \\" for line in cells]
    comments = ["% " + " ".join(note.splitlines()) for note in [r"Needs \usepackage{booktabs}.", *notes]]
    lines = [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(comments + lines) + "\n"
