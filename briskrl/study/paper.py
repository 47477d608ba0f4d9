"""The table that papers print: envs by methods, with the best of each env in bold."""

import math
from pathlib import Path

import numpy as np

from ..common import files, tables
from . import aggregate, labels
from .results import Groups

Cell = tuple[float, ...]  # the mean over seeds, and with several seeds the ends of its interval


def _cell(runs: list[tables.Row]) -> Cell:
    finals = np.array([run["final"] for run in runs])
    return finals.mean(), *(aggregate.interval(np.mean, [finals]) or ())


def _decimals(cells: list[Cell]) -> int:
    """Enough for three digits of each mean, and two of each interval's width."""
    sizes = [abs(cell[0]) for cell in cells] + [10 * (cell[2] - cell[1]) for cell in cells if cell[1:]]
    return int(np.clip(2 - math.floor(math.log10(min((x for x in sizes if x > 1e-9), default=1))), 0, 6))


def write(groups: Groups, path: Path, decimals: int | None, lower_is_better: bool) -> None:
    """As Markdown and as LaTeX."""
    methods = labels.names(groups)
    table = {env: {name: _cell(runs) for name, runs in group.items()} for env, group in groups.items()}
    if decimals is None:
        decimals = _decimals([cell for row in table.values() for cell in row.values()])
    markdown = [["env", *map(tables.escaped, methods)]]
    latex = [["env", *map(tables.latex_text, methods)]]
    for env, row in table.items():
        markdown.append([tables.escaped(env)])
        latex.append([tables.latex_text(env)])
        best = (min if lower_is_better else max)(round(cell[0], decimals) for cell in row.values())
        for name in methods:
            mean, *ends = [f"{x:z.{decimals}f}" for x in row.get(name, ())] or [""]
            bold = name in row and len(row) > 1 and round(row[name][0], decimals) == best
            interval = "[{}, {}]".format(*ends) if ends else ""
            markdown[-1].append(f"{f'**{mean}**' if bold else mean} {interval}".strip())
            maths = (rf"\mathbf{{{mean}}}" if bold else mean) + (interval and rf"\ {interval}")
            latex[-1].append(maths and f"${maths}$")

    counts = sorted({len(runs) for group in groups.values() for runs in group.values()})
    seeds = " to ".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
    note = f"Mean over {seeds} seeds, and in brackets its 95% bootstrap interval."
    note += f" The {'lowest' if lower_is_better else 'highest'} mean of each env is in bold."
    files.write(path.with_suffix(".md"), f"{tables.aligned(markdown)}\n\n{note}\n")
    files.write(path.with_suffix(".tex"), tables.booktabs(latex, "l" + "r" * len(methods), [note]))
