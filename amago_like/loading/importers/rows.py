"""A log's rows as arrays, and the flags that say which of its columns are meant."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from amago_like.errors import ConfigError
from amago_like.settings.checks import suggestion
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
    action_type: Literal["discrete", "continuous"] | None = None
    action_labels: Sequence[Sequence[str]] = ()
    observation_labels: Sequence[Sequence[str]] = ()  # each is a column's name, then its words
    decimal: Literal[".", ","] | None = None

    @property
    def flags(self) -> list[str]:
        """The columns that mark the ends of episodes."""
        return _distinct([self.terminated, self.truncated])

    @property
    def values(self) -> list[str]:
        """The columns that an episode is made of."""
        return _distinct([*self.observations, *self.actions, self.reward, *self.flags])

    @property
    def names(self) -> list[str]:
        """All the columns that the flags name."""
        return _distinct([*self.values, self.episode, self.step])


def _distinct(names: Sequence[str | None]) -> list[str]:
    return [name for name in dict.fromkeys(names) if name]


@dataclass
class TimeColumn:
    """A column that may tell the order of the rows.

    Attributes:
        kind: A "counter" counts steps, and a "date" dates them. A "hint", such as an hour of the
            day, may fall even though the rows are in order.
        readings: (ways to read it, rows) numbers. A date such as 01/02/2024 has two readings.
    """

    name: str
    kind: Literal["counter", "date", "hint"]
    readings: np.ndarray

    @classmethod
    def of(cls, name: str, readings: np.ndarray, has_dates: bool = False) -> "TimeColumn | None":
        """Judge a column by its name and its values."""
        if has_dates:
            return cls(name, "date" if is_named_like_time(name) else "hint", readings)
        is_whole = not (readings % 1 > 0).any()
        if plain_name(name) == "t":
            is_counter = is_whole and np.nanmin(readings) in (0, 1)
            return cls(name, "counter", readings) if is_counter else None  # or a temperature
        is_counter = is_whole and re.fullmatch(_STEP_NAMES, plain_name(name)) is not None
        return cls(name, "counter" if is_counter else "hint", readings)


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
        ids: The episode of each row, if a column gives it.
        ends: Marks rows that end an episode, without saying how it ended.
        positions: Where each row was in the log as it was read.
        notes: Lines that tell the user what was assumed.
    """

    path: Path
    describe_row: Callable[[int], str]
    values: Arrays
    next_observations: Arrays
    ids: np.ndarray | None
    ends: np.ndarray
    positions: np.ndarray
    times: list[TimeColumn] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.positions)

    def place(self, row: int) -> str:
        """Return the file and the row number, for a message."""
        return self.describe_row(int(self.positions[row]))

    def flag(self, name: str | None) -> np.ndarray:
        if not name:
            return np.zeros(len(self), bool)
        return np.nan_to_num(self.values[name][:, 0]) != 0

    def has_action(self, columns: Columns) -> np.ndarray:
        """Mark the rows with an action. A row without one holds a final observation."""
        cells = self.values[columns.actions[0]].reshape(len(self), -1)
        is_blank = cells == "" if cells.dtype.kind == "U" else np.isnan(cells)
        return np.asarray(~is_blank.all(1))

    def marked_ends(self, columns: Columns) -> np.ndarray:
        return self.ends | self.flag(columns.terminated) | self.flag(columns.truncated)

    def last_of_id(self) -> np.ndarray:
        """Mark the rows that no row with the same episode id comes directly after."""
        if self.ids is None:
            return np.arange(len(self)) == len(self) - 1
        return np.append(self.ids[1:] != self.ids[:-1], True)

    def continuing_rows(self, columns: Columns) -> np.ndarray:
        """Return the indices of the rows whose episode seems to go on in the next row."""
        is_end = self.last_of_id() | self.marked_ends(columns) | ~self.has_action(columns)
        return np.flatnonzero(~is_end)

    def reordered(self, order: np.ndarray) -> "Log":
        return replace(
            self,
            values={name: array[order] for name, array in self.values.items()},
            next_observations={name: one[order] for name, one in self.next_observations.items()},
            ids=None if self.ids is None else self.ids[order],
            ends=self.ends[order],
            positions=self.positions[order],
            times=[replace(one, readings=one.readings[:, order]) for one in self.times],
        )


def plain_name(name: object) -> str:
    """Return a name without the letter case and the spacing that people vary."""
    return re.sub(r"[\s_]+", " ", str(name)).strip().casefold()


def find_name(wanted: str, present: Sequence[str], path: Path) -> int:
    """Return the index of a name. Letter case and spacing count only to tell two names apart."""
    found = [i for i, one in enumerate(present) if one == wanted]
    found = found or [i for i, one in enumerate(present) if plain_name(one) == plain_name(wanted)]
    if len(found) > 1:
        raise ConfigError(f"{path} has {len(found)} columns called '{wanted}'. Rename the others.")
    if not found:
        near, others = suggestion(wanted, present), ", ".join(present[:40]) or "nothing"
        raise ConfigError(f"{path} has no '{wanted}'.{near} It has: {others}.")
    return found[0]


def usual_name(usual: Sequence[str], present: Sequence[str]) -> str | None:
    """Return the first of the usual names that is present, in any letter case."""
    known = set(map(plain_name, present))
    return next((name for name in usual if plain_name(name) in known), None)


def names_of_next(observations: Sequence[str], present: Sequence[str]) -> dict[str, str]:
    """Return the column with the next value of each observation, or none unless all have one."""
    by_plain_name = {plain_name(name): name for name in present if name not in observations}
    found = {}
    for name in observations:
        for spelling in (f"next {plain_name(name)}", f"{plain_name(name)} next"):
            if spelling in by_plain_name:
                found[name] = by_plain_name[spelling]
    return found if len(found) == len(observations) else {}


def natural_order(name: object) -> list[str | int]:
    """A sort key that puts part-2 before part-10."""
    pieces = re.split(r"([0-9]+)", str(name))
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def ids_across_files(log: Log, columns: Columns, sizes: Sequence[int]) -> np.ndarray | None:
    """Return the episode ids of a log from files with so many rows each.

    The files of a folder hold either whole episodes, or parts of one long table.
    """
    if len(sizes) == 1:
        return log.ids
    file_of_row = np.repeat(np.arange(len(sizes)), sizes)
    is_last = np.append(np.diff(file_of_row) > 0, True)
    if log.ids is None:
        step_follows = ~is_last & np.roll(log.has_action(columns), -1)
        are_parts = (log.marked_ends(columns) & step_follows).any()
        return None if are_parts else file_of_row
    # Each file may count its episodes from 0. An id goes on in a later file only if a column of
    # times can say so, or if ids take turns within a file too.
    stops = np.flatnonzero(log.last_of_id() | is_last)
    runs = set(zip(file_of_row[stops].tolist(), log.ids[stops].tolist(), strict=True))
    if len(runs) < len(stops) or any(column.kind != "hint" for column in log.times):
        return log.ids
    return np.cumsum(np.roll(log.last_of_id(), 1)) - 1
