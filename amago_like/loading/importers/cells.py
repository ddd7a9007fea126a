"""Reads the cells of a table as numbers, words or times, or names the cell that is at fault."""

import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas
import pyarrow
import pyarrow.compute

from amago_like.errors import ConfigError

TEXT = pandas.StringDtype("pyarrow")
MISSING = ("", "nan", "na", "n/a", "#n/a", "<na>", "null", "none")
_FLAGS = {"true": "1", "false": "0", "yes": "1", "no": "0", "y": "1", "n": "0", "t": "1", "f": "0"}
_SETS_OF_FLAGS = ({"true", "false", "yes", "no"}, {"y", "n"}, {"t", "f"})
_DATE = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}|\d{1,2}[ -][a-z]{3,}[ -]\d{2}|[a-z]{3,} \d{1,2},? \d{4}"
_SYMBOLS = " ?[$€£¥₹%] ?"
_THOUSAND_OR_ONE = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
_ARRAY_START = r"\[|\{-?\d|[a-z_.]+\d*\("
# What NumPy, PyTorch and Python print around the numbers of an array.
_ARRAY_SYNTAX = r"(dtype|device|grad_fn|shape|requires_grad)=.*|[a-z_][a-z_.\d]*\(|[\[\](){},;]"


def _number_pattern(decimal: str) -> str:
    group = "[ '’,]" if decimal == "." else "[ '’.]"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)"
    return rf"[-+]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[-+]?\d+)?"


def _without_number_format(text: pandas.Series) -> pandas.Series:
    """Remove what a spreadsheet's formats add to a number, apart from its marks."""
    text = text.str.replace(r"^\((.*)\)$|^(.+)-$", r"-\1\2", regex=True)  # accountants' negatives
    return text.str.replace(_SYMBOLS, "", regex=True)


def _as_floats(text: pandas.Series) -> np.ndarray:
    """Read plain numbers, with NaN for an empty cell."""
    cells = pyarrow.array(text)
    filled = pyarrow.compute.if_else(pyarrow.compute.equal(cells, ""), None, cells)
    return np.array(filled.cast(pyarrow.float64()))


