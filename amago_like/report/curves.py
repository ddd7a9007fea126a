"""A run's curve, and the mean of several with its interval."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from amago_like.intervals import interval_of_mean
from amago_like.report.groups import Group
from amago_like.report.runs import Run

__all__: list[str] = []

MAX_POINTS = 120


class Curve(NamedTuple):
    """`x` is strictly increasing."""

    x: np.ndarray
    y: np.ndarray


@dataclass
class Bundle:
    """A group's curves, with their mean and its confidence band.

    Attributes:
        averaged: How many of them are behind the mean.
        mean: Over the x range that all of the averaged runs cover; None if there is none.
        band: The (2, points) lower and upper ends of the 95% interval. One run has none.
    """

    curves: list[Curve]
    averaged: int
    mean: Curve | None
    band: np.ndarray | None = None


def curve_of(values: Mapping[float, float]) -> Curve:
    """A long one is downsampled by averaging bins of points. Its end points are kept."""
    points = np.array(sorted(values.items()), float)
    if len(points) > MAX_POINTS:
        inner, size = points[1:-1], math.ceil((len(points) - 2) / (MAX_POINTS - 2))
        parts = np.split(inner, range(size, len(inner), size))  # equal, so the noise looks even
        points = np.array([points[0], *(part.mean(0) for part in parts), points[-1]])
    return Curve(*points.T)


def bundle(group: Group, curves: Mapping[Run, Curve]) -> Bundle:
    """Seeds are seldom logged at the same x, so each is interpolated, never extrapolated."""
    everyone = list(curves.values())
    averaged = [curves[run] for run in group.averaged if run in curves] or everyone
    if len(averaged) == 1:
        return Bundle(everyone, len(averaged), averaged[0])
    start, stop = max(curve.x[0] for curve in averaged), min(curve.x[-1] for curve in averaged)
    if start > stop:
        return Bundle(everyone, len(averaged), None)
    x = np.unique(np.concatenate([curve.x for curve in averaged]))
    x = x[(start <= x) & (x <= stop)]
    if len(x) > MAX_POINTS:
        x = np.linspace(start, stop, MAX_POINTS)
    values = np.array([np.interp(x, *curve) for curve in averaged])
    band = np.array([interval_of_mean([column]) for column in values.T.tolist()]).T
    return Bundle(everyone, len(averaged), Curve(x, values.mean(0)), band)
