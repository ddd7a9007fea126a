"""The columns of a CSV or Parquet file as numbers, or a message with the row and the column."""

import csv
import datetime
import io
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from amago_like.errors import ConfigError, import_extra
from amago_like.settings.checks import suggestion

if TYPE_CHECKING:
    import pandas

__all__: list[str] = []

_SEPARATORS, _LINES_TO_THE_HEADER = ",;\t|", 100
_FLAGS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_MISSING = ("", "nan", "na", "n/a", "null", "none")
_EITHER = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # 1,234 may be a thousand or one
_DATE = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}|\d{1,2}[ -][a-z]{3,}[ -]\d{2}|[a-z]{3,} \d{1,2},? \d{4}"


def plain_name(name: object) -> str:
    return re.sub(r"[\s_]+", " ", str(name)).strip().casefold()


def _number_pattern(mark: str) -> str:
    group = "[ ',]" if mark == "." else "[ '.]"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)"
    return rf"[-+]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?"


def find_names(wanted: Sequence[str], present: Sequence[object], path: Path) -> list[int]:
    """Where each is. Letter case, spaces and underscores count only to tell two apart."""
    places = []
    for name in wanted:
        found = [i for i, one in enumerate(present) if str(one).strip() == name]
        found = found or [i for i, one in enumerate(present) if plain_name(one) == plain_name(name)]
        if len(found) > 1:
            raise ConfigError(
                f"{path} has {len(found)} columns called '{name}'. Rename the others."
            )
        if not found:
            names = [str(one).strip() for one in present]
            raise ConfigError(
                f"{path} has no '{name}'.{suggestion(name, names)} It has: {', '.join(names[:40])}."
            )
        places += found
    return places


@dataclass
class Table:
    """The columns, indexed by the row numbers that a spreadsheet would show.

    Attributes:
        decimal: The decimal mark of its text cells.
        first_column: The name of the file's leftmost column.
    """

    path: Path
    cells: "pandas.DataFrame"
    first_column: str
    decimal: str = "."

    def refusal(self, marks: Iterable[bool], name: str, problem: str) -> ConfigError:
        """For the first row that is marked."""
        first = int(np.argmax(np.asarray(marks)))
        row, cell = self.cells.index[first], self.spellings(name).iloc[first]
        shown = repr(cell[:40]) if cell else "the empty cell"
        return ConfigError(f"{self.path}, row {row}, column '{name}': {shown} {problem}.")

    def is_text(self, name: str) -> bool:
        filled = self.cells[name].dropna()
        return bool(len(filled)) and isinstance(filled.iloc[0], str)

    def spellings(self, name: str) -> "pandas.Series":
        column = self.cells[name]
        return column.astype(str).where(column.notna(), "").str.strip()

    def text(self, name: str) -> "pandas.Series":
        cells = self.spellings(name).str.normalize("NFKC").str.strip()
        return cells.str.lower().str.replace("\N{MINUS SIGN}", "-")

    def has_words(self, name: str) -> bool:
        """Return whether it is text in which no cell begins as a number does or holds a decimal."""
        if not self.is_text(name):
            return False
        words = set(self.text(name).unique())
        are_flags = words <= {*_FLAGS, *_MISSING}
        are_numbers = any(re.search(r"^\W*\d|\d[.,]\d", word) for word in words)
        return not (are_flags or are_numbers)

    def numbers(self, name: str) -> np.ndarray:
        """Return (rows, width) numbers in float64, with NaN for an empty cell."""
        if not self.is_text(name):
            return self._stored_numbers(name)
        text = self.text(name).replace(_FLAGS)
        missing = text.isin(_MISSING)
        if (bad := ~(missing | text.str.fullmatch(_number_pattern(self.decimal)))).any():
            raise self.refusal(bad, name, "is not a number")
        digits = text.str.replace("[ ',]" if self.decimal == "." else "[ '.]", "", regex=True)
        return digits.str.replace(",", ".").mask(missing, "nan").astype(float).to_numpy()[:, None]

    def has_dates(self, name: str) -> bool:
        first = self.cells[name].iloc[0]
        is_date = isinstance(first, str) and re.match(_DATE, first.lower()) is not None
        return is_date or isinstance(first, datetime.date)

    def times(self, name: str) -> np.ndarray:
        """Return (ways to read the column, rows) numbers that rise with time. There may be none."""
        pandas, text = import_extra("pandas", "tables"), self.spellings(name)
        readings = [pandas.to_numeric(text.str.replace(self.decimal, "."), errors="coerce")]
        if self.has_dates(name) or re.match(r"\d\d?:\d\d", text.iloc[0]):
            readings = []
            is_iso = re.match(r"\d{4}-", text.iloc[0]) is not None
            for way in [{"format": "ISO8601"}] if is_iso else [{}, {"dayfirst": True}]:
                with warnings.catch_warnings():  # pandas tells of the formats that it infers
                    warnings.simplefilter("ignore", UserWarning)
                    dates = pandas.to_datetime(text, errors="coerce", utc=True, **way)
                readings.append((dates - dates.min()).dt.total_seconds())
        whole = [one.to_numpy(float) for one in readings if (one.notna() == (text != "")).all()]
        return np.array(whole)

    def _stored_numbers(self, name: str) -> np.ndarray:
        column = self.cells[name]
        try:
            if column.dtype != object:
                return column.to_numpy(float, na_value=np.nan)[:, None]
            filled = column.where(column.notna(), np.nan)
            rows = [np.ravel(np.asarray(cell, float)) for cell in filled]  # Parquet's lists
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{self.path}: the column '{name}' does not hold numbers.") from error
        width = max(map(len, rows))
        rows = [np.full(width, np.nan) if np.isnan(row).all() else row for row in rows]
        if any(short := [len(row) < width for row in rows]):
            raise self.refusal(short, name, f"does not have {width} numbers, as others do")
        return np.stack(rows)

    def settle_decimal_mark(self, names: Sequence[str], may_be_comma: bool) -> None:
        """By any cell that reads only one way. Without one, a cell such as 1,234 is refused."""
        columns = {name: self.text(name) for name in names if self.is_text(name)}
        for text in columns.values():
            point, comma = (text.str.fullmatch(_number_pattern(mark)) for mark in ".,")
            if (point ^ comma).any():
                self.decimal = "." if (point & ~comma).sum() >= (comma & ~point).sum() else ","
                return
        for name, text in columns.items():
            unsure = text.str.fullmatch(_EITHER) & (may_be_comma | text.str.contains(","))
            if unsure.any():
                raise self.refusal(
                    unsure, name, "has two readings. Give --decimal . or --decimal ,"
                )


