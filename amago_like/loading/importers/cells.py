"""The columns of a CSV or Parquet file as numbers, or a message with the row and the column."""

import csv
import io
import re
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


def _plain(name: object) -> str:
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
        found = found or [i for i, one in enumerate(present) if _plain(one) == _plain(name)]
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
    """The wanted columns, indexed by the row numbers that a spreadsheet would show.

    Attributes:
        decimal: The decimal mark of its text cells.
    """

    path: Path
    cells: "pandas.DataFrame"
    decimal: str = "."

    def refusal(self, marks: Iterable[bool], name: str, problem: str) -> ConfigError:
        """For the first row that is marked."""
        first = int(np.argmax(np.asarray(marks)))
        row, cell = self.cells.index[first], self.cells[name].iloc[first]
        shown = "the empty cell" if str(cell) == "" else repr(str(cell)[:40])
        return ConfigError(f"{self.path}, row {row}, column '{name}': {shown} {problem}.")

    def is_text(self, name: str) -> bool:
        filled = self.cells[name].dropna()
        return bool(len(filled)) and isinstance(filled.iloc[0], str)

    def text(self, name: str) -> "pandas.Series":
        cells = self.cells[name].fillna("").astype(str).str.normalize("NFKC").str.strip()
        return cells.str.lower().str.replace("\N{MINUS SIGN}", "-")

    def categories(self, name: str) -> list[str] | None:
        """Its distinct words, if none of its cells begins as a number does or holds a decimal."""
        if not self.is_text(name):
            return None
        words = sorted(set(self.text(name).unique()) - {"", "nan", "n/a", "null"})
        are_flags = set(words) <= {*_FLAGS, *_MISSING}
        are_numbers = any(re.search(r"^\W*\d|\d[.,]\d", word) for word in words)
        return None if are_flags or are_numbers else words

    def numbers(self, name: str) -> np.ndarray:
        """(rows, width) in float64, with NaN for an empty cell. A category is its index."""
        if (words := self.categories(name)) is not None:
            indices = self.text(name).map({word: index for index, word in enumerate(words)})
            return indices.to_numpy(float)[:, None]
        if not self.is_text(name):
            return self._stored_numbers(name)
        text = self.text(name).replace(_FLAGS)
        missing = text.isin(_MISSING)
        if (bad := ~(missing | text.str.fullmatch(_number_pattern(self.decimal)))).any():
            raise self.refusal(bad, name, "is not a number")
        digits = text.str.replace("[ ',]" if self.decimal == "." else "[ '.]", "", regex=True)
        return digits.str.replace(",", ".").mask(missing, "nan").astype(float).to_numpy()[:, None]

    def _stored_numbers(self, name: str) -> np.ndarray:
        column = self.cells[name]
        try:
            if column.dtype != object:
                return column.to_numpy(float, na_value=np.nan)[:, None]
            rows = [np.ravel(np.asarray(cell, float)) for cell in column]  # Parquet's lists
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


def read_parquet(path: Path, names: Sequence[str]) -> Table:
    pandas, arrow = (import_extra(module, "tables") for module in ("pandas", "pyarrow"))
    try:
        frame = pandas.read_parquet(path)
    except (arrow.ArrowException, OSError) as error:
        raise ConfigError(f"{path} is damaged, or is not a Parquet file: {error}") from error
    frame = frame.reset_index(drop=all(name is None for name in frame.index.names))
    cells = frame.iloc[:, find_names(names, list(frame), path)].set_axis(names, axis=1)
    return Table(path, cells.set_axis(range(1, len(cells) + 1)))


def read_csv(path: Path, names: Sequence[str]) -> tuple[Table, str]:
    """And its separator. The header is the first line that has the names."""
    pandas = import_extra("pandas", "tables")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    lines, wanted = text.split("\n", _LINES_TO_THE_HEADER), set(map(_plain, names))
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
            candidates, key=lambda one: (len(wanted & set(map(_plain, one[0]))), len(one[0]))
        )
        places = find_names(names, header, path)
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
    return Table(path, cells[(cells != "").any(axis=1) & ~is_header & ~is_remark]), separator
