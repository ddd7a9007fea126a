"""Averages the curves of a group's seeds, with a confidence band."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from amago_like.report.groups import Group
from amago_like.report.runs import RunRecord
from amago_like.report.series import downsample
from amago_like.system.intervals import interval_of_mean

MAX_POINTS = 120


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
