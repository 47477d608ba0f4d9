"""The charts."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from bench.output import Row


def panels(count: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def ablation(rows: list[Row], machine: Row, path: Path) -> None:
    names = list(dict.fromkeys(row["script"] for row in rows))
    figure, axes = panels(len(names), 2, 5.5, 3.2)
    for name, axis in zip(names, axes):
        own = [row for row in rows if row["script"] == name]
        labels = [row["mode"].replace("baseline+", "").replace("+", " + ").replace("_", "-") for row in own[:-1]]
        labels = ["the defaults" if label == "eager" else label for label in labels]
        labels += [f"{own[-1]['mode'].replace('+', ' + ')} + the defaults"]
        ratios = np.array([row["ratio"] for row in own])
        rounds = np.array([row["_rates"] for row in own]) / own[0]["_rates"]
        errors = np.abs([ratios - rounds.min(1), rounds.max(1) - ratios])
        colours = ["0.6"] + ["#9ecae1"] * (len(own) - 2) + ["#08519c"]
        bars = axis.barh(labels, ratios, xerr=errors, color=colours, ecolor="0.3")
        axis.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=3)
        axis.invert_yaxis()
        axis.set(title=f"{name}: {own[0]['steps/s']:,.0f} to {own[-1]['steps/s']:,.0f} steps/s")
        axis.set_xlim(0, 1.18 * rounds.max())
    figure.supxlabel(f"Speed over --baseline; whiskers span the rounds. {machine.get('gpu', machine['cpu'])}", size=10)
    figure.savefig(path, dpi=100)


def curves(groups: dict[str, dict[str, list[Row]]], x: str, label: str, path: Path) -> None:
    """A panel per env, and in it a mean over seeds with its 95% t interval for each setting."""
    figure, axes = panels(len(groups), 2 if len(groups) == 4 else 3, 5, 3.6)
    for (env, settings), axis in zip(groups.items(), axes):
        for name, runs in settings.items():
            grid = np.linspace(min(run[x][0] for run in runs), np.median([run[x][-1] for run in runs]), 100)
            returns = np.array([np.interp(grid, run[x], run["returns"]) for run in runs])
            mean = returns.mean(0)
            axis.plot(grid, mean, label=f"{name} (n={len(runs)})")
            if len(runs) > 1:
                half = stats.t.ppf(0.975, len(runs) - 1) * stats.sem(returns)
                band = np.clip([mean - half, mean + half], returns.min(), returns.max())
                axis.fill_between(grid, *band, alpha=0.2, linewidth=0)
        axis.set(title=env, xlabel=label, ylabel="training return")
        axis.ticklabel_format(axis="x", scilimits=(-3, 4))
        axis.legend(fontsize=8, frameon=False)
    figure.savefig(path, dpi=90)
