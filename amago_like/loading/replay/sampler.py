"""Draws windows by array arithmetic over a flat index of trajectories."""

import math
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from amago_like.loading.batch import Batch, BatchSize, window_bounds
from amago_like.loading.formats.shard import OBS, RL2S, Shard, with_prefix
from amago_like.nets.layers.packing import MAGIC_PAD_VAL

Draw = Callable[[int], tuple[np.ndarray, np.ndarray]]
"""From a count to that many trajectory numbers, and uniforms that place a window in each.

The draws of a smaller count must be the first of a larger one's.
"""

_MIN_ACCEPTANCE = 0.5


class Windows(NamedTuple):
    """Spans of consecutive timesteps. Each field is (B,) int64.

    Attributes:
        lengths: Transitions, burn-in included.
        rows, state_rows: Where the first timestep is in the buffer and in the table of recurrent
            states; 0 if it is not there.
        numbers, offsets: The trajectory, and how far into it the span starts.
    """

    lengths: np.ndarray
    start_times: np.ndarray
    terminated: np.ndarray
    rows: np.ndarray
    state_rows: np.ndarray
    burn_in: np.ndarray
    numbers: np.ndarray
    offsets: np.ndarray

    def select(self, which: np.ndarray | slice) -> "Windows":
        return Windows(*(field[which] for field in self))

    def buffer_rows(self) -> np.ndarray:
        """(B, L), with the row of padding wherever the buffer has no timestep."""
        steps = np.arange(self.lengths.max() + 1)
        rows = self.rows[:, None] + steps
        rows[steps >= ((self.lengths + 1) * (self.rows > 0))[:, None]] = 0
        return rows

    def as_batch(self, columns: dict[str, Tensor]) -> Batch:
        """What `RLData_pad_collate` would give, from their gathered (B, L, ...) columns."""
        rl2s, lengths = columns[RL2S], self.lengths[:, None]
        steps = np.arange(rl2s.shape[1])
        time_idxs = self.start_times[:, None] + steps
        time_idxs[steps > lengths] = MAGIC_PAD_VAL
        dones = steps[1:] > lengths - self.terminated[:, None]
        return Batch(
            obs=with_prefix(columns, OBS),
            rl2s=rl2s,
            rews=rl2s[:, 1:, :1].clone(),
            dones=torch.from_numpy(dones[..., None]),
            actions=rl2s[:, 1:, 1:].clone(),
            time_idxs=torch.from_numpy(time_idxs[..., None]),
            lengths=self.lengths - self.burn_in,
            burn_in=self.burn_in if self.burn_in.any() else None,
        )


class TrajectoryIndex:
    """A queue of trajectories as a table. Adding or dropping one costs O(1), amortised.

    A row holds the first five fields of `Windows` for a whole trajectory. A trajectory's weight is
    its length, but at least some floor.
    """

    def __init__(self) -> None:
        self._table, self._first, self._end = np.empty((0, 5), np.int64), 0, 0
        self._sums = np.zeros(1, np.int64)  # of the weights before each row of `_table`
        self._floor = 1
        self.longest = 0  # of the trajectories that it has ever held

    def __len__(self) -> int:
        return self._end - self._first

    @property
    def table(self) -> np.ndarray:
        return self._table[self._first : self._end]

    def cumulative_weights(self, floor: int) -> np.ndarray:
        """(n+1,), from an arbitrary start."""
        if floor != self._floor:
            self._floor = floor
            self._sum_from(self._first)
        return self._sums[self._first : self._end + 1]

    def _sum_from(self, row: int) -> None:
        weights = np.maximum(self._table[row : self._end, 0], self._floor)
        self._sums[row + 1 : self._end + 1] = self._sums[row] + weights.cumsum()

    def extend(self, shards: Sequence[Shard]) -> None:
        new = [
            (length, start_time, terminated, s.row and s.row + at, s.state_row and s.state_row + at)
            for s in shards
            for at, length, start_time, terminated, *_ in s.entries
        ]
        if not new:
            return
        if self._end + len(new) > len(self._table):
            live, size = self.table, 2 * (len(self) + len(new))
            self._table, self._sums = np.empty((size, 5), np.int64), np.zeros(size + 1, np.int64)
            self._table[: len(live)], self._first, self._end = live, 0, len(live)
            self._sum_from(0)
        self._table[self._end : self._end + len(new)] = new
        self._end += len(new)
        self._sum_from(self._end - len(new))
        self.longest = max(self.longest, *(row[0] for row in new))

    def drop_oldest(self, count: int) -> None:
        self._first += count


