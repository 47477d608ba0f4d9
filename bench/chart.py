"""Draw the JSON of `peers`: each contestant's steps a second, with a panel for each case."""

import dataclasses
import json
from pathlib import Path

import tyro

from briskrl.common import extras

_BARS = {
    "sb3": ("Stable-Baselines3", "0.75"),
    "sbx": ("SBX", "0.55"),
    "baseline": ("--baseline", "#c6dbef"),
    "compile+no_cudagraphs": ("--compile --no-cudagraphs", "#9ecae1"),
    "cudagraphs": ("--cudagraphs", "#4292c6"),
    "ours": ("--compile", "#08519c"),
}


_TASKS = {"cheetah": "HalfCheetah", "cartpole": "CartPole", "pendulum": "Pendulum", "pong": "Pong"}


def _title(case: str) -> str:
    """SAC on HalfCheetah for sac-cheetah."""
    algorithm, _, task = case.partition("-")
    return f"{algorithm.upper()} on {_TASKS[task]}" if task in _TASKS else case


@dataclasses.dataclass
class Options:
    peers: tyro.conf.Positional[Path]  # the chart goes beside it


def main(options: Options) -> None:
    extras.need("`chart`", "matplotlib")
    from briskrl.common.plots import panels, save

    record = json.loads(options.peers.read_bytes())
    cases = record["rows"]
    keys = [key for key in _BARS if any(key in case for case in cases)]
    labels, colours = zip(*map(_BARS.__getitem__, keys))
    figure, axes = panels(len(cases), len(cases), 2.3, 2.5)
    for case, axis in zip(cases, axes):
        bars = axis.barh(labels, [case.get(key, 0) for key in keys], color=colours)
        axis.bar_label(bars, [f"{case[key]:,.0f}" if key in case else "" for key in keys], padding=3)
        axis.set(title=_title(case["case"]), xticks=[], xmargin=0.45)
        axis.tick_params(labelleft=axis is axes[0], left=False)
        axis.spines["bottom"].set_visible(False)
        axis.invert_yaxis()
    figure.supxlabel(f"Env steps a second, on {record['machine'].get('gpu', record['machine']['cpu'])}", size=10)
    save(figure, options.peers.with_suffix(".png"), dpi=110)
    print(f"Wrote {options.peers.with_suffix('.png')}")
