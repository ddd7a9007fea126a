"""A log's rows as arrays, and the flags that say which of its columns are meant."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from amago_like.spaces import Arrays

MOST_CATEGORIES = 1000
_STEP_NAMES = r"(time ?|episode |global )?step( (index|idx|id|number|num|no))?|frame index"
_TIME_NAMES = (
    r"t|ts|time|time ?stamps?|timesteps|date|date ?time|(created|recorded|logged) at"
    r"|steps|frame|second|minute|hour|day|week|month|year|period|turn|round|seq|index|row|"
)


@dataclass
class Columns:
    """The flags of `amago-like import`. A row has an observation, the next action, its reward."""

    observations: Sequence[str] = ()
    actions: Sequence[str] = ()
    reward: str | None = None
    episode: str | None = None
    terminated: str | None = None
    truncated: str | None = None
    ending: Literal["terminated", "truncated"] | None = None
    step: str | None = None
    row_order: Literal["oldest-first", "newest-first", "shuffled"] | None = None
    returning_ids: Literal["new", "same"] | None = None
    action_type: Literal["discrete", "continuous"] | None = None
    action_labels: Sequence[Sequence[str]] = ()
    observation_labels: Sequence[Sequence[str]] = ()  # each is a column's name, then its words
    decimal: Literal[".", ","] | None = None
    skip_bad_episodes: bool = False

    @property
    def flags(self) -> list[str]:
        """The columns that mark the ends of episodes."""
        return _distinct([self.terminated, self.truncated])

    @property
    def scalars(self) -> list[str]:
        """The columns that have a single number in each row."""
        return _distinct([self.reward, *self.flags])

    @property
    def values(self) -> list[str]:
        """The columns that an episode is made of."""
        return _distinct([*self.observations, *self.actions, *self.scalars])

    @property
    def names(self) -> list[str]:
        """All the columns that the flags name."""
        return _distinct([*self.values, self.episode, self.step])


def _distinct(names: Sequence[str | None]) -> list[str]:
    return [name for name in dict.fromkeys(names) if name]


def plain_name(name: object) -> str:
    """Return a name without the letter case and the spacing that people vary."""
    return re.sub(r"[\s_]+", " ", str(name)).strip().casefold()


def is_named_like_time(name: str) -> bool:
    without_unit = re.sub(r" ?[(\[].*| (s|ms|utc)$", "", plain_name(name))
    return re.fullmatch(f"{_STEP_NAMES}|{_TIME_NAMES}", without_unit) is not None


@dataclass
class Log:
    """The rows of a log. Each array has an entry for each row.

    Attributes:
        describe_row: Gives the file and the row of a position in the log as it was read.
        values: The columns of `Columns.values`, as (rows, ...) numbers or (rows, 1) words.
        next_observations: The next value of each observation, if the log has them.
        times: The columns that may tell the order of the rows, as floats or as dates.
        ids: The episode of each row, if a column or a file gives it.
        ends: Marks rows that end an episode, without saying how it ended.
        positions: Where each row was in the log as it was read.
        notes: Lines that tell the user what was assumed.
    """

    path: Path
    columns: Columns
    describe_row: Callable[[int], str]
    values: Arrays
    next_observations: Arrays
    times: Arrays
    ids: np.ndarray | None
    ends: np.ndarray
    positions: np.ndarray
    notes: list[str]

    def __len__(self) -> int:
        return len(self.positions)

    def place(self, row: int) -> str:
        """Return the file and the row number, for a message."""
        return self.describe_row(int(self.positions[row]))

    def flag(self, name: str | None) -> np.ndarray:
        if not name:
            return np.zeros(len(self), bool)
        return self.values[name].ravel() == 1

    def flagged(self) -> np.ndarray:
        """Mark the rows that are flagged as terminated or as truncated."""
        return self.flag(self.columns.terminated) | self.flag(self.columns.truncated)

    def has_action(self) -> np.ndarray:
        """Mark the rows with an action. A row without one holds a final observation."""
        cells = self.values[self.columns.actions[0]].reshape(len(self), -1)
        is_blank = cells == "" if cells.dtype.kind == "U" else np.isnan(cells)
        return np.asarray(~is_blank.all(1))

    def last_of_id(self) -> np.ndarray:
        """Mark the rows that no row with the same episode id comes directly after."""
        if self.ids is None:
            return np.arange(len(self)) == len(self) - 1
        return np.append(self.ids[1:] != self.ids[:-1], True)

    def run_numbers(self) -> np.ndarray:
        """Number the rows from 0, with a new number wherever the episode id changes."""
        return np.cumsum(np.roll(self.last_of_id(), 1)) - 1

    def continuing_rows(self) -> np.ndarray:
        """Return the indices of the rows whose episode seems to go on in the next row."""
        is_end = self.last_of_id() | self.ends | self.flagged() | ~self.has_action()
        return np.flatnonzero(~is_end)

    def counters(self) -> list[str]:
        """Return the columns of `times` that count steps."""
        found = []
        for name, times in self.times.items():
            is_whole = times.dtype.kind == "f" and not (times % 1 > 0).any()
            # "t" may also be a temperature.
            is_t = is_whole and plain_name(name) == "t" and np.nanmin(times) in (0, 1)
            is_step = is_whole and re.fullmatch(_STEP_NAMES, plain_name(name))
            if is_t or is_step or name == self.columns.step:
                found.append(name)
        return found

    def clocks(self) -> list[str]:
        """Return the counters and the dates. Other times, such as hours, may wrap around."""
        dates = [name for name, times in self.times.items() if times.dtype.kind == "M"]
        return _distinct([*self.counters(), *filter(is_named_like_time, dates)])

    def reordered(self, order: np.ndarray) -> "Log":
        return replace(
            self,
            values={name: array[order] for name, array in self.values.items()},
            next_observations={name: one[order] for name, one in self.next_observations.items()},
            times={name: array[order] for name, array in self.times.items()},
            ids=None if self.ids is None else self.ids[order],
            ends=self.ends[order],
            positions=self.positions[order],
        )
