"""Finds the table in a CSV file, below any titles, and returns its cells as text."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

import clevercsv
import pandas

from amago_like.errors import ConfigError
from amago_like.loading.importers.cells import MISSING, TEXT
from amago_like.loading.importers.rows import plain_name
from amago_like.settings.gin_text import decode

_LINES_TO_THE_HEADER = 100
_SPARE_COLUMNS = 8  # so that a row with too many cells is read, and can be named
_ROWS_AT_A_TIME = 50_000  # pandas makes a Python string of each cell that it reads
_NUMBER = re.compile(r"""["']?[-+(\[$€£\N{MINUS SIGN}]*\s*[.,]?\d(?!/[a-z])""")
_LIST_CELL = re.compile(r"(?<![^,;|\s])\[(?:[^\[\]]|\[[^\[\]]*\])*\]")


def read_csv(path: Path, names: Sequence[str]) -> tuple[pandas.DataFrame, str, list[str]]:
    """Read a CSV file that should have columns with these names.

    Returns:
        The cells, indexed by the row numbers that a spreadsheet would show; the separator; and
        lines that tell the user what was assumed.
    """
    content = decode(path.read_bytes(), str(path)).encode()
    lines = [line.decode(errors="ignore") for line in content[:1_000_000].splitlines()]
    lines = lines[: 2 * _LINES_TO_THE_HEADER]
    separator = _separator_of(lines, names)
    header: list[str] = []
    try:
        header, first_row = _find_header(lines, separator, names)
        titles = rb"\A(?:[^\r\n]*(?:\r\n?|\n|\Z)){%d}" % first_row
        # An empty first row keeps pandas from taking a column for the index.
        content = re.sub(titles, b"\n", content, count=1)
        if b'"' not in content and b"[" in content:  # lists that a script printed without quotes
            content = _LIST_CELL.sub(r'"\g<0>"', content.decode()).encode()
        cells = _parse(content, separator, len(header) + _SPARE_COLUMNS)
    except (csv.Error, pandas.errors.ParserError) as error:
        if unclosed := re.search(r"EOF inside string starting at row (\d+)", str(error)):
            raise _stray_quote(path, first_row + int(unclosed[1])) from error
        raise ConfigError(
            f"{path} is not a table of {len(header)} columns: {str(error).strip()}"
        ) from error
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
        return cells.iloc[1:], separator, [f"Skipped       row {cells.index[0]}, which has units"]
    return cells, separator, []


def _separator_of(lines: list[str], names: Sequence[str]) -> str:
    """Let CleverCSV judge the last of these lines, since the first may be titles."""
    for line in lines:
        is_spaced_header = {*names} <= {*line.split()} and not re.search(r"[,;\t|]", line)
        if is_spaced_header and not line.startswith("#") and not _NUMBER.match(names[0]):
            return " "  # whatever commas the rows have are decimal marks
    rows = [line for line in lines if line.strip() and not line.startswith("#")]
    sample = _LIST_CELL.sub("0", "\n".join(rows))
    sample = "\n".join(" ".join(filter(None, row.split(" "))) for row in sample.split("\n")[-30:])
    # Spaces are also found within cells, so they separate cells only where nothing else does.
    usual = [mark for mark in ",;\t|" if 2 * sample.count(mark) > sample.count("\n")]
    dialect = clevercsv.Sniffer().sniff(sample, delimiters=usual) if usual else None
    return dialect.delimiter if dialect and dialect.delimiter else " "


def _split(line: str, separator: str) -> list[str]:
    line = line.strip() if separator == " " else line
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _find_header(lines: list[str], separator: str, names: Sequence[str]) -> tuple[list[str], int]:
    """Return the names of the columns, and the number of lines that come before the steps."""
    wanted = set(map(plain_name, names))
    # NumPy's savetxt puts "# " before the header.
    rows = [_split(re.sub(r"^#+ *(?=[^,;\t|])", "", line), separator) for line in lines] or [[]]
    matches = [len(wanted.intersection(map(plain_name, row))) for row in rows]
    best = max(range(len(rows[:_LINES_TO_THE_HEADER])), key=lambda i: (matches[i], len(rows[i])))
    width = max(map(len, rows))
    positions = [str(position) for position in range(width)]
    are_positions = all(name.isdecimal() for name in wanted)
    if not wanted <= set(positions):
        if are_positions and matches[best] < len(wanted):
            return positions, best
        if matches[best] or not any(map(_NUMBER.match, rows[best])):
            return rows[best], best + 1
        return positions, best  # there is no header, and the error will list the positions
    for index, (line, row) in enumerate(zip(lines, rows, strict=True)):
        named = [cell for cell in row if cell]
        if len(named) > 1 and named == positions[: len(named)]:
            return row, index + 1  # pandas gave the columns these very names
        is_full = len(row) > max(map(int, wanted)) and not line.startswith("#")
        if is_full and any(_NUMBER.match(row[int(name)]) for name in wanted):
            return positions, index
    return positions, len(lines)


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
        long = column[column.str.contains("\n", regex=False)]
        long = long[~long.str.match(r"\w*[(\[]")]  # arrays are printed over several lines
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
