"""Decides which charts a report has, and works out what is on them."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from amago_like.engine.acting.predictions import PREDICTED, REAL
from amago_like.report.aggregates import Comparison, key_of
from amago_like.report.curves import Bundle, bundle, curve_of
from amago_like.report.groups import Group
from amago_like.report.runs import TRAINING_RETURN, Run, natural_order, number
from amago_like.report.series import SCORE

__all__: list[str] = []

ATTEMPT = "Attempt"
_AXES = {"Frames": "total_frames", "Updates": "gradient_steps", "Seconds": "seconds"}
# The envs that come from AMAGO call an attempt an episode or a trial.
_BY_ATTEMPT = re.compile(r"val/Average (?:Attempt|Episode|Trial) (\d{1,6}) (Return|Success) in .*")
_DIAGNOSTIC = re.compile(
    r"train-rollout/(Episode Length)|train-steps/(Exploration|.*Action.*)"
    r"|train-update/(Q\(s, a\)|Value|Policy Entropy|.*Grad Norm)"
)
_OF_AN_ENV = re.compile(r"val/Average (?!Total Return|(?:Attempt|Episode|Trial) \d)(.+?) in .+")
_MOST_ENV_METRICS = 12


@dataclass
class LineChart:
    """`levels` are drawn across it. `others` are second curves of its groups, named `other`."""

    title: str
    x_label: str
    y_label: str
    bundles: dict[Group, Bundle]
    levels: dict[str, float] = field(default_factory=dict)
    other: str = ""
    others: dict[Group, Bundle] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.title if self.x_label == ATTEMPT else f"{self.title} by {self.x_label.lower()}"


@dataclass
class TimeChart:
    """`seconds` has each group's mean for each activity."""

    seconds: dict[Group, dict[str, float]]
    title = name = "Time by activity"


@dataclass
class IntervalChart:
    """`groups` has one group of each method, which gives its colour and its name."""

    comparison: Comparison
    groups: dict[str, Group]
    title = name = "Interquartile mean"


Chart = LineChart | TimeChart | IntervalChart


@dataclass
class Section:
    title: str
    caption: str
    charts: Sequence[Chart]
    small: bool = False


def _lines(
    groups: list[Group], labels: tuple[str, str, str], read: Callable[[Run], dict[float, float]]
) -> list[LineChart]:
    """One chart, or none if no run has anything for it."""
    bundles = {}
    for group in groups:
        if curves := {run: curve_of(values) for run in group.runs if (values := read(run))}:
            bundles[group] = bundle(group, curves)
    return [LineChart(*labels, bundles)] if bundles else []


def _logged(key: str, axis: str, run: Run) -> dict[float, float]:
    """Of two values at one x, the later is kept, such as the final evaluation's."""
    if axis == "Frames" and not run.reached.total_frames:
        return {}
    return {
        getattr(moment, _AXES[axis]): value
        for moment, value in run.series.get(key_of(run, key) or "", ())
    }


def _curves(
    groups: list[Group], key: str, title: str, y_label: str, axes: Iterable[str]
) -> list[LineChart]:
    charts = (_lines(groups, (title, x, y_label), partial(_logged, key, x)) for x in axes)
    return [chart for some in charts for chart in some]


def _progress_axes(runs: list[Run], key: str) -> list[str]:
    reached = [run.reached for run in runs if key in run.series]
    offline = any(moment.gradient_steps and not moment.total_frames for moment in reached)
    return ["Frames", "Updates"] if offline else ["Frames"]


def _by_attempt(measure: str, run: Run) -> dict[float, float]:
    """In the latest evaluation, averaged over env names."""
    last = [
        (int(match[1]), *points[-1])
        for key, points in run.series.items()
        if (match := _BY_ATTEMPT.fullmatch(key)) and match[2] == measure
    ]
    newest = max((moment for _, moment, _ in last), default=None)
    values = defaultdict(list)
    for attempt, moment, value in last:
        if moment == newest:
            values[attempt].append(value)
    first = 1 if any(attempt == 0 for attempt, _, _ in last) else 0  # most envs count from 0
    return {attempt + first: statistics.fmean(some) for attempt, some in values.items()}


def _activities(run: Run) -> dict[str, float]:
    recorded, total = run.summary.get("seconds_by_activity"), run.reached.seconds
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


def _time(groups: list[Group]) -> list[Chart]:
    means = {}
    for group in groups:
        if timed := [seconds for run in group.averaged if (seconds := _activities(run))]:
            names = dict.fromkeys(name for seconds in timed for name in seconds)
            means[group] = {n: statistics.fmean(own.get(n, 0) for own in timed) for n in names}
    return [TimeChart(means)] if means else []


def _by_task(groups: list[Group]) -> dict[str, list[Group]]:
    by_task = defaultdict(list)
    for group in groups:
        by_task[group.task].append(group)
    return by_task


def _for_each_task(
    groups: list[Group], plan: Callable[[list[Group]], list[LineChart]]
) -> list[LineChart]:
    """Returns have a scale of their own in each task, so tasks never share such a chart."""
    by_task, charts = _by_task(groups), []
    for task, own in by_task.items():
        for chart in plan(own):
            if len(by_task) > 1:
                chart.title = f"{chart.title} on {task}"
            charts.append(chart)
    return charts


def _training_returns(axes: list[str], groups: list[Group]) -> list[LineChart]:
    return _curves(groups, TRAINING_RETURN, "Training return", "Return", axes)


