"""Reads a CSV or Parquet file, and refuses the rows and cells that are plainly not meant."""

import re
from collections.abc import Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

import numpy as np
import pandas
import pyarrow
import pyarrow.json

from amago_like.errors import ConfigError
from amago_like.loading.importers.cells import TEXT, Table
from amago_like.loading.importers.csv_files import read_csv
from amago_like.loading.importers.parts import Part, find_name, names_of_next, usual_name
from amago_like.loading.importers.rows import Columns, is_named_like_time
from amago_like.loading.importers.words import is_number, labels_given_for, require_few_words
from amago_like.spaces import Arrays

_BYTES_AT_A_TIME = 2**22
_OR_SKIP = ". Mend it, or give --skip-bad-episodes"
_TOTALS = r"(?:(?:.* )?(?:sub)?totals?:?|total .*|sum|summe|gesamt|average|mean)"


def read_tables(files: list[Path], root: Path, columns: Columns) -> Iterator[Part]:
    """Yield a part for each file of the log at `root`. It may fill in the reward's column."""
    for flag in ("observations", "actions"):
        if not getattr(columns, flag):
            raise ConfigError(f"A table needs --{flag}, to say which columns are meant.")
    decimals: dict[str, Literal[".", ","] | None] = {}  # by separator, as a locale pairs them
    for table in _joined_tables(files, root, columns):
        _select_cells(table, columns)
        if table.cells.empty:
            continue
        _refuse_named_totals(table, columns)
        known = columns.decimal or decimals.get(table.separator)
        decimals[table.separator] = known or table.infer_decimal_mark(columns.values)
        table.decimal = decimals[table.separator] or "."
        yield from _parts_of(table, columns)


def _joined_tables(files: list[Path], root: Path, columns: Columns) -> Iterator[Table]:
    """Join small files of one form, since pandas takes as long for ten rows as for thousands."""
    batches = np.cumsum([file.stat().st_size for file in files]) // _BYTES_AT_A_TIME
    batch_of = dict(zip(files, batches, strict=True))

    def form(table: Table) -> object:
        return batch_of[table.path], table.separator, list(table.cells.dtypes.items())

    tables = (_read_file(file, root, columns) for file in files)
    return (Table.joined(alike) for _, alike in groupby(tables, form))


def _read_file(file: Path, root: Path, columns: Columns) -> Table:
    try:
        if re.search(r"(?i)\.(parquet|pq)(\.gzip)?$", file.name):
            table = _typed_table(pandas.read_parquet(file, dtype_backend="pyarrow"), file)
        elif re.search(r"(?i)\.(jsonl|ndjson)(\.\w+)?$", file.name):
            records = pyarrow.json.read_json(file).flatten()
            table = _typed_table(records.to_pandas(types_mapper=pandas.ArrowDtype), file)
        else:
            table = read_csv(file, columns.names)
    except (pyarrow.ArrowException, OSError) as error:
        raise ConfigError(f"Cannot read {file}: {error}") from error
    # Spark and pandas keep a partition's column in the names of folders, as in `episode=3`.
    for folder in file.relative_to(root).parent.parts:
        name, is_partition, value = folder.partition("=")
        if is_partition and name not in table.cells:
            cell = "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            table.cells[name] = pandas.Series(cell, table.cells.index, TEXT)
    return table


def _parts_of(table: Table, columns: Columns) -> Iterator[Part]:
    """Read the cells, and yield the rows of each file."""
    values = {name: _read_column(table, name, name, columns) for name in columns.values}
    next_names = names_of_next(columns.observations, list(table.cells))
    following = {name: _read_column(table, one, name, columns) for name, one in next_names.items()}
    ids = _episode_ids(table, columns.episode) if columns.episode else None
    times = _time_columns(table, columns)
    numbers = table.cells.index.get_level_values(1).to_numpy()
    files = table.cells.index.get_level_values(0)
    starts = np.flatnonzero(~files.duplicated())
    for start, stop in pairwise([*starts, len(files)]):
        file, rows = files[start], slice(start, stop)
        own_values, own_following, own_times = (
            {name: array[rows] for name, array in arrays.items()}
            for arrays in (values, following, times)
        )
        own_ids = None if ids is None else ids[rows]
        ends = np.zeros(stop - start, bool)
        part = Part(
            file, numbers[rows], own_values, own_following, own_times, own_ids, ends, table.notes
        )
        _refuse_sums(part, columns)
        yield part


def _typed_table(frame: pandas.DataFrame, path: Path) -> Table:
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
    return Table(frame, path)


