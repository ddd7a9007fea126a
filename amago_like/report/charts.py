"""Decides which charts a report has, and works out what is on them."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from amago_like.report.curves import Bundle, bundle, curve_of
from amago_like.report.groups import Group
from amago_like.report.runs import SCORE, TRAINING_RETURN, Run, natural_order, number

__all__: list[str] = []

ATTEMPT = "Attempt"
_AXES = {"Frames": "total_frames", "Updates": "gradient_steps", "Seconds": "seconds"}
# The envs that come from AMAGO call an attempt an episode or a trial.
_BY_ATTEMPT = re.compile(r"val/Average (?:Attempt|Episode|Trial) (\d{1,6}) (Return|Success) in .*")


@dataclass
class LineChart:
    title: str
    x_label: str
    y_label: str
    bundles: dict[Group, Bundle]

    @property
    def name(self) -> str:
        return self.title if self.x_label == ATTEMPT else f"{self.title} by {self.x_label.lower()}"


@dataclass
class TimeChart:
    """`seconds` has each group's mean for each activity."""

    seconds: dict[Group, dict[str, float]]
    title = name = "Time by activity"


Chart = LineChart | TimeChart


@dataclass
class Section:
    title: str
    caption: str
    charts: list[Chart]
    small: bool = False


def _lines(
    groups: list[Group], labels: tuple[str, str, str], read: Callable[[Run], dict[float, float]]
) -> list[Chart]:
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
    return {getattr(moment, _AXES[axis]): value for moment, value in run.series.get(key, ())}


def _curves(
    groups: list[Group], key: str, title: str, y_label: str, axes: Iterable[str]
) -> list[Chart]:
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


def plan_sections(groups: list[Group]) -> list[Section]:
    runs = [run for group in groups for run in group.runs]
    keys = sorted({key for run in runs for key in run.series}, key=natural_order)

    learning = _curves(groups, SCORE, "Score", "Score", [*_progress_axes(runs, SCORE), "Seconds"])
    learning += _curves(groups, TRAINING_RETURN, "Training return", "Return", ["Frames", "Seconds"])

    suites, attempts, losses = list[Chart](), list[Chart](), list[Chart]()
    for key in keys:
        if match := re.fullmatch(r"suite/(.+)/Score", key):
            suites += _curves(groups, key, f"Suite {match[1]}", "Score", _progress_axes(runs, key))
    for measure, y_label in (("Return", "Return"), ("Success", "Success rate")):
        labels = (f"{measure} by attempt", ATTEMPT, y_label)
        attempts += _lines(groups, labels, partial(_by_attempt, measure))
    titles = {"train-update/Loss": "Training loss", "val/Loss": "Held-out loss"}
    for key in keys:
        if key.startswith("train-update/"):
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
        Section("Suites", "The score on each named evaluation suite.", suites),
        Section(
            "Attempts",
            "From each run's latest evaluation. A rise shows in-context learning.",
            attempts,
        ),
        Section("Losses", "Long curves are averaged over neighbouring points.", losses, small=True),
        Section("Time", "Where the time went, as the mean of each group's runs.", _time(groups)),
    ]
    return [section for section in sections if section.charts]