@dataclass
class Table:
    """The cells of a file, or of several alike. Those of CSV are text, and others have types.

    Attributes:
        cells: They are indexed by the row numbers that a spreadsheet would show. Once tables are
            `joined`, as they must be to name a cell, the index has the file and then that number.
        path: The first of the files.
        separator, decimal: The marks between the cells of a CSV file, and within its numbers.
        notes: Lines that tell the user what was assumed.
    """

    cells: pandas.DataFrame
    path: Path
    separator: str = ""
    decimal: str = "."
    notes: Sequence[str] = ()

    @staticmethod
    def joined(tables: Iterable["Table"]) -> "Table":
        """Lay tables with the same columns end to end."""
        by_file = {str(table.path): table for table in tables}
        cells = pandas.concat({file: table.cells for file, table in by_file.items()})
        notes = [note for table in by_file.values() for note in table.notes]
        return replace(next(iter(by_file.values())), cells=cells, notes=notes)

    def refusal(self, marks: Iterable[bool], name: str, problem: str) -> ConfigError:
        """Return the error for the first cell that is marked."""
        first = int(np.argmax(np.asarray(marks, bool)))
        cell = self.cells[name].iloc[first]
        shown = "the empty cell" if cell is pandas.NA or cell == "" else repr(str(cell)[:40])
        file, row = self.cells.index[first]
        return ConfigError(f"{file}, row {row}, column '{name}': {shown} {problem}.")

    def is_text(self, name: str) -> bool:
        return self.cells[name].dtype == TEXT

    def spellings(self, name: str) -> pandas.Series:
        """Return the cells as they are written."""
        cells = self.cells[name]
        return cells if cells.dtype == TEXT else cells.astype(TEXT).fillna("")

    def text(self, name: str) -> pandas.Series:
        """Return the cells in lower case, with plain digits, spaces and minus signs."""
        plain = pyarrow.compute.utf8_normalize(pyarrow.array(self.spellings(name)), "NFKC")
        text = pandas.Series(plain, self.cells.index, TEXT)
        return text.str.lower().str.replace("\N{MINUS SIGN}", "-")

    def has_words(self, name: str) -> bool:
        """Return whether a column holds categories, and not numbers, arrays, dates or flags."""
        if not self.is_text(name):
            return False
        like_a_number = rf"\W*\d+(\W*$|e[-+]?\d| )|.*\d[.,:]\d|{_DATE}|{_ARRAY_START}|\(-?\d"
        if re.match(like_a_number, self.spellings(name).iloc[0].lower()):
            return False  # the usual case, which saves a pass over the column
        words = self.text(name).drop_duplicates()
        are_flags = any(words.isin({*flags, *MISSING}).all() for flags in _SETS_OF_FLAGS)
        return not (are_flags or words.str.match(f"(?:{like_a_number})").any())

    def numbers(self, name: str, advice: str = "", allow_bad: bool = False) -> np.ndarray:
        """Return (rows, width) numbers in float64, with NaN for an empty or an allowed bad cell."""
        if not self.is_text(name):
            return self._typed_numbers(name)
        if self.decimal == ".":
            with suppress(pyarrow.ArrowInvalid):  # plain numbers need none of the slower steps
                return _as_floats(self.cells[name])[:, None]
        text = self.text(name)
        is_missing = text.isin(MISSING)
        if self._are_arrays(text.iloc[int(is_missing.argmin())]):
            return self._printed_arrays(name, text.mask(is_missing, ""))
        is_percent = text.str.endswith("%").to_numpy(bool)
        is_flag = text.isin(_FLAGS)
        text = _without_number_format(text.mask(is_flag, text[is_flag].map(_FLAGS)))
        is_bad = ~(is_missing | text.str.fullmatch(_number_pattern(self.decimal)))
        if is_bad.any() and (not allow_bad or is_bad.mean() > 0.5):
            raise self.refusal(is_bad, name, f"is not a number{advice}")
        is_missing |= is_bad
        digits = text.str.replace("[ '’,]" if self.decimal == "." else "[ '’.]", "", regex=True)
        numbers = _as_floats(digits.str.replace(",", ".").mask(is_missing, "nan"))
        return np.where(is_percent, numbers / 100, numbers)[:, None]

    def _are_arrays(self, first_cell: str) -> bool:
        """Judge a column by its first cell. (1,2) is a tuple, and (1,200.50) a negative amount."""
        if re.fullmatch(r"\(.*,.*\)", first_cell):
            amount = re.sub(_SYMBOLS, "", first_cell[1:-1])
            return re.fullmatch(_number_pattern(self.decimal), amount) is None
        return re.match(_ARRAY_START, first_cell) is not None

    def _printed_arrays(self, name: str, text: pandas.Series) -> np.ndarray:
        is_shortened = text.str.contains("...", regex=False)
        if is_shortened.any():
            problem = "was shortened when it was printed. Save the log as Parquet or npz"
            raise self.refusal(is_shortened, name, problem)
        text = text.str.replace(_ARRAY_SYNTAX, " ", regex=True).str.strip()
        text = text.str.replace("true", "1").str.replace("false", "0")
        lists = pyarrow.compute.utf8_split_whitespace(pyarrow.array(text.mask(text == "")))
        try:
            return self._stacked(name, lists)
        except pyarrow.ArrowInvalid as error:
            number = rf"({_number_pattern('.')}|nan|[-+]?inf)"
            is_bad = ~text.str.fullmatch(rf"({number}(\s+{number})*)?")
            raise self.refusal(is_bad, name, "is not an array of numbers") from error

    def _typed_numbers(self, name: str) -> np.ndarray:
        column = pyarrow.array(self.cells[name])
        try:
            if pyarrow.types.is_nested(column.type):
                return self._stacked(name, column)
            return np.array(column.cast(pyarrow.float64(), safe=False))[:, None]
        except pyarrow.ArrowException as error:
            raise self.refusal(self.cells[name].notna(), name, "is not a number") from error

    def _stacked(self, name: str, lists: pyarrow.Array) -> np.ndarray:
        """Return a column of lists as (rows, width) numbers. Nested lists are flattened."""
        rows = np.arange(len(lists))
        while pyarrow.types.is_nested(lists.type):
            lengths = pyarrow.compute.list_value_length(lists).fill_null(0)
            rows = np.repeat(rows, np.array(lengths))
            lists = pyarrow.compute.list_flatten(lists)
        values = np.array(lists.cast(pyarrow.float64(), safe=False))
        widths = np.bincount(rows, minlength=len(self.cells))
        width = max(1, widths.max())
        is_short = (widths > 0) & (widths < width)
        if is_short.any():
            raise self.refusal(is_short, name, f"does not have {width} numbers, as others do")
        stacked = np.full((len(widths), width), np.nan)
        stacked[widths > 0] = values.reshape(-1, width)
        return stacked

    def has_dates(self, name: str) -> bool:
        return re.match(_DATE, str(self.cells[name].iloc[0]).lower()) is not None

    def times(self, name: str, must_be_sure: bool) -> np.ndarray | None:
        """Return dates, or floats that rise with time, or None if the column has neither.

        Dates such as 01/02/2024 may begin with the day or the month. Where that changes their
        order they give floats, which only hint at it, or None if `must_be_sure` is set.
        """
        if pandas.api.types.is_numeric_dtype(self.cells[name]):
            return self._typed_numbers(name)[:, 0]
        first = str(self.cells[name].iloc[0]).lower()
        if re.match(r"\d+ days?\b", first):
            durations = pandas.to_timedelta(self.cells[name], errors="coerce")
            return np.asarray(durations.dt.total_seconds(), float)
        if self.has_dates(name):
            readings = _readings_of_dates(self.spellings(name))
            if len(readings) == 1:
                return readings[0]
            return readings[0].astype(float) if readings and not must_be_sure else None
        if re.fullmatch(r"[\d:.]+\s?[ap]m", first):
            readings = _readings_of_dates("2000/12/31 " + self.spellings(name))
            return readings[0].astype(float) if readings else None
        if self.is_text(name) or re.fullmatch(r"[\d:.]+", first):
            digits = self.spellings(name).str.replace(":", "")  # 9:59 is before 10:00
            with suppress(pyarrow.ArrowInvalid):
                return _as_floats(digits.str.replace(self.decimal, "."))
        return None

    def infer_decimal_mark(self, names: Sequence[str]) -> Literal[".", ","] | None:
        """Go by the cells that read only one way. Without any, a cell such as 1,234 is refused."""
        marked = {}
        for name in filter(self.is_text, names):
            column = self.spellings(name)
            has_mark = column.str.contains("[.,]") & ~column.str.startswith("(")
            some = column[has_mark].iloc[:1000].to_frame()
            marked[name] = _without_number_format(Table(some, self.path).text(name))
            point, comma = (marked[name].str.fullmatch(_number_pattern(mark)) for mark in ".,")
            if (point ^ comma).any():
                return "." if (point & ~comma).sum() >= (comma & ~point).sum() else ","
        for name, text in marked.items():
            unsure = text.str.fullmatch(_THOUSAND_OR_ONE)
            unsure &= text.str.contains(",") | (self.separator == ";")
            if unsure.any():
                problem = "has two readings. Give --decimal . or --decimal ,"
                raise self.refusal(self.cells.index == unsure.idxmax(), name, problem)
        return None


def _readings_of_dates(text: pandas.Series) -> list[np.ndarray]:
    """Return the ways in which all the cells are dates, one for each order that they give."""
    is_iso = re.match(r"\d{4}-", text.iloc[0]) is not None
    readings = {}
    for way in [{"format": "ISO8601"}] if is_iso else [{"dayfirst": True}, {}]:
        with warnings.catch_warnings(), suppress(ValueError):
            warnings.simplefilter("ignore", UserWarning)  # of the formats that pandas infers
            dates = pandas.to_datetime(text, utc=True, **way).dt.tz_localize(None).to_numpy()
            readings[dates.argsort(kind="stable").tobytes()] = dates
    return list(readings.values())
