"""A log's rows as arrays, whether they come from CSV, Parquet, npz or HDF5."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from amago_like.errors import ConfigError, import_extra
from amago_like.loading.importers.cells import (
    Table,
    find_names,
    plain_name,
    read_csv,
    read_parquet,
)
from amago_like.loading.importers.clocks import Clock, clock_kind
from amago_like.spaces import Arrays

__all__: list[str] = []

_USUAL_FLAGS = {
    "terminated": ("terminals", "terminations", "terminated", "terminal", "dones", "done"),
    "truncated": ("timeouts", "truncations", "truncated", "timeout"),
}
_LAST_ROWS, _FIRST_ROWS = "episode_terminals", "episode_starts"  # d3rlpy's; Stable Baselines'
_TOTALS = r"(?:.* )?(?:sub)?totals?:?|total .*|sum|summe|gesamt|average|mean"


@dataclass
class Columns:
    """The flags of `amago-like import`. A row has an observation, the next action, its reward."""

    observations: Sequence[str] = ()
    actions: Sequence[str] = ()
    reward: str = ""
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
        return [name for name in (self.terminated, self.truncated) if name]

    @property
    def values(self) -> list[str]:
        return list(dict.fromkeys([*self.observations, *self.actions, self.reward, *self.flags]))

    def labels_given_for(self, name: str) -> list[Sequence[str]]:
        """Return the lists of words that may be meant for this column."""
        if name in self.actions:
            return list(self.action_labels)
        own = (one for one in self.observation_labels if plain_name(one[0]) == plain_name(name))
        return [one[1:] for one in own]


@dataclass
class Log:
    """Each array has an entry for each row.

    Attributes:
        row_numbers: What messages call the rows.
        values: The columns of `Columns.values`, as (rows, ...) numbers or (rows, 1) words.
        following: The next observations, by the name of their observation, if the log has them.
        ids: The episode of each row, if a column gives it.
        ends: Marks rows that end an episode in a way that the mark does not tell.
        clocks: The columns that may tell the order of the rows.
        sorted_by: The column that changed the order of the rows, if one did.
    """

    path: Path
    row_numbers: np.ndarray
    values: Arrays
    following: Arrays
    ids: np.ndarray | None
    ends: np.ndarray
    clocks: list[Clock] = field(default_factory=list)
    sorted_by: str | None = None

    def __len__(self) -> int:
        return len(self.row_numbers)

    def flag(self, name: str | None) -> np.ndarray:
        if not name:
            return np.zeros(len(self), bool)
        return np.nan_to_num(self.values[name][:, 0]) != 0

    def is_blank(self, name: str) -> np.ndarray:
        cells = self.values[name].reshape(len(self), -1)
        return np.asarray((cells == "" if cells.dtype.kind == "U" else np.isnan(cells)).all(1))

    def place(self, index: int) -> str:
        return f"{self.path}, row {self.row_numbers[index]}"

    def reordered(self, order: np.ndarray) -> "Log":
        return Log(
            self.path,
            self.row_numbers[order],
            {name: array[order] for name, array in self.values.items()},
            {name: array[order] for name, array in self.following.items()},
            None if self.ids is None else self.ids[order],
            self.ends[order],
            [replace(one, readings=one.readings[:, order]) for one in self.clocks],
        )


def _next_names(observations: Sequence[str], present: Sequence[str]) -> dict[str, str]:
    """Return the column with the next value of each observation, or none unless all have one."""
    by_plain_name = {plain_name(name): name for name in present if name not in observations}
    found = {}
    for name in observations:
        for spelling in (f"next {plain_name(name)}", f"{plain_name(name)} next"):
            if spelling in by_plain_name:
                found[name] = by_plain_name[spelling]
    return found if len(found) == len(observations) else {}


def read_table(path: Path, columns: Columns) -> tuple[Log, Table]:
    for flag in ("observations", "actions", "reward"):
        if not getattr(columns, flag):
            raise ConfigError(f"A table needs --{flag}, to say which columns are meant.")
    names = list(dict.fromkeys([*columns.values, *filter(None, [columns.episode, columns.step])]))
    if path.suffix.lower() in (".parquet", ".pq"):
        table, separator = read_parquet(path, names), ","
    else:
        table, separator = read_csv(path, names)
    if not len(table.cells):
        raise ConfigError(f"{path} has no rows.")
    _refuse_named_totals(table, columns)
    if columns.decimal is None:
        table.settle_decimal_mark(columns.values, may_be_comma=separator == ";")
    table.decimal = columns.decimal or table.decimal
    values = {name: _cells_of(table, name, name, columns) for name in columns.values}
    _refuse_sums(table, values, columns)
    for name in columns.flags:
        if (bad := ~np.isin(np.nan_to_num(values[name][:, 0]), (0, 1))).any():
            raise table.refusal(bad, name, "is neither true nor false")
    next_names = _next_names(columns.observations, list(table.cells))
    following = {name: _cells_of(table, one, name, columns) for name, one in next_names.items()}
    ids = _episode_ids(table, columns.episode) if columns.episode else None
    ends = np.zeros(len(table.cells), bool)
    log = Log(path, table.cells.index.to_numpy(), values, following, ids, ends)
    for name in table.cells:
        if name not in [*columns.actions, columns.reward, *columns.flags]:
            has_dates = table.has_dates(name)
            kind = clock_kind(name, columns.step, columns.episode, has_dates)
            if kind and len(readings := table.times(name)):
                log.clocks.append(Clock(name, kind, readings, has_dates))
    return log, table


def _cells_of(table: Table, column: str, name: str, columns: Columns) -> np.ndarray:
    """Read `column` as words or as numbers. `name` is the observation or action that it holds."""
    if name not in [*columns.observations, *columns.actions]:
        return table.numbers(column)
    labels = {word.lower() for words in columns.labels_given_for(name) for word in words}
    words = {word for word in labels if not is_number(word)}
    if table.has_words(column) or (words and table.text(column).isin(words).any()):
        _refuse_stray_marks(table, column)
        is_missing = table.text(column).isin({"nan", "n/a", "null"} - labels)
        return table.spellings(column).mask(is_missing, "").to_numpy(str)[:, None]
    return table.numbers(column)


def is_number(text: str) -> bool:
    return re.fullmatch(r"[-+]?\d+(\.\d*)?", text) is not None


def _refuse_stray_marks(table: Table, name: str) -> None:
    cells = table.spellings(name)
    bare = cells.str.strip("\"'.,;")
    if (stray := (bare != cells) & (bare != "") & bare.isin(cells.unique())).any():
        raise table.refusal(stray, name, "differs from other cells only by a stray quote or stop")


def _episode_ids(table: Table, name: str) -> np.ndarray:
    ids = table.spellings(name)
    if (ids == "").any():
        raise table.refusal(ids == "", name, "names no episode")
    _refuse_stray_marks(table, name)
    # Letter case tells ids apart, but a lone row in other letters is more likely a slip.
    rows_of_id = ids.map(ids.value_counts())
    rows_in_any_case = ids.str.lower().map(ids.str.lower().value_counts())
    slips = (rows_of_id == 1) & (rows_in_any_case > 1)
    if slips.any() and rows_of_id.median() > 1:
        raise table.refusal(slips, name, "differs from another episode's id only in letter case")
    return ids.to_numpy(str)


def _refuse_named_totals(table: Table, columns: Columns) -> None:
    """A row of totals says so in place of its episode, or in a first column of numbers or dates."""
    for name in filter(None, dict.fromkeys([columns.episode, table.first_column])):
        if not table.is_text(name):
            continue
        text = table.text(name)
        named = text.str.fullmatch(_TOTALS) & (text != text.shift(1)) & (text != text.shift(-1))
        if name == columns.episode:
            named &= text.map(text.value_counts()) <= max(1, text.nunique() - 1)
        elif not text[~named].str.contains(r"\d|^$").all():
            continue
        if named.any():
            raise table.refusal(named, name, "marks a row of totals, not a step. Delete that row")


def _refuse_sums(table: Table, values: Arrays, columns: Columns) -> None:
    """Find a first or last row that holds the sum or the mean of each column, by any name."""
    names = [columns.reward, *columns.observations, *columns.actions]
    numeric = [values[name] for name in names if values[name].dtype.kind == "f"]
    cells = np.hstack([array for array in numeric if array.shape[1] == 1] or [numeric[0]])
    for index in (0, len(cells) - 1) if len(cells) > 5 else ():
        row, others = cells[index], np.nan_to_num(np.delete(cells, index, axis=0))
        is_sum = np.isclose(row, others.sum(0), rtol=1e-3)
        is_mean = np.isclose(row, others.mean(0), rtol=1e-3, atol=0.005)
        stands_out = is_sum & (np.abs(row) > np.abs(others).max(0))
        if (is_sum | is_mean | np.isnan(row)).all() and stands_out.any():
            raise ConfigError(
                f"{table.path}, row {table.cells.index[index]}: it holds the totals of the other "
                "rows, and is not a step. Delete that row."
            )


def refuse_gaps(log: Log, table: Table, columns: Columns, last_rows: list[int]) -> None:
    """Only an episode's last row may lack its action and reward: it has the final observation."""
    is_final = np.zeros(len(log), bool)
    is_final[last_rows] = True
    is_final &= log.is_blank(columns.actions[0])
    for name in [*columns.observations, *columns.actions, columns.reward]:
        bad = np.isnan(log.values[name]).any(1)
        if name not in columns.observations:
            bad &= ~is_final
        bad |= (np.abs(log.values[name]) > np.finfo(np.float32).max).any(1)
        if bad.any():
            marks = table.cells.index.isin(log.row_numbers[bad])
            raise table.refusal(marks, name, "needs a finite number")


