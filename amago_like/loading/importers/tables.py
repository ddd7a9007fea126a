"""Reads CSV and Parquet files as a log."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas
import pyarrow

from amago_like.errors import ConfigError
from amago_like.loading.importers.cells import TEXT, Table
from amago_like.loading.importers.csv_files import read_csv
from amago_like.loading.importers.rows import (
    Columns,
    Log,
    TimeColumn,
    find_name,
    ids_across_files,
    is_named_like_time,
    names_of_next,
    usual_name,
)
from amago_like.loading.importers.words import is_number, labels_given_for, require_few_words
from amago_like.spaces import Arrays

_TOTALS = r"(?:(?:.* )?(?:sub)?totals?:?|total .*|sum|summe|gesamt|average|mean)"


def read_tables(path: Path, files: Sequence[Path], columns: Columns) -> Log:
    """Read the files as one table. `path` is the only file, or their folder."""
    for flag in ("observations", "actions"):
        if not getattr(columns, flag):
            raise ConfigError(f"A table needs --{flag}, to say which columns are meant.")
    frames, separators, notes = {}, set(), list[str]()
    for file in files:
        if file.suffix.lower() in (".parquet", ".pq"):
            frame = _read_parquet(file)
        else:
            frame, separator, file_notes = read_csv(file, columns.names)
            separators.add(separator)
            notes = file_notes or notes
        frames[file] = _with_wanted_names(_with_partitions(frame, file, path), file, columns)
    table = _joined(path, frames)
    sizes = [len(frame) for frame in frames.values() if len(frame)]
    del frames, frame

    columns.reward = columns.reward or _reward_column(table, columns)
    _refuse_named_totals(table, columns)
    table.decimal = columns.decimal or table.infer_decimal_mark(columns.values, ";" in separators)
    values = {name: _read_column(table, name, name, columns) for name in columns.values}
    _refuse_sums(table, values, columns)
    next_names = names_of_next(columns.observations, list(table.cells))
    following = {name: _read_column(table, one, name, columns) for name, one in next_names.items()}
    ids = _episode_ids(table, columns.episode) if columns.episode else None
    count = len(table.cells)
    ends = np.zeros(count, bool)
    log = Log(path, table.describe_row, values, following, ids, ends, np.arange(count))
    log.times, log.notes = _time_columns(table, columns), notes
    log.ids = ids_across_files(log, columns, sizes)
    _refuse_gaps(log, table, columns)
    return log


def _read_parquet(path: Path) -> pandas.DataFrame:
    try:
        frame = pandas.read_parquet(path, dtype_backend="pyarrow")
    except (pyarrow.ArrowException, OSError) as error:
        raise ConfigError(f"{path} is damaged, or is not a Parquet file: {error}") from error
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(levels) if levels else frame
    frame = frame.set_axis(range(1, len(frame) + 1)).rename(columns=lambda one: str(one).strip())
    for name in frame:
        column = pyarrow.array(frame[name])
        if pyarrow.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if column.type in (pyarrow.string(), pyarrow.large_string()):
            frame[name] = pandas.Series(column, frame.index, TEXT).str.strip().fillna("")
        else:
            frame[name] = pandas.arrays.ArrowExtensionArray(column)
    return frame


def _with_partitions(frame: pandas.DataFrame, file: Path, root: Path) -> pandas.DataFrame:
    """Spark and pandas keep a partition's column in the names of folders, as in `episode=3`."""
    for folder in file.relative_to(root).parent.parts:
        name, is_partition, value = folder.partition("=")
        if is_partition and name not in frame:
            frame = frame.assign(**{name: pandas.Series(value, frame.index, TEXT)})
    return frame


def _with_wanted_names(frame: pandas.DataFrame, file: Path, columns: Columns) -> pandas.DataFrame:
    """Name the wanted columns as the flags spell them, and drop the rows where all are empty."""
    header = list(frame.columns)
    names = dict(enumerate(header))
    aliases = {}
    for name in columns.names:
        position = find_name(name, header, file)
        if names[position] != header[position]:  # two flags spell one column differently
            aliases[name] = names[position]
        elif name != header[position] and header[position] in columns.names:
            aliases[name] = header[position]
        else:
            names[position] = name
    frame = frame.set_axis(list(names.values()), axis=1)
    frame = frame.loc[:, ~frame.columns.duplicated()]
    frame = frame.assign(**{alias: frame[name] for alias, name in aliases.items()})
    is_empty = frame[columns.names].isna()
    for name in columns.names:
        if frame[name].dtype == TEXT:
            is_empty[name] |= frame[name] == ""
    is_empty_row = is_empty.all(axis=1)
    return frame[~is_empty_row] if is_empty_row.any() else frame


def _joined(path: Path, frames: dict[Path, pandas.DataFrame]) -> Table:
    filled = {file: frame for file, frame in frames.items() if len(frame)}
    if not filled:
        raise ConfigError(f"{path} has no rows.")
    files = list(filled)
    cells = pandas.concat(filled.values(), keys=range(len(files)), join="inner")
    origins = cells.index

    def describe_row(position: int) -> str:
        file, row = origins[position]
        return f"{files[file]}, row {row}"

    for name, column in cells.items():
        if column.dtype == object:  # its type differs between the files
            cells[name] = column.astype(TEXT).fillna("")
    return Table(cells.reset_index(drop=True), describe_row)


def _reward_column(table: Table, columns: Columns) -> str | None:
    """Return the column that is plainly the reward, though no flag names it."""
    unused = [name for name in table.cells if name not in columns.names]
    found = usual_name(["reward", "rewards"], unused)
    return found and unused[find_name(found, unused, Path())]