def _select_cells(table: Table, columns: Columns) -> None:
    """Offer the wanted columns under the flags' names, and drop the rows where all are empty."""
    header = list(table.cells)
    unused = [name for name in header if not usual_name([name], columns.names)]
    columns.reward = columns.reward or usual_name(["reward", "rewards"], unused)
    wanted = {name: table.cells[find_name(name, header, table.path)] for name in columns.names}
    table.cells = table.cells.loc[:, ~table.cells.columns.duplicated()].copy()
    is_empty = np.ones(len(table.cells), bool)
    for name, cells in wanted.items():
        table.cells[name] = cells
        is_empty &= np.asarray(cells == "" if table.is_text(name) else cells.isna(), bool)
    if is_empty.any():
        table.cells = table.cells[~is_empty]


def _read_column(table: Table, column: str, name: str, columns: Columns) -> np.ndarray:
    """Read `column` as words or as numbers. `name` is the value that it holds."""
    if name in columns.flags:
        return table.numbers(column)
    if name == columns.reward:
        return table.numbers(column, _OR_SKIP, columns.skip_bad_episodes)
    labels = {word.lower() for word in labels_given_for(name, columns) if not is_number(word)}
    has_labels = bool(labels) and table.is_text(column) and table.text(column).isin(labels).any()
    if not (has_labels or table.has_words(column)):
        flag = "--action-labels" if name in columns.actions else "--observation-labels"
        advice = f"{_OR_SKIP}. If these are categories, list them with {flag}"
        return table.numbers(column, advice, columns.skip_bad_episodes)
    text = table.text(column)
    require_few_words(table.path, column, text.nunique())
    _refuse_stray_marks(table, column)
    is_missing = text.isin({"nan", "n/a", "null"} - labels)
    return _as_strings(table.spellings(column).mask(is_missing, ""))[:, None]


def _as_strings(cells: pandas.Series) -> np.ndarray:
    """Convert each distinct cell once, which spares a Python string for every row."""
    codes, distinct = cells.factorize()
    return np.array(list(distinct), str)[codes]


def _refuse_stray_marks(table: Table, name: str) -> None:
    cells = table.spellings(name)
    bare = cells.str.strip("\"'.,;")
    has_mark = (bare != cells) & (bare != "")
    is_stray = has_mark & bare.isin(cells[cells.isin(bare[has_mark].unique())].unique())
    if is_stray.any():
        raise table.refusal(is_stray, name, "differs from other cells only by a quote or a stop")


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


def _time_columns(table: Table, columns: Columns) -> Arrays:
    taken = [*columns.actions, *columns.scalars, columns.episode]
    others = [name for name in table.cells if not usual_name([name], list(filter(None, taken)))]
    likely = [name for name in others if is_named_like_time(name) or table.has_dates(name)]
    names = [columns.step] if columns.step else likely
    found = {name: table.times(name, must_be_sure=bool(columns.step)) for name in names}
    return {name: one for name, one in found.items() if one is not None and np.isfinite(one).any()}


def _refuse_named_totals(table: Table, columns: Columns) -> None:
    """A row of totals says so in place of its episode, or in a first column of numbers or dates."""
    for name in dict.fromkeys([columns.episode, table.cells.columns[0]]):
        if name is None or not table.is_text(name):
            continue
        text = table.spellings(name).str.lower()
        named = text.str.fullmatch(_TOTALS)
        if not named.any():
            continue
        rows_in_a_file = text[named].groupby(level=0).value_counts()
        is_lone_id = name == columns.episode and rows_in_a_file.max() == 1
        if is_lone_id or (not named.all() and text[~named].str.contains(r"\d|^$").all()):
            raise table.refusal(named, name, "marks a row of totals, not a step. Delete that row")


def _refuse_sums(part: Part, columns: Columns) -> None:
    """Refuse a first or last row that holds the sum or the mean of each column."""
    arrays = [array for name, array in part.values.items() if name not in columns.flags]
    numeric = [array[:, 0] for array in arrays if array.dtype.kind == "f"]
    count = len(part.row_numbers)
    for index, others in [(0, slice(1, None)), (-1, slice(-1))] if count > 5 else []:
        row = np.array([column[index] for column in numeric])
        sums = np.array([np.nansum(column[others]) for column in numeric])
        largest = np.array([np.abs(np.nan_to_num(column[others])).max() for column in numeric])
        is_sum = np.isclose(row, sums, rtol=1e-3)
        is_mean = np.isclose(row, sums / (count - 1), rtol=1e-3, atol=0.005)
        if (is_sum | is_mean | np.isnan(row)).all() and (is_sum & (np.abs(row) > largest)).any():
            raise ConfigError(
                f"{part.place}, row {part.row_numbers[index]}: it holds the totals of the other "
                "rows, and is not a step. Delete that row."
            )