@contextmanager
def _opened_arrays(path: Path) -> Iterator[dict[str, Any]]:
    try:
        if path.suffix.lower() == ".npz":
            with np.load(path, allow_pickle=False) as file:
                yield file
        else:
            h5py, found = import_extra("h5py", "tables"), {}
            with h5py.File(path, "r") as file:
                file.visititems(
                    lambda name, one: found.update({name: one} if hasattr(one, "dtype") else {})
                )
                yield found
    except ConfigError:
        raise
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ConfigError(
            f"{path} is damaged, or holds more than arrays of numbers: {error}"
        ) from error


def read_arrays(path: Path, columns: Columns) -> Log:
    """Read npz or HDF5. Names that `columns` leaves open are filled in with D4RL's."""
    with _opened_arrays(path) as file:
        present = list(file)
        known = [name.casefold() for name in present]
        parts = [name for name in present if name.casefold().startswith("observations/")]
        columns.observations = columns.observations or parts or ["observations"]
        columns.actions = columns.actions or ["actions"]
        columns.reward = columns.reward or "rewards"
        for flag, usual in _USUAL_FLAGS.items():
            if getattr(columns, flag) is None:
                setattr(columns, flag, next((name for name in usual if name in known), None))
        next_names = _next_names(columns.observations, present)
        marks = [name for name in (_LAST_ROWS, _FIRST_ROWS) if name in known]
        named = filter(None, [columns.episode, columns.step])
        names = [*columns.values, *next_names.values(), *marks, *named]
        places = find_names(names, present, path)
        arrays = {name: np.asarray(file[present[i]]) for name, i in zip(names, places, strict=True)}
        timed = {name: np.asarray(file[name]) for name in present if clock_kind(name)}
    count = len(np.atleast_1d(arrays[columns.reward]))
    for name, array in arrays.items():
        if array.shape[:1] != (count,) or not count:
            raise ConfigError(
                f"{path}: '{name}' has the shape {array.shape}, for {count:,} rewards."
            )
        may_be_words = name not in [columns.reward, *columns.flags, *marks] and array.size == count
        if may_be_words and isinstance(array.flat[0], str | bytes):
            words = [
                one.decode(errors="replace") if isinstance(one, bytes) else one
                for one in array.flat
            ]
            array = np.char.strip(np.array(words, str))
        elif array.dtype.kind not in "biuf":
            raise ConfigError(f"{path}: '{name}' does not hold numbers.")
        arrays[name] = array[:, None] if array.ndim == 1 else array
    ends = np.zeros(count, bool)
    if _LAST_ROWS in marks:
        ends |= arrays[_LAST_ROWS][:, 0] != 0
    if _FIRST_ROWS in marks:
        ends[:-1] |= arrays[_FIRST_ROWS][1:, 0] != 0
    values = {name: arrays[name] for name in columns.values}
    following = {name: arrays[next_name] for name, next_name in next_names.items()}
    ids = arrays[columns.episode].ravel() if columns.episode else None
    log = Log(path, np.arange(count), values, following, ids, ends)
    if columns.step:
        timed = {columns.step: arrays[columns.step]}
    for name, array in timed.items():
        kind = clock_kind(name, columns.step, columns.episode)
        if kind and array.size == count and array.dtype.kind in "iuf":
            log.clocks.append(Clock(name, kind, array.reshape(1, -1).astype(float)))
    return log
