"""The chart of an ablation."""

import statistics
from pathlib import Path
from typing import Any

from briskrl.common.plots import panels, save
from briskrl.common.tables import Row

_RIVALS = {"sb3": ("Stable-Baselines3", "0.75"), "sbx": ("SBX", "0.5"), "rltools": ("RLtools", "#E69F00")}


def ablation(rows: list[Row], peers: list[Row], machine: Row, path: Path) -> None:
    """A panel for each script. With `peers`, those of the scripts that are raced, and one for the race."""
    names = list(dict.fromkeys(row["script"] for row in rows))
    figure, axes = panels(len(names), 2, 5.5, 2.3)
    for name, axis in zip(names, axes):
        _switches(axis, [row for row in rows if row["script"] == name and "its gain" not in row])
    if peers:
        grid = figure.add_gridspec(len(names) // 2 + len(names) % 2 + 1, 2)
        for i, axis in enumerate(axes):
            axis.set_subplotspec(grid[i // 2, i % 2])
        _peers(figure.add_subplot(grid[-1, :]), peers)
        figure.set_figheight(figure.get_figheight() + 2.8)
    figure.supxlabel(f"Each switch is over --baseline. {machine.get('gpu', machine['cpu'])}", size=10)
    save(figure, path, dpi=100)


def _switches(axis: Any, rows: list[Row]) -> None:
    labels = ["--" + row["mode"].replace("baseline+", "").replace("_", "-") for row in rows[:-1]]
    labels = ["the defaults" if label == "--eager" else label for label in labels]
    labels += [f"the defaults, --{rows[-1]['mode'].replace('+', ' --')}"]
    ratios = [row["ratio"] for row in rows]
    bars = axis.barh(labels, ratios, color=["0.6", *["#9ecae1"] * (len(rows) - 2), "#08519c"])
    axis.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=3)
    axis.invert_yaxis()
    axis.set_title(f"{rows[0]['script']}: {rows[0]['steps/s']:,.0f} to {rows[-1]['steps/s']:,.0f} steps/s")
    axis.set_xlim(0, 1.18 * max(ratios))


def _over_ours(rates: dict[str, list[float]], name: str) -> float:
    return statistics.median(theirs / ours for theirs, ours in zip(rates[name], rates["ours"]))


def _peers(axis: Any, cases: list[Row]) -> None:
    for place, (key, (label, colour)) in enumerate([*_RIVALS.items(), ("ours", ("BriskRL", "#08519c"))]):
        found = {i + 0.2 * place - 0.3: _over_ours(case["_rates"], key) for i, case in enumerate(cases) if key in case}
        axis.bar_label(axis.bar([*found], [*found.values()], 0.19, color=colour, label=label), fmt="%.2f", size=8)
    axis.set_xticks(range(len(cases)), [case["case"] for case in cases])
    axis.set_title("Steps a second, over ours")
    axis.spines[["top", "right"]].set_visible(False)
    axis.margins(y=0.3)
    axis.legend(ncols=4, frameon=False, loc="upper left")
