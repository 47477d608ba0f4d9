"""The figures of a report, sized and lettered for print."""

import itertools
import math
import textwrap
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy import ndimage

from ..common.plots import panels, save
from ..common.tables import Row
from . import aggregate, labels
from .results import Groups

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's, less yellow
_BANDS = {
    "interval": ", with its 95% bootstrap interval",
    "stderr": " ± one standard error",
    "seeds": "; a thin line is one seed",
    "none": "",
}
_DASHES = ("-", "--", ":", "-.")
_PRINT: Any = {
    "font.size": 8,
    "axes.titlesize": 9,
    "legend.title_fontsize": 7,
    "lines.linewidth": 1.3,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "savefig.dpi": 300,
    "text.parse_math": False,  # a user's $ is a dollar
}


def _styles(names: list[str]) -> dict[str, dict]:
    looks = itertools.cycle(itertools.product(_DASHES, _COLOURS))
    return {name: {"linestyle": dash, "color": colour} for name, (dash, colour) in zip(names, looks)}


def _captions(groups: Groups) -> dict[str, str]:
    """Each setting's name, without the script and mode where all have the same."""
    names = labels.names(groups)
    run = next(run for group in groups.values() for runs in group.values() for run in runs)
    shared = f"{run['script']} {run['mode']} "
    prefix = shared if all(name.startswith(shared) for name in names) else ""
    return {name: textwrap.fill(name.removeprefix(prefix), 56) for name in names}


@matplotlib.rc_context(_PRINT)
def curves(
    groups: Groups,
    x: str,
    label: str,
    path: Path,
    y_label: str = "training return",
    smooth: int = 1,
    band: str = "interval",
) -> None:
    """A panel per env, and in it each setting's mean over seeds, with their spread as `band` says."""
    columns = 2 if len(groups) in (1, 2, 4) else 3
    figure, axes = panels(len(groups), columns, 6.8 / columns, 2.3)  # inches: a page's width, or half for one
    styles = _styles(labels.names(groups))
    for (env, group), axis in zip(groups.items(), axes):
        for name, runs in group.items():
            _draw(axis, runs, x, smooth, styles[name], band, shade=0.18 if len(group) < 6 else 0.07)
        axis.set(title=env.rpartition(":")[2], xlabel=label)
        if axis.get_subplotspec().is_first_col():
            axis.set_ylabel(y_label)
        axis.grid(color="0.92", linewidth=0.6)
        axis.set_axisbelow(True)
        axis.locator_params(nbins=5)
        if x == "steps":
            axis.xaxis.set_major_formatter(matplotlib.ticker.EngFormatter(sep=""))
    _legend(figure, _captions(groups), styles, _method(groups, band))
    save(figure, path)


def _draw(axis: Any, runs: list[Row], x: str, smooth: int, style: dict, band: str, shade: float) -> None:
    """Seeds are compared at equal steps, even against time: one that compiled for longer would hide the others."""
    first = max(run["steps"][0] for run in runs)  # before it, some seed has no value
    last = max(first, np.median([run["steps"][-1] for run in runs]))
    steps = np.unique(np.clip(np.concatenate([run["steps"] for run in runs]), first, last))
    if len(steps) > 200:
        steps = np.linspace(first, last, 200)
    grid = np.median([np.interp(steps, run["steps"], run[x]) for run in runs], axis=0)
    smoothed = [ndimage.uniform_filter1d(np.array(run["returns"], float), smooth, mode="nearest") for run in runs]
    values = np.array([np.interp(steps, run["steps"], curve) for run, curve in zip(runs, smoothed)])  # [seeds, steps]
    mean = values.mean(0)
    axis.plot(grid, mean, marker="o" if len(grid) == 1 else None, markersize=4, **style)
    if len(runs) == 1 or band == "none":
        return
    if band == "seeds":
        axis.plot(grid, values.T, marker="." if len(grid) == 1 else None, linewidth=0.5, alpha=0.45, **style)
        return
    error = values.std(0, ddof=1) / math.sqrt(len(runs))
    low, high = aggregate.band(values) if band == "interval" else (mean - error, mean + error)
    if len(grid) == 1:
        axis.vlines(grid, low, high, color=style["color"])
    else:
        axis.fill_between(grid, low, high, color=style["color"], alpha=shade, linewidth=0)


