"""Reads metrics.jsonl into curves, column by column, so that a million rows take seconds."""

import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from amago_like.envs.vector.histories import OVERALL_RETURN

__all__: list[str] = []

SCORE = "val/Score"
LARGEST = 1e100  # beyond it, variances and the limits of axes overflow
_LINES_AT_ONCE, _MOST_POINTS = 20_000, 2_000


class Moment(NamedTuple):
    seconds: float = 0
    total_frames: float = 0
    gradient_steps: float = 0

    def is_past(self, other: "Moment") -> bool:
        """By the counters alone, since seconds are rounded in some files."""
        return self.total_frames > other.total_frames or self.gradient_steps > other.gradient_steps


@dataclass
class Log:
    """What a metrics file holds.

    Attributes:
        series: A long one is averaged over neighbouring points. Its two ends are as logged.
        extremes: Each series' lowest and highest value, before that.
        pictures: For each key, the path of the newest GIF or PNG.
        damaged: The numbers of lines that are left out.
        diverged: Keys that had a value which is not finite.
    """

    series: dict[str, list[tuple[Moment, float]]] = field(default_factory=dict)
    extremes: dict[str, tuple[float, float]] = field(default_factory=dict)
    pictures: dict[str, tuple[Moment, str]] = field(default_factory=dict)
    keys: set[str] = field(default_factory=set)
    reached: Moment = Moment()
    damaged: list[int] = field(default_factory=list)
    diverged: set[str] = field(default_factory=set)
    went_back: bool = False


def _numbers(values: tuple[Any, ...]) -> np.ndarray:
    """NaN for whatever cannot be drawn."""
    if not set(map(type, values)) <= {float}:
        values = tuple(
            value if isinstance(value, int | float) and abs(value) < LARGEST else None
            for value in values
        )
    array = np.array(values, float)
    return np.where(np.abs(array) < LARGEST, array, np.nan)


def _tables(path: Path, damaged: list[int]) -> Iterator[tuple[np.ndarray, dict[str, tuple]]]:
    """Line numbers and columns, of rows that have the same keys."""
    with open(path, "rb") as file:
        lines = enumerate(file, 1)
        while chunk := list(itertools.islice(lines, _LINES_AT_ONCE)):
            by_keys = defaultdict(list)
            for number, line in chunk:
                try:
                    row = json.loads(line)
                    by_keys[tuple(row)].append((number, *row.values()))
                except (ValueError, RecursionError, TypeError, AttributeError):
                    if line.endswith(b"\n") and not line.isspace():  # or it is being written
                        damaged.append(number)
            for keys, rows in by_keys.items():
                if rows:
                    numbers, *columns = zip(*rows, strict=True)
                    yield np.array(numbers), dict(zip(keys, columns, strict=True))


def read_log(path: Path, wanted: Callable[[str], bool]) -> Log:
    log, stamps, parts = Log(), [np.empty((0, 4))], defaultdict(list)
    pictures: dict[str, tuple[float, Moment, str]] = {}
    for lines, columns in _tables(path, log.damaged):
        counters = (_numbers(columns.get(name, (None,) * len(lines))) for name in Moment._fields)
        stamp = np.column_stack([lines, *counters])
        sound = np.isfinite(stamp).all(1)
        log.damaged += lines[~sound].tolist()
        if not sound.any():
            continue
        stamps.append(stamp[sound])
        log.keys |= columns.keys()
        if (returns := columns.get(f"val/{OVERALL_RETURN}")) is not None:
            columns.setdefault(SCORE, returns)
        last = int(np.flatnonzero(sound)[-1])
        for key, values in columns.items():
            if isinstance(text := values[last], str):
                if text.lower().endswith((".gif", ".png")):
                    found = lines[last], Moment(*stamp[last, 1:].tolist()), text
                    pictures[key] = max(found, pictures.get(key, found))
            elif wanted(key):
                parts[key].append(np.column_stack([lines, _numbers(values)])[sound])
    log.damaged.sort()
    log.pictures = {key: (moment, text) for key, (_, moment, text) in pictures.items()}
    rows = _in_order(stamps)
    if len(rows):
        log.reached, stands = Moment(*rows[-1, 1:].tolist()), _not_repeated(rows[:, 2:])
        log.went_back = not stands.all()
        for key, own in parts.items():
            lines, values = _in_order(own).T
            if np.isnan(values).any():
                log.diverged.add(key)
            places = rows[:, 0].searchsorted(lines)
            points = np.column_stack([rows[places, 1:], values])[stands[places] & ~np.isnan(values)]
            if len(points):
                log.extremes[key] = float(points[:, 3].min()), float(points[:, 3].max())
                log.series[key] = [(Moment(*at), value) for *at, value in _thinned(points).tolist()]
    return log


def _in_order(parts: list[np.ndarray]) -> np.ndarray:
    joined = np.concatenate(parts)
    return joined[joined[:, 0].argsort()]


def _not_repeated(counters: np.ndarray) -> np.ndarray:
    """Of (n, 2) frames and updates: false for the rows that a later going back repeats."""
    goes_back = (counters[1:] < counters[:-1]).any(1, keepdims=True)
    returned_to = np.vstack([np.where(goes_back, counters[1:], np.inf), [np.inf, np.inf]])
    return np.asarray((counters < np.minimum.accumulate(returned_to[::-1])[::-1]).any(1))


def _thinned(points: np.ndarray) -> np.ndarray:
    if len(points) <= _MOST_POINTS:
        return points
    bins = np.array_split(points[1:-1], _MOST_POINTS - 2)
    return np.array([points[0], *(part.mean(0) for part in bins), points[-1]])