def _suites(keys: list[str], groups: list[Group]) -> list[LineChart]:
    runs, charts = [run for group in groups for run in group.runs], []
    for key in keys:
        if match := re.fullmatch(r"suite/(.+)/Score", key):
            charts += _curves(groups, key, f"Suite {match[1]}", "Score", _progress_axes(runs, key))
    return charts


def _attempts(groups: list[Group]) -> list[LineChart]:
    charts = []
    for measure, y_label in (("Return", "Return"), ("Success", "Success rate")):
        labels = (f"{measure} by attempt", ATTEMPT, y_label)
        charts += _lines(groups, labels, partial(_by_attempt, measure))
    return charts


def _levels(runs: list[Run]) -> dict[str, float]:
    """Each run measures random play for itself, so the line is drawn at their mean."""
    levels = {}
    for label, end in (("random play", "random"), ("reference", "reference")):
        scores = [run.setting(f"Evaluator.{end}_score") for run in runs]
        if known := [score for score in scores if score is not None]:
            levels[label] = statistics.fmean(known)
    return levels


def score_charts(
    groups: list[Group], metric: str | None = None, references: Mapping[str, float] | None = None
) -> list[LineChart]:
    """Of several tasks each gets one chart, since their scores have scales of their own."""
    by_task, charts, name = _by_task(groups), [], metric or "Score"
    for task, own in by_task.items():
        runs = [run for group in own for run in group.runs]
        axes = _progress_axes(runs, SCORE)
        title, axes = (name, [*axes, "Seconds"]) if len(by_task) == 1 else (task, axes[-1:])
        levels = _levels(runs) if metric is None else {}
        for chart in _curves(own, metric or SCORE, title, name, axes):
            chart.levels = levels | dict(references or {})
            charts.append(chart)
    return charts


def _predictions(groups: list[Group]) -> list[LineChart]:
    charts = _curves(
        groups, f"train-steps/{PREDICTED}", PREDICTED.capitalize(), "Return", ["Frames"]
    )
    for chart in charts:
        real = _curves(groups, f"train-steps/{REAL}", "", "", ["Frames"])
        chart.other, chart.others = "real, discounted", real[0].bundles if real else {}
    return charts


def _diagnostics(groups: list[Group], keys: list[str]) -> list[LineChart]:
    charts = _for_each_task(groups, _predictions)
    for key in keys:
        if match := _DIAGNOSTIC.fullmatch(key):
            axis = "Updates" if key.startswith("train-update") else "Frames"
            charts += _curves(groups, key, match[match.lastindex or 0], "", [axis])
    of_envs = (match[1] for key in keys if (match := _OF_AN_ENV.fullmatch(key)))
    for name in list(dict.fromkeys(of_envs))[:_MOST_ENV_METRICS]:
        charts += _lines(groups, (name, "Frames", ""), partial(_over_envs, name))
    return charts


def _over_envs(metric: str, run: Run) -> dict[float, float]:
    values = defaultdict(list)
    for key, points in run.series.items():
        for moment, value in points if key.startswith(f"val/Average {metric} in ") else ():
            values[moment].append(value)
    return {moment.total_frames: statistics.fmean(own) for moment, own in sorted(values.items())}


def plan_sections(
    groups: list[Group],
    comparison: Comparison,
    metric: str | None = None,
    references: Mapping[str, float] | None = None,
) -> list[Section]:
    runs = [run for group in groups for run in group.runs]
    keys = sorted({key for run in runs for key in run.series}, key=natural_order)

    learning = score_charts(groups, metric, references)
    axes = ["Frames", "Seconds"] if len(_by_task(groups)) == 1 else ["Frames"]
    learning += _for_each_task(groups, partial(_training_returns, axes))
    has_intervals = any(one.interval for one in comparison.overall.values())
    compared = has_intervals and len(comparison.tasks) * len(comparison.means) > 1

    suites = _for_each_task(groups, partial(_suites, keys))
    attempts = _for_each_task(groups, _attempts)
    losses: list[Chart] = []
    titles = {"train-update/Loss": "Training loss", "val/Loss": "Held-out loss"}
    for key in keys:
        if key.startswith("train-update/") and "Loss" in key:
            titles.setdefault(key, key.partition("/")[2].replace(" Loss", " loss"))
    for key, title in titles.items():
        losses += _curves(groups, key, title, "Loss", ["Updates"])

    sections = [
        Section(
            "Learning curves",
            "The score is that of each validation. Seconds count collecting and training, without "
            "start-up and evaluation. Training returns include exploration noise.",
            learning,
        ),
        Section(
            "Over all tasks",
            "The mean of the middle half of a method's runs, with its 95% interval.",
            [IntervalChart(comparison, {group.method: group for group in groups})] * compared,
        ),
        Section("Suites", "The score on each named evaluation suite.", suites),
        Section(
            "Attempts",
            "From each run's latest evaluation. A rise shows in-context learning.",
            attempts,
        ),
        Section(
            "Diagnostics",
            "Predicted returns are the critic's, at the start of training episodes. Actions are "
            "the policy's, before exploration. The env's own metrics are those of validations.",
            _diagnostics(groups, keys),
            small=True,
        ),
        Section("Losses", "Long curves are averaged over neighbouring points.", losses, small=True),
        Section("Time", "Where the time went, as the mean of each group's runs.", _time(groups)),
    ]
    return [section for section in sections if section.charts]
