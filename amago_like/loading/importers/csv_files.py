"""Finds the table in a CSV file, below any titles, and returns its cells as text."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

import pandas

from amago_like.errors import ConfigError
from amago_like.loading.importers.cells import MISSING, TEXT, Table
from amago_like.loading.importers.rows import plain_name
from amago_like.settings.gin_text import decode

_SEPARATORS = "\t;|, "  # those that are least often found within a cell come first
_LINES_TO_THE_HEADER = 100
_SPARE_COLUMNS = 8  # so that a row with too many cells is read, and can be named
_ROWS_AT_A_TIME = 50_000  # pandas makes a Python string of each cell that it reads
_NUMBER = re.compile(r"""["']?[-+(\[$€£\N{MINUS SIGN}]*\s*[.,]?\d(?!/[a-z])""")
_LIST_CELL = re.compile(r"(?<![^,;|\s])\[(?:[^\[\]]|\[[^\[\]]*\])*\]")


def read_csv(path: Path, names: Sequence[str]) -> Table:
    """Read a CSV file that should have columns with these names."""
    content = decode(path.read_bytes(), str(path)).encode()
    lines = content[:1_000_000].splitlines()[:_LINES_TO_THE_HEADER] or [b""]
    try:
        separator, header, first_row = _layout(
            [one.decode(errors="ignore") for one in lines], names
        )
        titles = rb"\A(?:[^\r\n]*(?:\r\n?|\n|\Z)){%d}" % first_row
        # An empty first row keeps pandas from taking a column for the index.
        content = re.sub(titles, b"\n", content, count=1)
        if b'"' not in content and b"[" in content:  # lists that a script printed without quotes
            content = _LIST_CELL.sub(r'"\g<0>"', content.decode()).encode()
        cells = _parse(content, separator, len(header) + _SPARE_COLUMNS)
    except (csv.Error, pandas.errors.ParserError) as error:
        if unclosed := re.search(r"EOF inside string starting at row (\d+)", str(error)):
            raise _stray_quote(path, first_row + int(unclosed[1])) from error
        raise ConfigError(f"{path} is not a table: {str(error).strip()}") from error
    is_quoted = content.startswith(b'\n"')
    del content
    cells.index += first_row
    _refuse_swallowed_rows(path, cells, separator, len(header))
    cells = cells[_holds_a_step(cells, header)]
    if _has_row_names(cells, len(header), separator, is_quoted):
        header = ["", *header]
    too_long = (cells.iloc[:, len(header) :] != "").any(axis=1)
    if too_long.any():
        raise ConfigError(
            f"{path}, row {too_long.idxmax()}: it has more cells than the header. A decimal comma "
            "needs quotes, or another separator."
        )
    cells = cells.iloc[:, : len(header)].set_axis(header, axis=1)
    if _begins_with_units(cells):
        note = f"Skipped       row {cells.index[0]}, which has units"
        return Table(cells.iloc[1:], path, separator, notes=[note])
    return Table(cells, path, separator)


def _split(line: str, separator: str) -> list[str]:
    line = re.sub(r"^#+ *(?=[^,;\t|])", "", line)  # NumPy's savetxt puts "# " before the header
    line = line.expandtabs().strip() if separator == " " else line
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _layout(lines: list[str], names: Sequence[str]) -> tuple[str, list[str], int]:
    """Return the separator, the names of the columns, and the number of lines above the steps.

    The header is the first line that some separator splits into the wanted names.
    """
    wanted = set(map(plain_name, names))
    if all(name.isdecimal() for name in wanted):
        return _layout_by_position(lines, [int(name) for name in wanted])
    most_matches, layout = 0, None
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            cells = _split(line, separator)
            matches = len(wanted.intersection(map(plain_name, cells)))
            if matches > most_matches:
                most_matches, layout = matches, (separator, cells, number)
        if most_matches == len(wanted):
            break
    return layout or _layout_by_position(lines, [])


