"""Decides which charts a report has, and computes their data. `drawing` makes the pictures."""

import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from amago_like.engine.acting.predictions import PREDICTED, REAL
from amago_like.engine.logging.reporting import natural_order
from amago_like.report.aggregates import Comparison, baseline, key_of
from amago_like.report.groups import Group, split_by
from amago_like.report.runs import TRAINING_RETURN, RunRecord
from amago_like.report.series import SCORE, downsample, number
from amago_like.system.intervals import interval_of_mean

ATTEMPT = "Attempt"
_AXES = {"Frames": "total_frames", "Updates": "gradient_steps", "Seconds": "seconds"}
# The envs that come from AMAGO call an attempt an episode or a trial.
_BY_ATTEMPT = re.compile(r"val/Average (?:Attempt|Episode|Trial) (\d{1,6}) (Return|Success) in .*")
# Each table goes from a pattern of logged keys to the title of their charts.
_SUITES = {r"suite/(.+)/Score": r"Suite \1"}
_DIAGNOSTICS = {
    r"train-rollout/Episode Length": "Episode Length",
    r"train-steps/(Exploration|.*Action.*)": r"\1",
    r"train-update/(Q\(s, a\)|Value|Policy Entropy|.*Grad Norm)": r"\1",
}
_LOSSES = {
    r"train-update/Loss": "Training loss",
    r"val/Loss": "Held-out loss",
    r"train-update/(.+) Loss(.*)": r"\1 loss\2",
}
_OF_AN_ENV = re.compile(r"val/Average (?!Total Return|(?:Attempt|Episode|Trial) \d)(.+?) in .+")
_MAX_ENV_METRICS = 12
MAX_POINTS = 120

Points = dict[float, float]


class Curve(NamedTuple):
    """The points of a line. `x` is strictly increasing."""

    x: np.ndarray
    y: np.ndarray


@dataclass
class SeedCurves:
    """A group's curves, with their mean and its confidence band.

    Attributes:
        averaged: The number of curves behind the mean.
        mean: It spans the range that all of those cover, and is empty if they do not overlap.
        band: The (2, points) lower and upper ends of the 95% interval. One run has none.
    """

    curves: list[Curve]
    averaged: int
    mean: Curve
    band: np.ndarray | None = None


@dataclass(eq=False)
class LineChart:
    """A chart of each group's curves.

    Attributes:
        levels: Horizontal lines, by name.
        real_returns: Curves that are drawn dotted, beside those of the predicted returns.
    """

    title: str
    x_label: str
    y_label: str
    curves: dict[Group, SeedCurves]
    levels: dict[str, float] = field(default_factory=dict)
    real_returns: dict[Group, SeedCurves] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.title if self.x_label == ATTEMPT else f"{self.title} by {self.x_label.lower()}"


@dataclass(eq=False)
class TimeChart:
    """Stacked bars of each group's mean seconds in each activity."""

    seconds: dict[Group, dict[str, float]]
    title = name = "Time by activity"


@dataclass(eq=False)
class IntervalChart:
    """Each method's interquartile mean. Its entry in `groups` gives its colour and its name."""

    comparison: Comparison
    groups: dict[str, Group]
    title = name = "Interquartile mean"


Chart = LineChart | TimeChart | IntervalChart


@dataclass
class Section:
    """The charts under one heading of the page."""

    title: str
    charts: Sequence[Chart]
    caption: str
    small: bool = False


def curve_of(values: Mapping[float, float]) -> Curve:
    """Sort the points by x, and downsample them if there are too many to draw."""
    points = np.array(sorted(values.items()), float)
    return Curve(*downsample(points, MAX_POINTS).T)


def average_seeds(group: Group, curves: Mapping[RunRecord, Curve]) -> SeedCurves:
    """Average the curves. Seeds seldom log at the same x, so each is interpolated first."""
    everyone = list(curves.values())
    averaged = [curves[run] for run in group.averaged if run in curves] or everyone
    if len(averaged) == 1:
        return SeedCurves(everyone, 1, averaged[0])
    start = max(curve.x[0] for curve in averaged)
    stop = min(curve.x[-1] for curve in averaged)
    x = np.unique(np.concatenate([curve.x for curve in averaged]))
    x = x[(start <= x) & (x <= stop)]
    if len(x) > MAX_POINTS:
        x = np.linspace(start, stop, MAX_POINTS)
    values = np.array([np.interp(x, *curve) for curve in averaged])
    intervals = [interval_of_mean([column]) for column in values.T.tolist()]
    band = np.array(intervals).T if intervals else None
    return SeedCurves(everyone, len(averaged), Curve(x, values.mean(0)), band)


