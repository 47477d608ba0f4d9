"""The learning curves of a report."""

from pathlib import Path

import numpy as np
from scipy import stats

from ..output import Row
from ..plots import panels


def curves(groups: dict[str, dict[str, list[Row]]], x: str, label: str, path: Path) -> None:
    """A panel per env, and in it a mean over seeds with its 95% t interval for each setting."""
    figure, axes = panels(len(groups), 2 if len(groups) == 4 else 3, 5, 3.6)
    colours: dict[str, str] = {}
    for (env, settings), axis in zip(groups.items(), axes):
        labels, seen = [], set()
        for name, runs in settings.items():
            family = (
                f"{runs[0]['script']} {runs[0]['mode']}"  # one colour in every panel; more of its settings get more
            )
            colour = colours.setdefault(f"more {name}" if family in seen else family, f"C{len(colours)}")
            seen.add(family)
            labels.append(f"{name} (n={len(runs)})")
            grid = np.linspace(min(run[x][0] for run in runs), np.median([run[x][-1] for run in runs]), 100)
            returns = np.array([np.interp(grid, run[x], run["returns"]) for run in runs])
            mean = returns.mean(0)
            axis.plot(grid, mean, color=colour)
            if len(runs) > 1:
                half = stats.t.ppf(0.975, len(runs) - 1) * stats.sem(returns)
                band = np.clip([mean - half, mean + half], returns.min(), returns.max())
                axis.fill_between(grid, *band, color=colour, alpha=0.2, linewidth=0)
        axis.set(title=env, xlabel=label, ylabel="training return")
        axis.ticklabel_format(axis="x", scilimits=(-3, 4))
        for text in axis.legend(axis.lines, labels, fontsize=8, frameon=False).get_texts():
            text.set_parse_math(False)
    figure.savefig(path, dpi=90)
