"""Reads a run's metrics.jsonl into one series of points for each key."""

import bisect
import functools
import json
import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from amago_like.envs.vector.histories import OVERALL_RETURN

SCORE = "val/Score"
_RETURN = f"val/{OVERALL_RETURN}"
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


@dataclass
class Log:
    """The contents of a metrics file.

    Attributes:
        series: The points of each wanted key. A long series is downsampled.
        extremes: Each series' lowest and highest value, before downsampling.
        pictures: The path of the newest GIF or PNG of each key.
        damaged: The numbers of the lines that could not be read.
        diverged: The keys that had a value which is not finite.
        went_back: Whether the counters ever decreased.
    """

    series: dict[str, list[tuple[Moment, float]]] = field(default_factory=dict)
    extremes: dict[str, tuple[float, float]] = field(default_factory=dict)
    pictures: dict[str, tuple[Moment, str]] = field(default_factory=dict)
    keys: set[str] = field(default_factory=set)
    reached: Moment = Moment()
    damaged: list[int] = field(default_factory=list)
    diverged: set[str] = field(default_factory=set)
    went_back: bool = False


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


def _rows(path: Path, damaged: list[int]) -> Iterator[tuple[Moment, dict[str, Any]]]:
    """Yield each sound row, and add the numbers of the other lines to `damaged`."""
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


def read_log(path: Path, wanted: Callable[[str], bool]) -> Log:
    """Read the keys that are `wanted`. Rows that repeat earlier counters replace those rows."""
    log = Log()
    wanted = functools.cache(wanted)
    moments: list[Moment] = []
    # Each key has its places in `moments`, and its values. Arrays keep a million rows small.
    columns: dict[str, tuple[array, array]] = defaultdict(lambda: (array("q"), array("d")))
    for moment, row in _rows(path, log.damaged):
        if log.reached.is_past(moment):
            log.went_back = True
            while moments and not moment.is_past(moments[-1]):
                moments.pop()
            for places, values in columns.values():
                kept = bisect.bisect_left(places, len(moments))
                del places[kept:], values[kept:]
        log.reached = moment
        log.keys.update(row)
        if _RETURN in row:
            row.setdefault(SCORE, row[_RETURN])
        for key, value in row.items():
            if isinstance(value, str):
                if value.lower().endswith((".gif", ".png")):
                    log.pictures[key] = moment, value
            elif wanted(key):
                if number(value) is None:
                    log.diverged.add(key)
                    continue
                places, values = columns[key]
                places.append(len(moments))
                values.append(value)
        moments.append(moment)

    counters = np.array(moments)
    for key, (places, values) in columns.items():
        if values:
            points = np.column_stack([counters[places], values])
            log.extremes[key] = float(points[:, -1].min()), float(points[:, -1].max())
            points = downsample(points, _MAX_POINTS)
            log.series[key] = [(Moment(*at), value) for *at, value in points.tolist()]
    return log