def _table_of(
    path: Path, frame: "pandas.DataFrame", header: Sequence[object], names: Sequence[str]
) -> Table:
    """The wanted columns go by the names that they were asked for, and others by their own."""
    places = dict(zip(names, find_names(names, header, path), strict=True))
    for place, name in enumerate(header):
        if place not in places.values():
            places.setdefault(str(name).strip(), place)
    cells = frame.iloc[:, list(places.values())].set_axis(list(places), axis=1)
    return Table(path, cells, first_column=min(places, key=places.__getitem__))


def read_parquet(path: Path, names: Sequence[str]) -> Table:
    pandas, arrow = (import_extra(module, "tables") for module in ("pandas", "pyarrow"))
    try:
        # Without nullable types, an empty cell would turn whole numbers into rounded floats.
        frame = pandas.read_parquet(path, dtype_backend="numpy_nullable")
    except (arrow.ArrowException, OSError) as error:
        raise ConfigError(f"{path} is damaged, or is not a Parquet file: {error}") from error
    if levels := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(levels)
    frame = frame.astype(dict.fromkeys(frame.select_dtypes("category"), object))
    table = _table_of(path, frame.set_axis(range(1, len(frame) + 1)), list(frame), names)
    wanted = table.cells[list(names)]
    is_empty = wanted.isna()
    for name in filter(table.is_text, names):
        is_empty[name] |= table.spellings(name) == ""
    table.cells = table.cells[~is_empty.all(axis=1)]
    return table


def _refuse_swallowed_rows(path: Path, lines: list[str], header: int, separator: str) -> None:
    """A stray quote makes one cell of all the rows up to the next quote.

    A cell that is meant to have several lines differs, in that those do not look like rows.
    """
    reader = csv.reader(lines[header:], delimiter=separator, skipinitialspace=True)
    separators, start = max(1, len(next(reader)) - 1), header + reader.line_num
    try:
        for _ in reader:
            own = lines[start : header + reader.line_num]
            if sum(line.count(separator) >= separators for line in own) > 1:
                break
            start += len(own)
        else:
            return
    except csv.Error:  # the cell has outgrown the reader's limit
        if lines[start].count('"') % 2 == 0:
            return
    raise ConfigError(
        f"{path}, row {start + 1}: a quote opens a cell and is not closed, so the rows after it "
        "would be read as part of that cell. Remove the quote."
    )


def read_csv(path: Path, names: Sequence[str]) -> tuple[Table, str]:
    """And its separator. The header is the first line that has the names."""
    pandas = import_extra("pandas", "tables")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    lines, wanted = text.split("\n", _LINES_TO_THE_HEADER), set(map(plain_name, names))
    try:
        candidates = [
            (
                next(csv.reader([line], delimiter=separator, skipinitialspace=True), []),
                index,
                separator,
            )
            for index, line in enumerate(lines[:_LINES_TO_THE_HEADER])
            for separator in _SEPARATORS
        ]
        header, index, separator = max(
            candidates, key=lambda one: (len(wanted & set(map(plain_name, one[0]))), len(one[0]))
        )
        places = find_names(names, header, path)
        if '"' in text:
            _refuse_swallowed_rows(path, text.split("\n"), index, separator)
        frame = pandas.read_csv(
            io.StringIO("\n" + "\n".join(lines[index + 1 :])),
            sep=separator,
            names=range(len(header) + 8),  # room for stray cells, which are looked at below
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except (csv.Error, pandas.errors.ParserError) as error:
        raise ConfigError(f"{path} is not a table: {str(error).strip()}") from error
    frame = frame.fillna("").set_axis(range(index + 1, index + 1 + len(frame)))
    if (stray := (frame.iloc[:, len(header) :] != "").any(axis=1)).any():
        raise ConfigError(
            f"{path}, row {stray.idxmax()}: it has more cells than the header. A decimal comma "
            "needs quotes, or another separator."
        )
    cells = frame.iloc[:, places].set_axis(names, axis=1).apply(lambda column: column.str.strip())
    is_header = (cells == [header[place].strip() for place in places]).all(axis=1)
    is_remark = frame[0].str.startswith("#") & (frame.iloc[:, 1:] == "").all(axis=1)
    is_step = (cells != "").any(axis=1) & ~is_header & ~is_remark
    return _table_of(path, frame[is_step], header, names), separator
