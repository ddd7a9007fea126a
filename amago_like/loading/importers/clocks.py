"""Columns of a log that may tell the order of its rows."""

import re
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from amago_like.loading.importers.cells import plain_name

__all__: list[str] = []


class Kind(IntEnum):
    """What a column's name says of it. The most trusted kind comes first."""

    CHOSEN = 1  # by --step
    STEP = 2
    TIME = 3
    CYCLE = 4  # an hour or a day, which may start again in mid-episode
    OTHER_DATE = 5
    ROW_INDEX = 6
    EPISODE = 7


_NAMES = {
    Kind.STEP: r"(time ?|episode |global )?step( (index|idx|id|number|num|no))?|frame index",
    Kind.TIME: r"t|ts|time|time ?stamps?|timesteps|date|date ?time|(created|recorded|logged) at",
    Kind.CYCLE: r"steps|frame|second|minute|hour|day|week|month|year|period|turn|round|seq",
    Kind.ROW_INDEX: r"|index|row",
}


@dataclass
class Clock:
    """A column that may rise with time.

    Attributes:
        readings: (ways to read it, rows) numbers. A date such as 01/02/2024 has two readings.
    """

    name: str
    kind: Kind
    readings: np.ndarray
    has_dates: bool = False

    def __post_init__(self) -> None:
        if self.kind is Kind.STEP and (self.readings % 1 > 0).any():
            self.kind = Kind.TIME  # fractions count no steps, and may be a step's size


def clock_kind(
    name: str, chosen: str | None = None, episode: str | None = None, has_dates: bool = False
) -> Kind | None:
    """Return None for a column that says nothing of time. If one is chosen, no other does."""
    if chosen is not None:
        return Kind.CHOSEN if name == chosen else None
    if name == episode:
        return Kind.EPISODE
    without_unit = re.sub(r" ?[(\[].*| (s|ms|utc)$", "", plain_name(name))
    for kind, pattern in _NAMES.items():
        if re.fullmatch(pattern, without_unit):
            return kind
    return Kind.OTHER_DATE if has_dates else None