def _layout_by_position(lines: list[str], wanted: list[int]) -> tuple[str, list[str], int]:
    """Number the columns from 0, unless the first of the widest rows is plainly their header."""
    sample = [_LIST_CELL.sub("0", line) for line in lines if line and not line.startswith("#")]
    usual = (mark for mark in _SEPARATORS if 2 * sum(mark in one for one in sample) > len(sample))
    separator = next(usual, " ")
    rows = [_split(_LIST_CELL.sub("0", line), separator) for line in lines]
    widest = max(rows, key=len)
    positions = [str(position) for position in range(len(widest))]
    named = list(filter(None, widest))
    is_from_pandas = named == positions[: len(named)] and len(named) > 1
    has_other_names = not wanted and not any(map(_NUMBER.match, widest))
    if is_from_pandas or has_other_names or max(wanted, default=0) >= len(widest):
        return separator, widest, rows.index(widest) + 1
    for index, (line, row) in enumerate(zip(lines, rows, strict=True)):
        is_full = len(row) > max(wanted, default=0) and not line.startswith("#")
        if is_full and any(_NUMBER.match(row[position]) for position in wanted):
            return separator, positions, index
    return separator, positions, 0


def _parse(content: bytes, separator: str, width: int) -> pandas.DataFrame:
    chunks = pandas.read_csv(
        io.BytesIO(content),
        sep=r"\s+" if separator == " " else separator,
        names=range(width),
        dtype=TEXT,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        chunksize=_ROWS_AT_A_TIME,
    )
    return pandas.concat(one.fillna("").apply(lambda cells: cells.str.strip()) for one in chunks)


def _stray_quote(path: Path, row: int) -> ConfigError:
    return ConfigError(
        f"{path}, row {row}: a quote opens a cell and is not closed, so the rows after it would "
        "be read as part of that cell. Remove the quote."
    )


def _refuse_swallowed_rows(path: Path, cells: pandas.DataFrame, separator: str, width: int) -> None:
    """A stray quote makes one cell of all the rows up to the next quote."""
    for _, column in cells.items():
        is_long = column.str.contains("\n", regex=False)
        if not is_long.any():
            continue
        long = column[is_long & ~column.str.match(r"\w*[(\[]")]  # arrays are printed in lines
        holds_rows = long.str.count(re.escape(separator)) >= max(1, width - 1)
        if holds_rows.any():
            raise _stray_quote(path, holds_rows.idxmax())


def _holds_a_step(cells: pandas.DataFrame, header: list[str]) -> pandas.Series:
    """Mark the rows that are not empty, not remarks, and not the header again."""
    first = cells[0]
    rest_is_empty = (cells.iloc[:, 1:] == "").all(axis=1)
    is_remark = first.str.match(r"#( |$)") & (header[:1] != ["#"])
    is_remark |= rest_is_empty & ((first == "") | first.str.startswith("#"))
    is_header = (cells.iloc[:, : len(header)] == header).all(axis=1)
    is_header &= not all(name.isdecimal() for name in header if name)
    return ~(is_remark | is_header)


def _has_row_names(cells: pandas.DataFrame, width: int, separator: str, is_quoted: bool) -> bool:
    """R's write.table begins each row with a name, for which the header has no cell."""
    may_be_decimal_comma = separator == "," and not is_quoted
    is_longer = (cells[width] != "").sum() > len(cells) / 2
    return is_longer and not may_be_decimal_comma and cells[0].is_unique


def _begins_with_units(cells: pandas.DataFrame) -> bool:
    """Return whether the first row has words, and no numbers, above the next row's numbers."""
    if len(cells) < 2:
        return False
    first, second = cells.iloc[0], cells.iloc[1]
    above_numbers = [a for a, b in zip(first, second, strict=True) if _NUMBER.match(b)]
    words = [cell for cell in above_numbers if not _NUMBER.match(cell)]
    # A unit may have digits, as 1, (0/1) and 10^3 m do.
    others = [cell for cell in above_numbers if _NUMBER.match(cell)]
    are_units = all(cell == "1" or re.search(r"[/^]", cell) for cell in others)
    return are_units and sum(word.lower() not in MISSING for word in words) > others.count("1")