def _curves(groups: list[Group], read: Callable[[RunRecord], Points]) -> dict[Group, SeedCurves]:
    """Read each run's points, and average them for each group that has any."""
    found = {}
    for group in groups:
        points = {run: read(run) for run in group.runs}
        curves = {run: curve_of(own) for run, own in points.items() if own}
        if curves:
            found[group] = average_seeds(group, curves)
    return found


def _logged(key: str, axis: str, run: RunRecord) -> Points:
    """Return a logged series against an axis. Of two values at one x, the later is kept."""
    if axis == "Frames" and not run.reached.total_frames:
        return {}
    points = run.series.get(key_of(run, key) or "", ())
    return {getattr(moment, _AXES[axis]): value for moment, value in points}


def _charts_of(
    groups: list[Group], key: str, title: str, y_label: str, axes: Sequence[str]
) -> list[LineChart]:
    """Chart a logged key against each of the axes for which it has points."""
    curves = {axis: _curves(groups, partial(_logged, key, axis)) for axis in axes}
    return [LineChart(title, axis, y_label, own) for axis, own in curves.items() if own]


def _progress_axes(groups: list[Group], key: str) -> list[str]:
    """Return the axes that show progress. A run on fixed data has updates, but no frames."""
    reached = [run.reached for group in groups for run in group.runs if key in run.series]
    offline = any(moment.gradient_steps and not moment.total_frames for moment in reached)
    return ["Frames", "Updates"] if offline else ["Frames"]


def _by_attempt(measure: str, run: RunRecord) -> Points:
    """Return the latest evaluation's value at each attempt, averaged over env names."""
    latest = []
    for key, points in run.series.items():
        match = _BY_ATTEMPT.fullmatch(key)
        if match and match[2] == measure:
            latest.append((int(match[1]), *points[-1]))
    newest = max((moment for _, moment, _ in latest), default=None)
    counts_from_zero = any(attempt == 0 for attempt, _, _ in latest)
    values = defaultdict(list)
    for attempt, moment, value in latest:
        if moment == newest:
            values[attempt + 1 if counts_from_zero else attempt].append(value)
    return {attempt: statistics.fmean(own) for attempt, own in values.items()}


def _mean_over_envs(metric: str, run: RunRecord) -> Points:
    values = defaultdict(list)
    for key, points in run.series.items():
        if key.startswith(f"val/Average {metric} in "):
            for moment, value in points:
                values[moment].append(value)
    return {moment.total_frames: statistics.fmean(own) for moment, own in sorted(values.items())}


def _activities(run: RunRecord) -> dict[str, float]:
    """Return the seconds of each activity, from the summary or, for a live run, from the log."""
    recorded = run.summary.get("seconds_by_activity")
    total = run.reached.seconds
    if not isinstance(recorded, dict):
        recorded = {}
        for key, points in run.series.items():
            if match := re.fullmatch(r"time/(.+) \(seconds\)", key):
                moment, recorded[match[1]] = points[-1]
                total = moment.seconds
    seconds = {name: max(0.0, number(value) or 0.0) for name, value in recorded.items()}
    # A run's seconds leave evaluation out.
    rest = total - sum(value for name, value in seconds.items() if name != "evaluation")
    return seconds | {"other": max(0.0, rest)} if any(seconds.values()) else {}


