"""Finds the table in a CSV file, below any titles, and returns its cells as text."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import pandas
import pyarrow

from amago_like.errors import ConfigError
from amago_like.loading.importers.cells import MISSING, TEXT, Table
from amago_like.loading.importers.rows import plain_name
from amago_like.settings.gin_text import decode

Row = tuple[int, list[str]]  # the number that a spreadsheet would show, and the cells

_SEPARATORS = "\t;|, "  # those that are least often found within a cell come first
_LINES_TO_THE_HEADER = 100
_ROWS_AT_A_TIME = 10_000  # each cell is a Python string until its rows are stored as columns
_LONGEST_CELL = 2**31 - 1  # the csv module's own limit is too short for a printed image
_STRING = pyarrow.large_string()
_NUMBER = re.compile(r"""["']?[-+(\[$€£\N{MINUS SIGN}]*\s*[.,]?\d(?!/[a-z])""")
_LIST_CELL = re.compile(r"(?<![^,;|\s])\[(?:[^\[\]]|\[[^\[\]]*\])*\]")


def read_csv(path: Path, names: Sequence[str]) -> Table:
    """Read a CSV file, which may be compressed, that should have columns with these names."""
    with pyarrow.input_stream(path) as stream:
        content = decode(stream.read(), str(path)).encode()
    csv.field_size_limit(_LONGEST_CELL)
    top = content[:1_000_000].splitlines(keepends=True)[:_LINES_TO_THE_HEADER] or [b""]
    lines = [line.decode(errors="ignore").rstrip("\r\n") for line in top]
    separator, header, first_row = _layout(lines, names)
    content = content[sum(map(len, top[:first_row])) :]
    if b'"' not in content and b"[" in content:  # lists that a script printed without quotes
        content = _LIST_CELL.sub(r'"\g<0>"', content.decode()).encode()

    rows = _steps(path, content, separator, header, first_row)
    head = list(islice(rows, _LINES_TO_THE_HEADER))
    if _has_row_names(head, len(header), separator, is_quoted=content.startswith(b'"')):
        header = ["", *header]
    notes = []
    if _begins_with_units(head):
        number, _ = head.pop(0)
        notes.append(f"Skipped       row {number}, which has units")
    cells = _as_columns(path, chain(head, rows), header)
    return Table(cells, path, separator, notes=notes)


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


def _steps(
    path: Path, content: bytes, separator: str, header: list[str], first_row: int
) -> Iterator[Row]:
    """Yield the rows that are not empty, not remarks, and not the header again."""
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")
    lines = map(str.expandtabs, text) if separator == " " else text
    empty_rows = ["\n", separator * len(header)]  # for a quote that is never closed to swallow
    reader = csv.reader(chain(lines, empty_rows), delimiter=separator, skipinitialspace=True)
    has_names = not all(name.isdecimal() for name in header if name)
    lines_read = 0
    for number, written in enumerate(reader, first_row + 1):
        cells = list(map(str.strip, written))
        spans_lines = reader.line_num > lines_read + 1
        lines_read = reader.line_num
        if spans_lines and any(_holds_rows(cell, separator, len(header)) for cell in written):
            raise ConfigError(
                f"{path}, row {number}: a quote opens a cell and is not closed, so the rows after "
                "it would be read as part of that cell. Remove the quote."
            )
        is_header = has_names and cells[: len(header)] == header
        if any(cells) and not is_header and not _is_remark(cells, header):
            yield number, cells


def _holds_rows(cell: str, separator: str, width: int) -> bool:
    """Return whether a stray quote has made one cell of all the rows up to the next quote."""
    is_array = re.fullmatch(r"(?s)\w*[(\[].*[)\]] ?", cell) is not None  # it is printed in lines
    has_lines = "\n" in cell or "\r" in cell
    return has_lines and not is_array and cell.count(separator) >= max(1, width - 1)


def _is_remark(cells: list[str], header: list[str]) -> bool:
    if not cells[0].startswith("#"):
        return False
    is_set_off = cells[0][:2] in ("#", "# ") and header[:1] != ["#"]
    return is_set_off or not any(cells[1:])


def _as_columns(path: Path, rows: Iterator[Row], header: list[str]) -> pandas.DataFrame:
    """Store the rows under the header, with empty cells where a row is short."""
    width = len(header)
    numbers: list[int] = []
    chunks: list[list[pyarrow.Array]] = [[] for _ in header]
    while some := list(islice(rows, _ROWS_AT_A_TIME)):
        for number, cells in some:
            if any(cells[width:]):
                raise ConfigError(
                    f"{path}, row {number}: it has more cells than the header. A decimal comma "
                    "needs quotes, or another separator."
                )
            cells += [""] * (width - len(cells))
            numbers.append(number)
        for position, column in enumerate(chunks):
            column.append(pyarrow.array([cells[position] for _, cells in some], _STRING))
    columns = [pandas.array(pyarrow.chunked_array(column, _STRING), TEXT) for column in chunks]
    frame = pandas.DataFrame(dict(enumerate(columns)), index=numbers, copy=False)
    frame.columns = header
    return frame


def _has_row_names(head: list[Row], width: int, separator: str, is_quoted: bool) -> bool:
    """Return whether rows begin with a name that the header has no cell for, as R writes them."""
    may_be_decimal_comma = separator == "," and not is_quoted
    is_longer = sum(any(cells[width:]) for _, cells in head) > len(head) / 2
    are_unique = len({cells[0] for _, cells in head}) == len(head)
    return is_longer and not may_be_decimal_comma and are_unique


def _begins_with_units(head: list[Row]) -> bool:
    """Return whether the first row has words, and no numbers, above the next row's numbers."""
    if len(head) < 2:
        return False
    (_, first), (_, second) = head[:2]
    above_numbers = [a for a, b in zip(first, second, strict=False) if _NUMBER.match(b)]
    words = [cell for cell in above_numbers if not _NUMBER.match(cell)]
    # A unit may have digits, as 1, (0/1) and 10^3 m do.
    others = [cell for cell in above_numbers if _NUMBER.match(cell)]
    are_units = all(cell == "1" or re.search(r"[/^]", cell) for cell in others)
    return are_units and sum(word.lower() not in MISSING for word in words) > others.count("1")
