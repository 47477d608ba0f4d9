"""Scores across envs, after Agarwal et al., 2021 (arxiv.org/abs/2108.13264).

A setting's scores are one array of seeds for each env. Resampling each array apart is the stratified bootstrap.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import stats

from ..common import tables
from ..common.errors import UserError
from ..common.tables import Row
from . import labels, results
from .results import Groups

Range = tuple[float, float]  # the values that an env's scores of 0 and 1 stand for


def iqm(*scores: np.ndarray, axis: int = -1) -> np.ndarray:
    """The mean of the middle half of all runs."""
    return stats.trim_mean(np.concatenate(scores, axis), 0.25, axis)


def median(*scores: np.ndarray, axis: int = -1) -> np.ndarray:
    """Of the envs' means."""
    return np.median([x.mean(axis) for x in scores], axis=0)


def mean(*scores: np.ndarray, axis: int = -1) -> np.ndarray:
    """Of the envs' means."""
    return np.mean([x.mean(axis) for x in scores], axis=0)


def optimality_gap(*scores: np.ndarray, axis: int = -1) -> np.ndarray:
    """How far a run falls short of a score of 1, on average. A score above 1 earns nothing."""
    return 1 - mean(*[np.minimum(x, 1) for x in scores], axis=axis)


def profile(scores: Sequence[np.ndarray], thresholds: np.ndarray) -> Row:
    """The share of an env's runs that score above each threshold, averaged over the envs, with its interval."""
    above = [(x[:, None] > thresholds).astype(float) for x in scores]  # [seeds, thresholds] for each env
    curve = {"thresholds": thresholds, "share": mean(*above, axis=0)}
    if min(map(len, scores)) > 1:
        curve["low"], curve["high"] = _bootstrap(mean, above, resamples=2000)
    return {name: x.tolist() for name, x in curve.items()}


def improvement(*scores: np.ndarray, axis: int = -1) -> np.ndarray:
    """The chance that a run of X beats one of Y on a random env, a tie counting half. X's arrays, then Y's."""
    envs = len(scores) // 2
    chances = []
    for x, y in zip(scores[:envs], scores[envs:]):
        wins = np.sign(x[..., :, None] - y[..., None, :])  # [..., X's seeds, Y's seeds]
        chances.append((wins.mean((-2, -1)) + 1) / 2)
    return np.mean(chances, axis=0)


def interval(statistic: Callable, scores: Sequence[np.ndarray]) -> Range | None:
    """The 95% percentile interval. None unless every env has two seeds."""
    if min(map(len, scores)) < 2:
        return None
    low, high = _bootstrap(statistic, scores)
    return float(low), float(high)


def band(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The interval of the mean at each step, from values [seeds, steps]. Every step draws the same seeds."""
    return _bootstrap(np.mean, [values])


def _bootstrap(
    statistic: Callable, scores: Sequence[np.ndarray], resamples: int = 9999
) -> tuple[np.ndarray, np.ndarray]:
    result = stats.bootstrap(scores, statistic, n_resamples=resamples, method="percentile", batch=1000, rng=0)
    return result.confidence_interval


def spelled(bounds: Range | None) -> str | None:
    return " to ".join(map(tables.cell, bounds)) if bounds else None


def default_range(group: dict[str, list[Row]]) -> Range:
    values = [value for runs in group.values() for run in runs for value in (*run["returns"], run["final"])]
    return min(values), max(values)


def _scores(runs: list[Row], bounds: Range) -> np.ndarray:
    low, high = bounds
    finals = np.array([run["final"] for run in runs])
    return (finals - low) / (high - low or 1)


def compare(groups: Groups, ranges: dict[str, Range], against: str | None) -> tuple[list[Row], list[str]]:
    """A row for each setting that ran on every env, and notes that say how to read them."""
    everywhere = [name for name in labels.names(groups) if all(name in group for group in groups.values())]
    if not everywhere:
        return [], ["No setting ran on every env, so there is no score across envs."]
    rival, *more = labels.matching(against, everywhere) if against else everywhere[:1]
    if more:
        raise UserError(f"--against fits both {rival} and {more[0]}. Give more of its words.")
    bounds = {env: ranges.get(env) or default_range(group) for env, group in groups.items()}
    scores = {name: [_scores(groups[env][name], bounds[env]) for env in groups] for name in everywhere}

    pooled = np.concatenate([x for own in scores.values() for x in own])
    thresholds = np.linspace(min(pooled.min(), 0), max(pooled.max(), 1), 101)

    rows = []
    for name, own in scores.items():
        row: Row = {"setting": name, "runs": sum(map(len, own))}
        for measure, statistic in {"IQM": iqm, "median": median, "mean": mean, "gap": optimality_gap}.items():
            row |= _estimate(measure, statistic, own)
        row["_profile"] = profile(own, thresholds)
        if name != rival:
            row |= _estimate("P(higher)", improvement, own + scores[rival])
        rows.append(row)
    return rows, _notes(groups, everywhere, rival, bounds, ranges)


def _estimate(name: str, statistic: Callable, scores: list[np.ndarray]) -> Row:
    bounds = interval(statistic, scores)
    return {name: float(statistic(*scores)), f"{name} 95%": spelled(bounds), f"_{name}": bounds}


def _notes(groups: Groups, shown: list[str], rival: str, bounds: dict[str, Range], given: dict) -> list[str]:
    scales = "; ".join(f"{env} {spelled(pair)}" for env, pair in bounds.items())
    notes = [f"Each env's final values are scaled so that these become 0 and 1: {scales}."]
    if bounds.keys() - given.keys():
        notes.append("Where --ranges gives none, those are the lowest and highest points of any run's curve.")
    notes.append("The median and the mean are of the envs' means. The gap is how far a run is below 1, on average.")
    if len(shown) > 1:
        notes.append(f"P(higher) is the chance that a run ends higher than a run of {rival}, on a random env.")
    for name in shown:
        if len({len(group[name]) for group in groups.values()}) > 1:
            notes.append(f"{name} has more seeds on some envs, which weigh more in its IQM.")
        if differences := results.varied([group[name][0] for group in groups.values()]):
            notes.append(f"{name} differs between envs in {', '.join(sorted(differences))}.")
    return notes + [f"{name} didn't run on every env." for name in labels.names(groups) if name not in shown]
