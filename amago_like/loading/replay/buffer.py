"""Columns of timesteps in one block of memory each, so that a batch is a single gather."""

import bisect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from amago_like.loading.formats.shard import Shard
from amago_like.loading.replay.mirror import DeviceMirror
from amago_like.nets.layers.packing import MAGIC_PAD_VAL
from amago_like.spaces import Arrays


class RowBuffer:
    """Lends out ranges of rows, which keep their place until they are freed. Row 0 is padding.

    Attributes:
        columns: (capacity, ...) arrays.
        mirror: If there is one, batches are gathered on its device.
    """

    def __init__(self) -> None:
        self.columns: Arrays = {}
        self.mirror: DeviceMirror | None = None
        self.capacity = self._end = self._next = 1
        self._holes: list[tuple[int, int]] = []  # (start, stop) below `_end`, in order

    def allocate(self, count: int) -> int:
        """The first of `count` free rows. With FIFO eviction, next fit acts as a ring buffer."""
        holes = self._holes
        first = bisect.bisect_left(holes, self._next, key=lambda hole: hole[1])
        for position in range(first - len(holes), first):
            start, stop = holes[position]
            if stop - start >= count:
                holes[position] = (start + count, stop)
                if stop - start == count:
                    del holes[position]
                break
        else:
            start = holes.pop()[0] if holes and holes[-1][1] == self._end else self._end
            self._end = start + count
        self._next = start + count
        return start

    def free(self, start: int, count: int) -> None:
        holes, stop = self._holes, start + count
        position = bisect.bisect_left(holes, (start, stop))
        if position < len(holes) and holes[position][0] == stop:
            stop = holes.pop(position)[1]
        if position and holes[position - 1][1] == start:
            position -= 1
            start = holes.pop(position)[0]
        holes.insert(position, (start, stop))

    def insert(self, columns: Arrays) -> int:
        """Copy rows in, and return where they start."""
        start = self.allocate(len(next(iter(columns.values()))))
        self.write(start, columns)
        return start

    def adopt(self, shard: Shard, columns: Arrays) -> None:
        """Hold `columns` for a loaded shard, in place of those of its own that equal them."""
        assert shard.columns is not None
        shard.row = self.insert(columns)
        for name in columns.keys() & shard.columns.keys():
            if self.read(name, 0, 0).dtype == shard.layout[name][1]:
                shard.columns[name] = BufferColumn(self, name, shard.row)

    def write(self, start: int, columns: Arrays) -> None:
        for name in columns.keys() - self.columns.keys():
            example = columns[name]
            column = np.empty((self.capacity, *example.shape[1:]), example.dtype)
            column[0] = MAGIC_PAD_VAL
            self.columns[name] = column
        if self._end > self.capacity:
            self._grow()
        for name, values in columns.items():
            self.columns[name][start : start + len(values)] = values
        if self.mirror is not None:
            self.mirror.note_written(start + np.arange(len(values)))

    def _grow(self) -> None:
        self.capacity = self._end + self._end // 4
        for name in list(self.columns):
            column = self.columns.pop(name)
            shape = (self.capacity, *column.shape[1:])
            with suppress(ValueError):  # NumPy refuses while anything else refers to it
                column.resize(shape)  # a realloc, so a large column is never held twice
            if len(column) < self.capacity:
                old, column = column, np.empty(shape, column.dtype)
                column[: len(old)] = old
            self.columns[name] = column

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        return self.columns[name][start:stop].copy()

    def gather(self, rows: np.ndarray, names: Iterable[str]) -> dict[str, Tensor]:
        """(*rows.shape, ...) for each name."""
        if self.mirror is not None:
            return self.mirror.gather(self.columns, rows, names)
        return {name: torch.from_numpy(self.columns[name].take(rows, 0)) for name in names}

    def scatter(self, rows: np.ndarray, columns: Mapping[str, np.ndarray]) -> None:
        for name, values in columns.items():
            self.columns[name][rows] = values
        if self.mirror is not None:
            self.mirror.note_written(rows.ravel())


@dataclass(slots=True)
class BufferColumn:
    """Stands in for one of a shard's columns, whose rows have moved to a buffer."""

    buffer: RowBuffer
    name: str
    start: int

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.buffer.read(self.name, self.start + rows.start, self.start + rows.stop)
