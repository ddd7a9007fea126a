"""Methods compared over tasks and seeds, by the interquartile mean of Agarwal et al. (2021)."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from amago_like.errors import ConfigError
from amago_like.intervals import Interval, are_successes, interval_of_mean
from amago_like.report.groups import Group
from amago_like.report.runs import Run
from amago_like.report.series import SCORE


class Estimate(NamedTuple):
    """`interval` is the 95% one. There is none unless every task has several runs."""

    value: float
    interval: Interval | None
    runs: int


@dataclass
class Comparison:
    """Scores by method and task.

    Attributes:
        overall: Each method's interquartile mean over all its runs, if it has every task.
    """

    measure: str
    tasks: list[str]
    means: dict[str, dict[str, Estimate]]
    overall: dict[str, Estimate]
    normalized: bool


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Along the last axis, of what is left without the lowest and the highest quarter."""
    cut = scores.shape[-1] // 4
    return np.sort(scores)[..., cut : scores.shape[-1] - cut].mean(-1)


def estimate(by_task: list[np.ndarray], interquartile: bool) -> Estimate:
    """Return the mean over the tasks, or the interquartile mean of all their scores."""
    scores, groups = np.concatenate(by_task), [own.tolist() for own in by_task]
    interval = interval_of_mean(groups)
    if not interquartile:
        return Estimate(float(np.mean([own.mean() for own in by_task])), interval, len(scores))
    value = float(interquartile_mean(scores))
    if interval is not None and are_successes(groups):  # the success rate decides the IQM
        share_cut = (len(scores) // 4) / len(scores)
        low, high = np.clip((np.array(interval) - share_cut) / (1 - 2 * share_cut), 0, 1).tolist()
        interval = min(low, value), max(high, value)
    elif interval is not None:
        interval = interval_of_mean(_pseudo_values(by_task))
    return Estimate(value, interval, len(scores))


def _pseudo_values(by_task: list[np.ndarray]) -> list[list[float]]:
    """Return values whose mean is the interquartile mean, and has its variance (Yuen, 1974).

    The outer quarters are winsorized: they are moved in to the nearest score that is kept.
    """
    scores = np.sort(np.concatenate(by_task))
    cut = len(scores) // 4
    kept = len(scores) - 2 * cut
    # The few scores of a small middle half may lie close by chance, so fewer are moved.
    moved = max(0, cut - 1)
    groups = []
    for own in by_task:
        winsorized = own.clip(scores[moved], scores[-1 - moved])
        weight = len(own) * len(by_task) / kept
        groups.append(
            (interquartile_mean(scores) + weight * (winsorized - winsorized.mean())).tolist()
        )
    return groups


def key_of(run: Run, metric: str | None) -> str | None:
    """`metric` is a logged key, one of `val/` without its panel, or one that the env logs."""
    if metric is None:
        return SCORE
    of_envs = sorted(key for key in run.series if key.startswith(f"val/Average {metric} in "))
    if len(of_envs) > 1:
        raise ConfigError(f"{run.name} has '{metric}' for several envs. Name one: {of_envs}.")
    return next((key for key in (metric, f"val/{metric}", *of_envs) if key in run.series), None)


def compare(groups: list[Group], metric: str | None, normalize: bool) -> Comparison:
    """Of the finished runs: their final scores, or the last values of `metric`."""
    scores: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    marks: dict[str, list[float | None]] = {}
    for group in groups:
        values = [
            run.final_score if metric is None else run.latest(key_of(run, metric) or "")
            for run in group.runs
            if run.finished
        ]
        if found := [value for value in values if value is not None]:
            task = group.task
            scores[group.method][task] = np.array(found)
            own = [
                group.runs[0].setting(f"Evaluator.{end}_score") for end in ("random", "reference")
            ]
            if task not in marks or marks[task].count(None) > own.count(None):
                marks[task] = [None, None] if metric else own
    ranges = {
        task: _range(task, scores, *ends) if normalize else (0, 1) for task, ends in marks.items()
    }
    means = {m: {t: estimate([x], False) for t, x in own.items()} for m, own in scores.items()}
    overall = {
        method: estimate([(own[t] - low) / span for t, (low, span) in ranges.items()], True)
        for method, own in scores.items()
        if len(own) == len(ranges)
    }
    return Comparison(metric or "Score", list(ranges), means, overall, normalize)


def _range(
    task: str, scores: dict[str, dict[str, np.ndarray]], low: float | None, high: float | None
) -> tuple[float, float]:
    """Where 0 lies, and how far from it 1 does."""
    everyone = np.concatenate([own[task] for own in scores.values() if task in own])
    low = float(everyone.min()) if low is None else low
    return low, abs((float(everyone.max()) if high is None else high) - low) or 1.0