def _time_charts(groups: list[Group]) -> list[TimeChart]:
    means: dict[Group, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for group in groups:
        timed = [seconds for seconds in map(_activities, group.averaged) if seconds]
        for seconds in timed:
            for name, value in seconds.items():
                means[group][name] += value / len(timed)
    return [TimeChart(means)] if means else []


def score_charts(
    groups: list[Group], metric: str | None = None, references: Mapping[str, float] | None = None
) -> list[LineChart]:
    """Chart a single task's score against each axis, or each of several tasks against one."""
    by_task = split_by(groups, lambda group: group.task)
    name = metric or "Score"
    charts = []
    for task, own in by_task.items():
        axes = _progress_axes(own, SCORE)
        title, axes = (name, [*axes, "Seconds"]) if len(by_task) == 1 else (task, axes[-1:])
        runs = [run for group in own for run in group.runs]
        levels = {}
        for label, kind in (("random play", "random"), ("reference", "reference")):
            score = baseline(runs, kind)
            if metric is None and score is not None:
                levels[label] = score
        for chart in _charts_of(own, metric or SCORE, title, name, axes):
            chart.levels = levels | dict(references or {})
            charts.append(chart)
    return charts


def _logged_keys(groups: list[Group]) -> list[str]:
    keys = {key for group in groups for run in group.runs for key in run.series}
    return sorted(keys, key=natural_order)


def _charts_matching(
    groups: list[Group], titles: dict[str, str], y_label: str, suffix: str = ""
) -> list[LineChart]:
    """Chart each logged key that one of the patterns in `titles` matches."""
    charts = []
    for (pattern, title), key in itertools.product(titles.items(), _logged_keys(groups)):
        if match := re.fullmatch(pattern, key):
            by_updates = key.startswith(("train-update/", "val/"))
            axes = ["Updates"] if by_updates else _progress_axes(groups, key)
            charts += _charts_of(groups, key, match.expand(title) + suffix, y_label, axes)
    return charts


def _attempt_charts(groups: list[Group], suffix: str) -> list[LineChart]:
    charts = []
    for measure, y_label in (("Return", "Return"), ("Success", "Success rate")):
        if curves := _curves(groups, partial(_by_attempt, measure)):
            charts.append(LineChart(f"{measure} by attempt{suffix}", ATTEMPT, y_label, curves))
    return charts


def _prediction_charts(groups: list[Group], suffix: str) -> list[LineChart]:
    title = f"Predicted return{suffix}"
    charts = _charts_of(groups, f"train-steps/{PREDICTED}", title, "Return", ["Frames"])
    for chart in charts:
        chart.real_returns = _curves(groups, partial(_logged, f"train-steps/{REAL}", "Frames"))
    return charts


def _env_metric_charts(groups: list[Group]) -> list[LineChart]:
    matches = map(_OF_AN_ENV.fullmatch, _logged_keys(groups))
    names = list(dict.fromkeys(match[1] for match in matches if match))
    return [
        LineChart(name, "Frames", "", _curves(groups, partial(_mean_over_envs, name)))
        for name in names[:_MAX_ENV_METRICS]
    ]


def plan_sections(
    groups: list[Group],
    comparison: Comparison,
    metric: str | None = None,
    references: Mapping[str, float] | None = None,
) -> list[Section]:
    """Return the sections of the page that have any charts."""
    by_task = split_by(groups, lambda group: group.task)
    learning = score_charts(groups, metric, references)
    suites, attempts, predictions = [], [], []
    for task, own in by_task.items():  # returns have a scale of their own in each task
        suffix = f" on {task}" if len(by_task) > 1 else ""
        axes = ["Frames"] if len(by_task) > 1 else ["Frames", "Seconds"]
        learning += _charts_of(own, TRAINING_RETURN, f"Training return{suffix}", "Return", axes)
        suites += _charts_matching(own, _SUITES, "Score", suffix)
        attempts += _attempt_charts(own, suffix)
        predictions += _prediction_charts(own, suffix)
    losses = _charts_matching(groups, _LOSSES, "Loss")
    overall = []
    has_intervals = any(one.interval for one in comparison.overall.values())
    if has_intervals and len(comparison.tasks) * len(comparison.means) > 1:
        overall.append(IntervalChart(comparison, {group.method: group for group in groups}))

    sections = [
        Section(
            "Learning curves",
            learning,
            "The score is that of each validation. Seconds count collecting and training, without "
            "start-up and evaluation. Training returns include exploration noise.",
        ),
        Section("Over all tasks", overall, "Each method's interquartile mean and 95% interval."),
        Section(
            "Self-play",
            _charts_of(groups, "self-play/Rating", "Rating", "Elo", ["Updates"]),
            "Each version's Elo rating, from its games against earlier ones. Random play has 0.",
        ),
        Section("Suites", suites, "The score on each named evaluation suite."),
        Section("Attempts", attempts, "A rise in the latest evaluation shows in-context learning."),
        Section(
            "Diagnostics",
            predictions + _charts_matching(groups, _DIAGNOSTICS, "") + _env_metric_charts(groups),
            "Predicted returns are the critic's, at the start of training episodes. Actions are "
            "the policy's, before exploration. The env's own metrics are those of validations.",
            small=True,
        ),
        Section("Losses", losses, "Long curves are smoothed.", small=True),
        Section("Time", _time_charts(groups), "The mean over each group's runs."),
    ]
    return [section for section in sections if section.charts]
