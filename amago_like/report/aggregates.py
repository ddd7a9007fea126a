"""Compares methods over tasks and seeds, by the interquartile mean of Agarwal et al. (2021)."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from amago_like.errors import ConfigError
from amago_like.report.groups import Group
from amago_like.report.runs import RunRecord
from amago_like.report.series import SCORE
from amago_like.system.intervals import Interval, are_successes, interval_of_mean


class Estimate(NamedTuple):
    """A statistic with its 95% interval, which is None unless every task has several runs."""

    value: float
    interval: Interval | None
    runs: int


@dataclass
class Comparison:
    """The scores of several methods on several tasks.

    Attributes:
        means: The mean over seeds, by method and then by task.
        overall: The interquartile mean of each method that has runs on every task.
    """

    measure: str
    tasks: list[str]
    means: dict[str, dict[str, Estimate]]
    overall: dict[str, Estimate]
    overall_title: str


def interquartile_mean(scores: np.ndarray) -> float:
    """Return the mean of the scores without their lowest and highest quarter."""
    from scipy.stats import trim_mean  # it is slow to import, and training imports this module

    return float(trim_mean(scores, 0.25))


def estimate(by_task: list[np.ndarray], interquartile: bool) -> Estimate:
    """Return the mean over the tasks, or the interquartile mean of all their scores."""
    scores = np.concatenate(by_task)
    groups = [own.tolist() for own in by_task]
    interval = interval_of_mean(groups)
    if not interquartile:
        return Estimate(float(np.mean([own.mean() for own in by_task])), interval, len(scores))
    value = interquartile_mean(scores)
    if interval is not None and are_successes(groups):  # the success rate decides the IQM
        share_cut = (len(scores) // 4) / len(scores)
        low, high = np.clip((np.array(interval) - share_cut) / (1 - 2 * share_cut), 0, 1).tolist()
        interval = min(low, value), max(high, value)
    elif interval is not None:
        interval = interval_of_mean(_pseudo_values(by_task, value))
    return Estimate(value, interval, len(scores))


def _pseudo_values(by_task: list[np.ndarray], iqm: float) -> list[list[float]]:
    """Return values whose mean is the interquartile mean, and has its variance (Yuen, 1974).

    scipy's interval of a trimmed mean would count the spread between tasks as noise, and a
    bootstrap is far too narrow with a few seeds.
    """
    scores = np.sort(np.concatenate(by_task))
    cut = len(scores) // 4
    # The few scores of a small middle half may lie close by chance, so one fewer is winsorized.
    moved = max(0, cut - 1)
    groups = []
    for own in by_task:
        winsorized = own.clip(scores[moved], scores[-1 - moved])
        weight = len(own) * len(by_task) / (len(scores) - 2 * cut)
        groups.append((iqm + weight * (winsorized - winsorized.mean())).tolist())
    return groups


def key_of(run: RunRecord, metric: str | None) -> str | None:
    """Return the logged key for `--metric`, which may be a key, or a name in `val/` or the env."""
    if metric is None:
        return SCORE
    of_envs = sorted(key for key in run.series if key.startswith(f"val/Average {metric} in "))
    if len(of_envs) > 1:
        raise ConfigError(f"{run.name} has '{metric}' for several envs. Name one: {of_envs}.")
    return next((key for key in (metric, f"val/{metric}", *of_envs) if key in run.series), None)


def compare(groups: list[Group], metric: str | None, normalize: bool) -> Comparison:
    """Compare the finished runs by their final scores, or by their last values of `metric`."""
    scores: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    runs_by_task: dict[str, list[RunRecord]] = defaultdict(list)
    for group in groups:
        runs = [run for run in group.runs if _outcome(run, metric) is not None]
        if runs:
            scores[group.method][group.task] = np.array([_outcome(run, metric) for run in runs])
            runs_by_task[group.task] += runs
    scales = {
        task: _scale(runs, metric) if normalize else (0, 1) for task, runs in runs_by_task.items()
    }
    means, overall = {}, {}
    for method, by_task in scores.items():
        means[method] = {task: estimate([own], False) for task, own in by_task.items()}
        if len(by_task) == len(scales):
            scaled = [(by_task[task] - zero) / span for task, (zero, span) in scales.items()]
            overall[method] = estimate(scaled, True)
    title = "IQM, normalised" if normalize else "IQM"
    return Comparison(metric or "Score", list(scales), means, overall, title)


def _outcome(run: RunRecord, metric: str | None) -> float | None:
    if not run.finished:
        return None
    return run.final_score if metric is None else run.latest(key_of(run, metric) or "")


def baseline(runs: list[RunRecord], kind: str) -> float | None:
    """Return the "random" or the "reference" score of a task, as the mean of its runs' settings."""
    scores = [run.setting(f"Evaluator.{kind}_score") for run in runs]
    known = [score for score in scores if score is not None]
    return float(np.mean(known)) if known else None


def _scale(runs: list[RunRecord], metric: str | None) -> tuple[float, float]:
    """Return the score of a task that counts as 0, and the distance to the one that counts as 1."""
    outcomes = np.array([_outcome(run, metric) for run in runs])
    low = None if metric else baseline(runs, "random")
    high = None if metric else baseline(runs, "reference")
    low = float(outcomes.min()) if low is None else low
    high = float(outcomes.max()) if high is None else high
    return low, abs(high - low) or 1.0
