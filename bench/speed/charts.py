"""The chart of an ablation."""

from pathlib import Path

import numpy as np

from ..output import Row
from ..plots import panels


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
        axis.set_title(f"{name}: {own[0]['steps/s']:,.0f} to {own[-1]['steps/s']:,.0f} steps/s")
        axis.set_xlim(0, 1.18 * rounds.max())
    figure.supxlabel(f"Speed over --baseline; whiskers span the rounds. {machine.get('gpu', machine['cpu'])}", size=10)
    figure.savefig(path, dpi=100)
