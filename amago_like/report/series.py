"""Reads a run's metrics.jsonl into one series of points for each key."""

import bisect
import json
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from amago_like.envs.vector.histories import OVERALL_RETURN

SCORE = "val/Score"
_RETURN = f"val/{OVERALL_RETURN}"
_CHARTED_PANELS = ("val/", "suite/", "self-play/", "time/", "train-")
_LARGEST = 1e100  # beyond it, variances and the limits of axes overflow
_MAX_POINTS = 2_000


class Moment(NamedTuple):
    """The counters that say how far a run had come when it logged a row."""

    seconds: float = 0
    total_frames: float = 0
    gradient_steps: float = 0

    def is_past(self, other: "Moment") -> bool:
        """Compare frames and updates only, since some files round their seconds."""
        return self.total_frames > other.total_frames or self.gradient_steps > other.gradient_steps


@dataclass(eq=False, kw_only=True)
class Log:
    """The contents of a metrics file.

    Attributes:
        series: The points of each key that reports chart. A long series is downsampled.
        extremes: Each series' lowest and highest value, before downsampling.
        pictures: The path of the newest GIF or PNG of each key.
        env_names: The envs that frames were counted in.
        reached: The counters of the last row.
        problems: What was wrong with the run's files.
    """

    series: dict[str, list[tuple[Moment, float]]] = field(default_factory=dict)
    extremes: dict[str, tuple[float, float]] = field(default_factory=dict)
    pictures: dict[str, tuple[Moment, str]] = field(default_factory=dict)
    env_names: set[str] = field(default_factory=set)
    reached: Moment = Moment()
    problems: list[str] = field(default_factory=list)


def number(value: object) -> float | None:
    """Return the value as a float, or None if it is not a number that can be drawn."""
    return float(value) if isinstance(value, (int, float)) and abs(value) < _LARGEST else None


def moment_of(row: Any) -> Moment | None:
    """Return the counters of a parsed line of JSON, or None if it lacks one."""
    try:
        moment = Moment(*[float(row[name]) for name in Moment._fields])
    except (KeyError, OverflowError, TypeError, ValueError):
        return None
    return moment if sum(map(abs, moment)) < _LARGEST else None


def downsample(points: np.ndarray, limit: int) -> np.ndarray:
    """Average neighbouring rows until at most `limit` are left. The first and last are kept."""
    if len(points) <= limit:
        return points
    inner = points[1:-1]
    size = math.ceil(len(inner) / (limit - 2))  # bins of one size keep the noise even
    bins = np.split(inner, range(size, len(inner), size))
    return np.array([points[0], *(rows.mean(0) for rows in bins), points[-1]])


def _rows(path: Path, problems: list[str]) -> Iterator[tuple[Moment, dict[str, Any]]]:
    """Yield each sound row, and note any other lines among the `problems`."""
    damaged = []
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        for line_number, line in enumerate(file, 1):
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            moment = moment_of(row)
            if moment is not None:
                yield moment, row
            elif line.endswith("\n") and not line.isspace():  # a live run may be in mid-line
                damaged.append(line_number)
    if damaged:
        problems.append(
            f"{path} has damaged lines, which are left out: {len(damaged):,} in all, from line "
            f"{damaged[0]:,}."
        )


def read_log(log: Log, path: Path, metric: str | None = None) -> None:
    """Fill `log` from a metrics file. Of the keys that reports do not chart, `metric` is read."""
    moments: list[Moment] = []
    # Each key has its places in `moments`, and its values. Arrays keep a million rows small.
    columns: dict[str, tuple[array, array]] = defaultdict(lambda: (array("q"), array("d")))
    not_finite, went_back = set(), False
    for moment, row in _rows(path, log.problems):
        if log.reached.is_past(moment):
            went_back = True
            while moments and not moment.is_past(moments[-1]):
                moments.pop()
            for places, values in columns.values():
                kept = bisect.bisect_left(places, len(moments))
                del places[kept:], values[kept:]
        log.reached = moment
        if _RETURN in row:
            row.setdefault(SCORE, row[_RETURN])
        for key, value in row.items():
            if isinstance(value, str):
                if value.lower().endswith((".gif", ".png")):
                    log.pictures[key] = moment, value
            elif key.startswith(_CHARTED_PANELS) or key == metric:
                if number(value) is not None:
                    places, values = columns[key]
                    places.append(len(moments))
                    values.append(value)
                elif key == SCORE or "Loss" in key:
                    not_finite.add(key)
            elif key.startswith("total_frames-"):
                log.env_names.add(key.partition("-")[2])
        moments.append(moment)
    if not_finite:
        log.problems.append(
            f"{path} has values of {min(not_finite)} that are not finite, and not drawn."
        )
    if went_back:
        log.problems.append(
            f"The counters in {path} go back. Later rows replace those that they repeat."
        )

    counters = np.array(moments)
    for key, (places, values) in columns.items():
        if values:
            points = np.column_stack([counters[places], values])
            log.extremes[key] = float(points[:, -1].min()), float(points[:, -1].max())
            points = downsample(points, _MAX_POINTS)
            log.series[key] = [(Moment(*at), value) for *at, value in points.tolist()]