def _method(groups: Groups, band: str) -> str:
    counts = {len(runs) for group in groups.values() for runs in group.values()}
    if counts == {1}:
        return "One seed"
    seeds = str(*counts) if len(counts) == 1 else f"{min(counts)} to {max(counts)}"
    return f"Mean of {seeds} seeds{_BANDS[band]}"


def _legend(figure: Figure, captions: dict[str, str], styles: dict[str, dict], title: str) -> None:
    """Under the panels, in as many columns as fit. The figure grows to hold it."""
    longest = max(len(line) for caption in captions.values() for line in caption.splitlines() or [""])
    columns = int(np.clip(figure.get_figwidth() // (0.55 + 0.06 * longest), 1, len(captions)))
    rows = math.ceil(len(captions) / columns)
    lines = [Line2D([], [], **styles[name]) for name in captions]
    place: dict[str, Any] = {"loc": "outside lower center", "ncols": math.ceil(len(captions) / rows)}
    legend = figure.legend(lines, list(captions.values()), frameon=False, handlelength=2.5, **place)
    legend.set_title(title)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


@matplotlib.rc_context(_PRINT)
def intervals(groups: Groups, rows: list[Row], path: Path) -> None:
    """Each setting's score across envs, and its chance of beating the rival, with their 95% intervals."""
    captions = _captions(groups)
    styles = _styles(labels.names(groups))
    rival = next(row["setting"] for row in rows if "P(higher)" not in row)
    titles = {"IQM": "normalised IQM", "median": "median", "mean": "mean", "gap": "optimality gap"}
    if len(rows) > 1:
        titles["P(higher)"] = textwrap.fill(f"P(higher than {captions[rival]})", 36)
    lines = max(captions[row["setting"]].count("\n") + 1 for row in rows)
    figure, axes = panels(len(titles), 2, 3.3, 0.7 + 0.22 * lines * len(rows))
    for (key, title), axis in zip(titles.items(), axes):
        for i, row in enumerate(rows):
            colour = styles[row["setting"]]["color"]
            if row.get(f"_{key}"):
                axis.hlines(i, *row[f"_{key}"], color=colour, linewidth=7, alpha=0.45)
            if key in row:
                axis.plot(row[key], i, "|", color=colour, markersize=9, markeredgewidth=1.5)
        axis.set(xlabel=title, ylim=(len(rows) - 0.5, -0.5), yticks=[])
    for axis in axes[::2]:
        axis.set_yticks(range(len(rows)), [captions[row["setting"]] for row in rows])
    for axis in axes[4:]:
        axis.set_xlim(-0.02, 1.02)
        axis.axvline(0.5, color="0.7", linewidth=0.8, zorder=0)
    save(figure, path)


@matplotlib.rc_context(_PRINT)
def profiles(groups: Groups, rows: list[Row], path: Path) -> None:
    """For each setting, the share of its runs that score above each value."""
    styles = _styles(labels.names(groups))
    figure, (axis,) = panels(1, 1, 3.4, 2.3)
    for row in rows:
        curve = row["_profile"]
        style = styles[row["setting"]]
        axis.plot(curve["thresholds"], curve["share"], **style)
        if "low" in curve:
            axis.fill_between(curve["thresholds"], curve["low"], curve["high"], color=style["color"], alpha=0.18, lw=0)
    axis.set(xlabel="normalised score", ylabel="share of runs above it", ylim=(-0.02, 1.02))
    captions = _captions(groups)
    _legend(figure, {row["setting"]: captions[row["setting"]] for row in rows}, styles, "")
    save(figure, path)
