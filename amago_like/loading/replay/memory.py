"""The part of a replay buffer that is in memory: rows, recurrent states and open episodes."""

from collections.abc import Callable, Iterable

import numpy as np
from torch import Tensor

from amago_like.loading.formats.shard import EXTRAS, Layout, Shard
from amago_like.loading.replay.buffer import BufferColumn, RowBuffer
from amago_like.loading.replay.states import MEMORY, StateTable
from amago_like.spaces import Arrays
from amago_like.trajectory import Trajectory


class ReplayMemory:
    """Holds the columns that batches are made of. A shard keeps any others itself.

    With a relabeler, fresh trajectories may have other keys or shapes than the stored files. Such
    a shard keeps all of its columns, and its `row` stays 0.

    Attributes:
        layout: The columns that every file must have. The first file sets it, if nobody has.
        derived: Further columns for batches, each as a function of some stored rows.
        open: By env, the steps so far of each episode that has not ended.
    """

    def __init__(self) -> None:
        self.buffer = RowBuffer()
        self.layout: Layout | None = None
        self.derived: dict[str, Callable[[Arrays], np.ndarray]] = {}
        self.states: StateTable | None = None
        self.open: dict[int, Shard] = {}
        self.cached_bytes = 0

    def batch_columns(self, rows: Arrays) -> Arrays:
        assert self.layout is not None
        stored = {name: np.asarray(rows[name], dtype) for name, (_, dtype) in self.layout.items()}
        return stored | {name: derive(rows) for name, derive in self.derived.items()}

    def gather(self, rows: np.ndarray, names: Iterable[str] | None = None) -> dict[str, Tensor]:
        assert self.layout is not None
        if not self.buffer.columns:  # everything is on disk, but padding still comes from here
            blank = {
                name: np.zeros((0, *shape), kind) for name, (shape, kind) in self.layout.items()
            }
            self.buffer.write(0, self.batch_columns(blank))
        return self.buffer.gather(rows, names or [*self.layout, *self.derived])

    def _adopt_layout(self, shard: Shard) -> None:
        self.layout = self.layout or _required(shard)

    def _fits(self, shard: Shard) -> bool:
        assert self.layout is not None
        shapes = {name: shape for name, (shape, _) in shard.layout.items()}
        return all(shapes.get(name) == shape for name, (shape, _) in self.layout.items())

    def admit(self, shard: Shard) -> None:
        self._adopt_layout(shard)
        self.admit_states(shard)
        if shard.columns is not None:
            if self._fits(shard):
                self.buffer.adopt(shard, self.batch_columns(shard.columns))
            self.cached_bytes += shard.nbytes

    def admit_states(self, shard: Shard) -> None:
        if self.states is not None:
            shard.state_row = self.states.buffer.insert({MEMORY: self.states.first_states(shard)})

    def unload(self, shard: Shard) -> None:
        """From now on its rows are read from disk."""
        if shard.columns is not None:
            if shard.row:
                self.buffer.free(shard.row, shard.row_count)
            self.cached_bytes -= shard.nbytes
            shard.columns, shard.row = None, 0

    def forget(self, shard: Shard) -> None:
        self.unload(shard)
        if self.states is not None:
            self.states.settle()  # before the rows are lent again
            self.states.buffer.free(shard.state_row, shard.row_count)

    def update_open(self, closed: Iterable[int], new_steps: dict[int, Trajectory]) -> None:
        """Drop the open episodes of the envs `closed`, then append each env's new steps."""
        if self.states is not None:
            self.states.settle()
        for shard in (self.open.pop(env) for env in closed if env in self.open):
            if shard.row:
                self.buffer.free(shard.row, _room(shard.row_count))
            if self.states is not None:
                self.states.buffer.free(shard.state_row, _room(shard.row_count))
        for env, steps in new_steps.items():
            self.open[env] = self._extended(self.open.get(env), Shard.join([steps]))

    def _extended(self, held: Shard | None, new: Shard) -> Shard:
        assert new.columns is not None
        self._adopt_layout(new)
        held = held or Shard([new.entries[0]._replace(length=0)], new.layout)
        length = held.entries[0].length
        if _required(new) == self.layout:
            columns = self.batch_columns(new.columns)
            held.row = _append(self.buffer, held.row, length, columns)
            held.columns = {name: BufferColumn(self.buffer, name, held.row) for name in columns}
        else:
            old = held.columns or new.columns
            held.columns = {k: np.concatenate([old[k][:length], v]) for k, v in new.columns.items()}
        if self.states is not None:
            states = {MEMORY: self.states.first_states(new)}
            held.state_row = _append(self.states.buffer, held.state_row, length, states)
        held.entries[0] = held.entries[0]._replace(length=length + new.entries[0].length)
        return held


def _required(shard: Shard) -> Layout:
    return {name: row for name, row in shard.layout.items() if not name.startswith(EXTRAS)}


def _room(rows: int) -> int:
    """An open episode has a power of two of rows, so that on average each is moved once."""
    return 1 << (rows - 1).bit_length()


def _append(buffer: RowBuffer, start: int, length: int, new: Arrays) -> int:
    """Write from the last timestep of `length` transitions on. Returns where they start now."""
    room = _room(length + len(next(iter(new.values()))))
    if not start:
        start = buffer.allocate(room)
    elif room > _room(length + 1):
        old, start = start, buffer.allocate(room)
        buffer.write(start, {name: buffer.read(name, old, old + length) for name in new})
        buffer.free(old, _room(length + 1))
    buffer.write(start + length, new)
    return start
