"""A run of trajectories laid end to end, in memory or in a file."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from amago_like.spaces import Arrays
from amago_like.trajectory import Trajectory

T = TypeVar("T")
OBS, EXTRAS, RL2S = "obs/", "extras/", "rl2s"
# A note: the env steps that it took to get a trajectory, where they are more than its length.
FRAMES_SPENT = "frames_spent"
# Column name -> (shape of one row, dtype)
Layout = dict[str, tuple[tuple[int, ...], np.dtype]]


class Entry(NamedTuple):
    """One trajectory of a shard. It takes `length + 1` rows, starting at `first_row`."""

    first_row: int
    length: int
    start_time: int
    terminated: bool
    truncated: bool
    weights_version: int
    env_name: str


@dataclass(eq=False, slots=True)
class Shard:
    """Columns with a row per timestep: `rl2s`, `obs/<key>` and `extras/<key>`.

    Attributes:
        columns: Arrays, or what slices like one. None while the rows are only on disk.
        path: None until the rows have been written. Several shards may share a file.
        read: Fetches a range of rows of the named columns from that file.
        checksums: The CRC-32 of each whole column, where the file's own format checks none.
        notes: Those of each trajectory that has any, by its position. They stay in memory.
        file_row: Where its rows begin in that file.
        row, state_row: Where its rows begin in the replay buffer and in the table of recurrent
            states; 0 if they are not there.
        known_returns: What `returns` gave, once it has been asked.
        action_space: The space that its actions were stored for, as JSON. It is empty where the
            file does not say, as in a run's own replay.
    """

    entries: list[Entry]
    layout: Layout
    columns: dict[str, Any] | None = None
    path: Path | None = None
    read: Callable[[int, int, Collection[str]], Arrays] | None = field(default=None, repr=False)
    checksums: dict[str, int] = field(default_factory=dict, repr=False)
    notes: dict[int, Arrays] = field(default_factory=dict, repr=False)
    file_row: int = 0
    row: int = 0
    state_row: int = 0
    known_returns: np.ndarray | None = field(default=None, repr=False, compare=False)
    action_space: str = field(default="", repr=False)

    @classmethod
    def join(cls, trajectories: Sequence[Trajectory]) -> "Shard":
        entries, row = [], 0
        for t in trajectories:
            ends = (t.terminated, t.truncated)
            entries.append(Entry(row, len(t), t.start_time, *ends, t.weights_version, t.env_name))
            row += len(t) + 1
        columns = {RL2S: np.concatenate([t.rl2s for t in trajectories], dtype=np.float32)}
        for key in trajectories[0].obs:
            columns[OBS + key] = np.concatenate([t.obs[key] for t in trajectories])
        for key, example in trajectories[0].extras.items():
            no_action = np.zeros_like(example[:1])  # the final timestep has none
            parts = [part for t in trajectories for part in (t.extras[key], no_action)]
            columns[EXTRAS + key] = np.concatenate(parts)
        notes = {index: t.notes for index, t in enumerate(trajectories) if t.notes}
        return cls(entries, layout_of(columns), columns, notes=notes)

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def row_count(self) -> int:
        return self.entries[-1].first_row + self.entries[-1].length + 1

    @property
    def nbytes(self) -> int:
        row_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.layout.values())
        return self.row_count * row_bytes

    def returns(self) -> np.ndarray:
        """Return the sum of each trajectory's rewards."""
        sums = self.rows(0, self.row_count, [RL2S])[RL2S][:, 0].astype(np.float64).cumsum()
        first, length = np.array([entry[:2] for entry in self.entries]).T
        # Rounded, so that equal returns stay equal whatever came before them in the sums.
        self.known_returns = np.round(sums[first + length] - sums[first], 6)
        return self.known_returns

    def frames_spent_on(self, index: int) -> int:
        return int(self.notes.get(index, {}).get(FRAMES_SPENT, [self.entries[index].length])[0])

    def rows(self, start: int, stop: int, names: Collection[str] | None = None) -> Arrays:
        """Return rows of the named columns. They may be views, so do not write to them."""
        if self.columns is not None:
            return {name: self.columns[name][start:stop] for name in names or self.columns}
        assert self.read is not None
        return self.read(start, stop, names or self.layout)

    def trajectory(self, index: int) -> Trajectory:
        entry = self.entries[index]
        rows = self.rows(entry.first_row, entry.first_row + entry.length + 1)
        return Trajectory(
            obs=with_prefix(rows, OBS),
            rl2s=rows[RL2S],
            terminated=entry.terminated,
            truncated=entry.truncated,
            start_time=entry.start_time,
            env_name=entry.env_name,
            weights_version=entry.weights_version,
            extras={key: array[:-1] for key, array in with_prefix(rows, EXTRAS).items()},
            notes=dict(self.notes.get(index, {})),
        )

    def trajectories(self) -> list[Trajectory]:
        return [self.trajectory(index) for index in range(len(self))]


def layout_of(columns: Arrays) -> Layout:
    return {name: (column.shape[1:], column.dtype) for name, column in columns.items()}


def with_prefix(columns: dict[str, T], prefix: str) -> dict[str, T]:
    return {name[len(prefix) :]: v for name, v in columns.items() if name.startswith(prefix)}