class WindowSampler:
    """Over several indexes, whose trajectories are numbered one after another."""

    def __init__(self, *indexes: TrajectoryIndex) -> None:
        self._indexes = indexes
        self._likely_rows = BatchSize.min_rows  # saves a second draw; the result is the same

    def __len__(self) -> int:
        return sum(map(len, self._indexes))

    def total_weight(self, floor: int) -> int:
        sums = (index.cumulative_weights(floor) for index in self._indexes if len(index))
        return sum(int(own[-1] - own[0]) for own in sums)

    def pick(self, uniforms: np.ndarray, floor: int | None) -> np.ndarray:
        """Trajectory numbers: uniform, or in proportion to max(length, `floor`)."""
        if floor is None:
            return (uniforms * len(self)).astype(np.int64)
        left, numbers = (uniforms * self.total_weight(floor)).astype(np.int64), 0
        for index in filter(len, self._indexes):
            sums = index.cumulative_weights(floor)
            numbers += sums[1:].searchsorted(left + sums[0], "right")
            left -= sums[-1] - sums[0]
        return np.asarray(numbers)

    def pick_one(self, uniform: Callable[[], float], floor: int | None) -> int:
        if floor is None or all(index.longest <= floor for index in self._indexes):
            return int(uniform() * len(self))
        return int(self.pick(np.array([uniform()]), floor)[0])

    def lengths_of(self, numbers: np.ndarray) -> np.ndarray:
        """Return the number of transitions in each of these trajectories."""
        return self._look_up(numbers)[0]

    def _look_up(self, numbers: np.ndarray) -> np.ndarray:
        first, *others = filter(len, self._indexes)
        found, passed = first.table.take(numbers, 0, mode="clip"), len(first)
        for index in others:
            later = numbers >= passed
            found[later] = index.table.take(numbers[later] - passed, 0, mode="clip")
            passed += len(index)
        return found.T

    def draws(self, seed: int, floor: int | None = None) -> Draw:
        """Each window takes two uniforms of `random.Random(seed)`. `floor` is that of `pick`."""

        def draw(count: int) -> tuple[np.ndarray, np.ndarray]:
            uniforms = seeded_uniforms(seed, 2 * count)
            return self.pick(uniforms[::2], floor), uniforms[1::2]

        return draw

    def draws_by_length(self, seed: int, window: int) -> Draw:
        """In proportion to max(length, `window`), at a cost that the lengths cannot raise.

        Among similar lengths that is rejection sampling, whose draws seeded runs depend on.
        """
        longest = max(index.longest for index in self._indexes)
        if longest <= window:
            return self.draws(seed)
        if self.total_weight(window) < _MIN_ACCEPTANCE * longest * len(self):
            return self.draws(seed, window)

        def draw(count: int, spare: int = 6) -> tuple[np.ndarray, np.ndarray]:
            # An attempt takes a uniform to pick and one to accept; a success, one more to place.
            uniforms = seeded_uniforms(seed, spare * count)
            numbers = self.pick(uniforms[:-2], None)
            accepted = uniforms[1:-1] * longest <= np.maximum(self._look_up(numbers)[0], window)
            marks, at = accepted.tolist(), 0
            successes: list[int] = []
            while at < len(marks) and len(successes) < count:
                successes += [at] * marks[at]
                at += 2 + marks[at]
            if len(successes) < count:
                return draw(count, 2 * spare)
            chosen = np.array(successes)
            return numbers[chosen], uniforms[chosen + 2]

        return draw

    def sample(
        self, size: BatchSize, draw: Draw, window: int, mode: str, burn_in: int = 0
    ) -> Windows:
        """Each has up to `window` transitions, after as much of `burn_in` as its trajectory has."""
        count = size.rows or self._likely_rows
        while True:
            numbers, uniforms = draw(count)
            lengths, start_times, terminated, rows, state_rows = self._look_up(numbers)
            start, stop = window_bounds(lengths, window, mode, uniforms)
            if size.rows:
                break
            totals = (stop - start).cumsum()
            if totals[-1] >= size.timesteps:
                count = max(size.min_rows, int(totals.searchsorted(size.timesteps)) + 1)
                self._likely_rows = count + count // 4 + 2
                break
            count = math.ceil(1.25 * count * size.timesteps / totals[-1])
        first = np.maximum(start - burn_in, 0) if burn_in else start
        places = (rows + first * (rows > 0), state_rows + first * (state_rows > 0))
        spans = (stop - first, start_times + first, terminated * (stop == lengths))
        windows = Windows(*spans, *places, start - first, numbers, first)
        return windows if size.rows else windows.select(slice(count))


def seeded_uniforms(seed: int, count: int) -> np.ndarray:
    return np.fromiter(iter(random.Random(seed).random, None), np.float64, count)
