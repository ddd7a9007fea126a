"""Ranges of rows from a safetensors file, by plain reads.

The library either maps a file, which ends a process with SIGBUS if another node deletes it, or
reads a whole tensor for each slice.
"""

import json
import math
import os
from typing import BinaryIO, NamedTuple

import numpy as np

_DTYPES = {"BOOL": np.dtype(bool)} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in (("i", (1, 2, 4, 8)), ("u", (1, 2, 4, 8)), ("f", (2, 4, 8)))
    for size in sizes
}


class StoredArray(NamedTuple):
    """An array in a safetensors file, which begins `offset` bytes from the start of the file."""

    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int

    def read(self, file: BinaryIO, start: int = 0, stop: int | None = None) -> np.ndarray:
        stop = self.shape[0] if stop is None else min(stop, self.shape[0])
        rows = np.empty((max(0, stop - start), *self.shape[1:]), self.dtype)
        file.seek(self.offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize)
        if file.readinto(rows.reshape(-1).view(np.uint8)) != rows.nbytes:  # type: ignore[attr-defined]
            raise EOFError("it is cut short")
        return rows


def read_header(file: BinaryIO) -> tuple[dict[str, StoredArray], dict[str, str]]:
    """Return a file's arrays and metadata, after checking each size against the file's."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    if 8 + length > size:
        raise EOFError("it is shorter than its header")
    header, arrays = json.loads(file.read(length)), {}
    metadata = dict(header.pop("__metadata__", {}))
    for name, facts in header.items():
        dtype, shape = _DTYPES[facts["dtype"]], checked_sizes(facts["shape"])
        start, stop = (8 + length + offset for offset in checked_sizes(facts["data_offsets"]))
        if stop > size or stop - start != math.prod(shape) * dtype.itemsize:
            raise EOFError(f"'{name}' is cut short")
        arrays[name] = StoredArray(dtype, shape, start)
    return arrays, metadata


def checked_sizes(values: list[object]) -> tuple[int, ...]:
    sizes = tuple(value for value in values if type(value) is int and 0 <= value < 2**62)
    if len(sizes) != len(values):
        raise ValueError(f"{values} are not sizes")
    return sizes
