"""Decides which charts a report has, and computes their data. `drawing` makes the pictures."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from amago_like.engine.acting.predictions import PREDICTED, REAL
from amago_like.report.aggregates import Comparison, baseline, key_of
from amago_like.report.curves import SeedCurves, average_seeds, curve_of
from amago_like.report.groups import Group
from amago_like.report.runs import TRAINING_RETURN, RunRecord, natural_order
from amago_like.report.series import SCORE, number

ATTEMPT = "Attempt"
_AXES = {"Frames": "total_frames", "Updates": "gradient_steps", "Seconds": "seconds"}
# The envs that come from AMAGO call an attempt an episode or a trial.
_BY_ATTEMPT = re.compile(r"val/Average (?:Attempt|Episode|Trial) (\d{1,6}) (Return|Success) in .*")
_DIAGNOSTIC = re.compile(
    r"train-rollout/Episode Length|train-steps/(Exploration|.*Action.*)"
    r"|train-update/(Q\(s, a\)|Value|Policy Entropy|.*Grad Norm)"
)
_OF_AN_ENV = re.compile(r"val/Average (?!Total Return|(?:Attempt|Episode|Trial) \d)(.+?) in .+")
_MAX_ENV_METRICS = 12

Points = dict[float, float]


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


def _by_task(groups: list[Group]) -> dict[str, list[Group]]:
    by_task = defaultdict(list)
    for group in groups:
        by_task[group.task].append(group)
    return by_task


def score_charts(
    groups: list[Group], metric: str | None = None, references: Mapping[str, float] | None = None
) -> list[LineChart]:
    """Chart a single task's score against each axis, or each of several tasks against one."""
    by_task = _by_task(groups)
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


def _suite_charts(groups: list[Group], keys: list[str], suffix: str) -> list[LineChart]:
    charts = []
    for key in keys:
        if match := re.fullmatch(r"suite/(.+)/Score", key):
            title = f"Suite {match[1]}{suffix}"
            charts += _charts_of(groups, key, title, "Score", _progress_axes(groups, key))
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


def _diagnostic_charts(groups: list[Group], keys: list[str]) -> list[LineChart]:
    charts = []
    for key in filter(_DIAGNOSTIC.fullmatch, keys):
        panel, _, name = key.partition("/")
        axis = "Updates" if panel == "train-update" else "Frames"
        charts += _charts_of(groups, key, name, "", [axis])
    env_metrics = dict.fromkeys(match[1] for match in map(_OF_AN_ENV.fullmatch, keys) if match)
    for name in list(env_metrics)[:_MAX_ENV_METRICS]:
        curves = _curves(groups, partial(_mean_over_envs, name))
        charts.append(LineChart(name, "Frames", "", curves))
    return charts


def _loss_charts(groups: list[Group], keys: list[str]) -> list[LineChart]:
    titles = {"train-update/Loss": "Training loss", "val/Loss": "Held-out loss"}
    for key in keys:
        if key.startswith("train-update/") and "Loss" in key:
            titles.setdefault(key, key.partition("/")[2].replace(" Loss", " loss"))
    charts = []
    for key, title in titles.items():
        charts += _charts_of(groups, key, title, "Loss", ["Updates"])
    return charts


def plan_sections(
    groups: list[Group],
    comparison: Comparison,
    metric: str | None = None,
    references: Mapping[str, float] | None = None,
) -> list[Section]:
    """Return the sections of the page that have any charts."""
    logged = {key for group in groups for run in group.runs for key in run.series}
    keys = sorted(logged, key=natural_order)
    by_task = _by_task(groups)
    learning = score_charts(groups, metric, references)
    suites, attempts, predictions = [], [], []
    for task, own in by_task.items():  # returns have a scale of their own in each task
        suffix, axes = (
            (f" on {task}", ["Frames"]) if len(by_task) > 1 else ("", ["Frames", "Seconds"])
        )
        learning += _charts_of(own, TRAINING_RETURN, f"Training return{suffix}", "Return", axes)
        suites += _suite_charts(own, keys, suffix)
        attempts += _attempt_charts(own, suffix)
        predictions += _prediction_charts(own, suffix)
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
        Section("Suites", suites, "The score on each named evaluation suite."),
        Section("Attempts", attempts, "A rise in the latest evaluation shows in-context learning."),
        Section(
            "Diagnostics",
            predictions + _diagnostic_charts(groups, keys),
            "Predicted returns are the critic's, at the start of training episodes. Actions are "
            "the policy's, before exploration. The env's own metrics are those of validations.",
            small=True,
        ),
        Section("Losses", _loss_charts(groups, keys), "Long curves are smoothed.", small=True),
        Section("Time", _time_charts(groups), "The mean over each group's runs."),
    ]
    return [section for section in sections if section.charts]