def _read_column(table: Table, column: str, name: str, columns: Columns) -> np.ndarray:
    """Read `column` as words or as numbers. `name` is the value that it holds."""
    if name in [columns.reward, *columns.flags]:
        numbers = table.numbers(column)
        if numbers.shape[1] > 1:
            raise table.refusal(~np.isnan(numbers[:, 1]), name, "must be a single number")
        is_bad = ~np.isin(np.nan_to_num(numbers[:, 0]), (0, 1))
        if name in columns.flags and is_bad.any():
            raise table.refusal(is_bad, name, "is neither true nor false")
        return numbers
    labels = {word.lower() for word in labels_given_for(name, columns) if not is_number(word)}
    has_labels = bool(labels) and table.is_text(column) and table.text(column).isin(labels).any()
    if not (has_labels or table.has_words(column)):
        flag = "--action-labels" if name in columns.actions else "--observation-labels"
        return table.numbers(column, advice=f". If these are categories, list them with {flag}")
    require_few_words(table.describe_row(0), column, table.text(column).nunique())
    _refuse_stray_marks(table, column)
    is_missing = table.text(column).isin({"nan", "n/a", "null"} - labels)
    return _as_strings(table.spellings(column).mask(is_missing, ""))[:, None]


def _as_strings(cells: pandas.Series) -> np.ndarray:
    """Convert each distinct cell once, which spares a Python string for every row."""
    codes, distinct = cells.factorize()
    return np.array(list(distinct), str)[codes]


def _refuse_stray_marks(table: Table, name: str) -> None:
    cells = table.spellings(name)
    distinct = cells.drop_duplicates()
    bare = distinct.str.strip("\"'.,;")
    stray = distinct[(bare != distinct) & (bare != "")]
    stray = stray[bare[stray.index].isin(distinct)] if len(stray) else stray
    if len(stray):
        problem = "differs from other cells only by a stray quote or stop"
        raise table.refusal(cells == stray.iloc[0], name, problem)


def _rows_like(cells: pandas.Series) -> np.ndarray:
    """Return, for each cell, how many cells are equal to it."""
    codes, _ = cells.factorize()
    return np.bincount(codes)[codes]


def _episode_ids(table: Table, name: str) -> np.ndarray:
    ids = table.spellings(name)
    if (ids == "").any():
        raise table.refusal(ids == "", name, "names no episode")
    _refuse_stray_marks(table, name)
    # Letter case tells ids apart, but a lone row in other letters is more likely a slip.
    rows_of_id = _rows_like(ids)
    slips = (rows_of_id == 1) & (_rows_like(ids.str.lower()) > 1)
    if slips.any() and np.median(rows_of_id) > 1:
        raise table.refusal(slips, name, "differs from another episode's id only in letter case")
    return _as_strings(ids)


def _time_columns(table: Table, columns: Columns) -> list[TimeColumn]:
    if columns.step:
        readings = table.times(columns.step)
        return [TimeColumn(columns.step, "counter", readings)] if len(readings) else []
    found = []
    for name in table.cells:
        is_other = name in [*columns.actions, columns.reward, *columns.flags, columns.episode]
        has_dates = table.has_dates(name)
        if not is_other and (has_dates or is_named_like_time(name)):
            readings = table.times(name)
            if np.isfinite(readings).any():
                found.append(TimeColumn.of(name, readings, has_dates))
    return [one for one in found if one is not None]


def _refuse_named_totals(table: Table, columns: Columns) -> None:
    """A row of totals says so in place of its episode, or in a first column of numbers or dates."""
    for name in dict.fromkeys([columns.episode, table.cells.columns[0]]):
        if name is None or not table.is_text(name):
            continue
        text = table.text(name)
        named = text.str.fullmatch(_TOTALS).to_numpy(bool)
        named = named & ~np.append(False, named[:-1]) & ~np.append(named[1:], False)
        if not named.any():
            continue
        if name == columns.episode:
            named &= _rows_like(text) < max(2, text.nunique())
        elif not text[~named].str.contains(r"\d|^$").all():
            continue
        if named.any():
            raise table.refusal(named, name, "marks a row of totals, not a step. Delete that row")


def _refuse_sums(table: Table, values: Arrays, columns: Columns) -> None:
    """Refuse a first or last row that holds the sum or the mean of each column."""
    arrays = [array for name, array in values.items() if name not in columns.flags]
    numeric = [array[:, 0] for array in arrays if array.dtype.kind == "f"]
    count = len(table.cells)
    for index, others in [(0, slice(1, None)), (count - 1, slice(-1))] if count > 5 else []:
        row = np.array([column[index] for column in numeric])
        sums = np.array([np.nansum(column[others]) for column in numeric])
        is_sum = np.isclose(row, sums, rtol=1e-3)
        is_mean = np.isclose(row, sums / (count - 1), rtol=1e-3, atol=0.005)
        if not (is_sum | is_mean | np.isnan(row)).all():
            continue
        largest = np.array([np.abs(np.nan_to_num(column[others])).max() for column in numeric])
        if (is_sum & (np.abs(row) > largest)).any():
            raise ConfigError(
                f"{table.describe_row(index)}: it holds the totals of the other rows, and is not "
                "a step. Delete that row."
            )


def _refuse_gaps(log: Log, table: Table, columns: Columns) -> None:
    """Only a row without an action may lack its reward. It holds a final observation."""
    has_action = log.has_action(columns)
    for name, cells in log.values.items():
        if name in columns.flags:
            continue
        if cells.dtype.kind == "U":
            is_bad, problem = (cells == "").any(1), "needs a word"
        else:
            is_bad = ~(np.abs(cells) <= np.finfo(np.float32).max).all(1)
            problem = "needs a finite number"
        if name not in columns.observations:
            is_bad &= has_action
        if is_bad.any():
            raise table.refusal(is_bad, name, problem)
