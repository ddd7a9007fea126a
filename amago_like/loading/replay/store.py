"""A replay buffer with the disk as its log: which trajectories exist, and where their rows are."""

import bisect
import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from amago_like.errors import FormatError, warn
from amago_like.loading.formats import inspect_file, load_columns, reading, time_in_name
from amago_like.loading.formats.shard import Shard
from amago_like.loading.replay.arrivals import Arrivals, add_marks
from amago_like.loading.replay.folder import DiskQuota, FolderWatch
from amago_like.loading.replay.memory import ReplayMemory
from amago_like.loading.replay.sampler import TrajectoryIndex, Windows, WindowSampler
from amago_like.loading.replay.states import StateTable
from amago_like.spaces import Arrays
from amago_like.system.files import UnreachableError
from amago_like.trajectory import Trajectory

T = TypeVar("T")


class _Queue:
    """Shards in order, addressed by a running trajectory number that eviction never shifts."""

    def __init__(self) -> None:
        self.shards: list[Shard] = []
        self.ends: list[int] = []
        self.start = 0  # the number of the oldest trajectory that may be sampled
        self.nbytes = 0
        self.index = TrajectoryIndex()

    def __len__(self) -> int:
        return len(self.index)

    def extend(self, shards: Sequence[Shard]) -> None:
        end = self.start + len(self)
        self.ends += [end := end + len(shard) for shard in shards]
        self.shards += shards
        self.nbytes += sum(shard.nbytes for shard in shards)
        self.index.extend(shards)

    def replace(self, shards: Sequence[Shard]) -> None:
        self.index.drop_oldest(len(self))
        self.shards, self.ends, self.nbytes = [], [], 0
        self.extend(shards)

    def note_unloaded(self, shard: Shard) -> None:
        """For one of the newest shards, whose rows have left the buffer."""
        pairs = zip(reversed(self.shards), reversed(self.ends), strict=True)
        stop = max(0, next(end for own, end in pairs if own is shard) - self.start)
        self.index.table[max(0, stop - len(shard)) : stop, Windows._fields.index("rows")] = 0

    def locate(self, index: int) -> tuple[Shard, int]:
        number = self.start + index
        position = bisect.bisect_right(self.ends, number)
        shard = self.shards[position]
        return shard, number - self.ends[position] + len(shard.entries)

    def skip(self, count: int) -> None:
        """Stop sampling the oldest trajectories."""
        self.start += max(0, count)
        self.index.drop_oldest(max(0, count))

    def trim(self, max_size: int, max_bytes: int | None) -> list[Shard]:
        """Keep the newest trajectories; return the shards that no longer hold any of them."""
        self.skip(len(self) - max_size)
        count = 0
        while count < len(self.shards) - 1 and self.shards[count].path is not None:
            if self.ends[count] > self.start and self.nbytes <= (max_bytes or self.nbytes):
                break
            self.skip(self.ends[count] - self.start)
            self.nbytes -= self.shards[count].nbytes
            count += 1
        dropped = self.shards[:count]
        del self.shards[:count], self.ends[:count]
        return dropped


class TrajectoryStore:
    """The trajectories of a `fifo` and a `protected` folder, then open ones, numbered from 0.

    No file is worth more than another in memory, so the cache admits files while it has room,
    and frees them as they are evicted.

    Attributes:
        fit_actions: Converts the actions of each file to the env's, as the file is opened.
    """

    def __init__(self, fifo: Path, protected: Path, cache_bytes: int, max_file_bytes: int) -> None:
        self.fifo, self.protected, self.open = self._queues = _Queue(), _Queue(), _Queue()
        self.sampler = WindowSampler(*(queue.index for queue in self._queues))
        self.memory = ReplayMemory()
        self.arrivals = Arrivals()
        self._fifo_folder, self._protected_folder = FolderWatch(fifo), FolderWatch(protected)
        self._cache_limit, self._max_file_bytes = cache_bytes, max_file_bytes
        self._files: dict[Path, dict[str, list[Shard]]] = {fifo: {}, protected: {}}
        self._skipped: dict[Path, tuple[int, int] | None] = {}
        self._counted: set[str] = set()  # files that were admitted once, and then dropped
        self.quota = DiskQuota(fifo)
        self.fit_actions: Callable[[Shard], None] | None = None
        self._scanned = self._warned_of_vanishing = False

    def __len__(self) -> int:
        return len(self.sampler)

    @property
    def cached_bytes(self) -> int:
        return self.memory.cached_bytes

    def locate(self, index: int) -> tuple[Shard, int]:
        """The shard that holds a trajectory, and its position there."""
        for queue in self._queues:
            if index < len(queue):
                break
            index -= len(queue)
        return queue.locate(index)

    def read(self, number: int, read: Callable[[Shard, int], T]) -> T | None:
        """Apply `read` to a trajectory's place. A file that has gone bad is dropped, for None."""
        shard, index = self.locate(number)
        if shard.columns is not None:
            return read(shard, index)
        assert shard.path is not None
        try:
            with reading(shard.path):
                return read(shard, index)
        except FormatError as error:
            self._skip(shard.path, error)
            self._counted.add(shard.path.name)
            self._forget([shard.path])
        except FileNotFoundError:
            self._drop_vanished([shard.path])
        return None

    def gather(
        self, windows: Windows, names: Iterable[str] | None = None
    ) -> dict[str, Tensor] | None:
        """(B, L, ...) padded columns. None if a file had to be dropped, so draw again."""
        columns = self.memory.gather(windows.buffer_rows(), names)
        if windows.rows.all():
            return columns
        spans = np.stack([windows.numbers, windows.offsets, windows.lengths + 1], 1).tolist()
        for row in np.flatnonzero(windows.rows == 0).tolist():
            number, offset, count = spans[row]
            if (rows := self.read(number, functools.partial(_span, offset, count))) is None:
                return None
            rows = self.memory.batch_columns(rows)
            for name, column in columns.items():
                column[row, :count].copy_(torch.tensor(rows[name]), non_blocking=True)
        return columns

    def keep_states(self, states: StateTable) -> None:
        """From now on, every timestep has a recurrent state."""
        self.update_open(list(self.memory.open), {})
        self.memory.states = states
        for queue in self._queues:
            for shard in queue.shards:
                self.memory.admit_states(shard)
            size = len(queue)
            queue.replace(queue.shards)
            queue.skip(len(queue) - size)

    def update_open(self, closed: Iterable[int], new_steps: dict[int, Trajectory]) -> None:
        """Drop the open episodes of the envs `closed`, then append each env's new steps."""
        self.memory.update_open(closed, new_steps)
        self.open.replace(list(self.memory.open.values()))

    def add(self, shard: Shard) -> None:
        """Index fresh trajectories that this process will write later."""
        self.scan_once()  # older files come first
        self.memory.admit(shard)
        self.fifo.extend([shard])

    def mark_written(self, shards: Sequence[Shard]) -> None:
        """These added shards now make up one file."""
        assert shards[0].path is not None
        self._files[self._fifo_folder.path][shards[0].path.name] = list(shards)
        self.quota.add(shards[0].path)
        for shard in shards if self.cached_bytes > self._cache_limit else ():
            self.memory.unload(shard)
            self.fifo.note_unloaded(shard)

    @property
    def has_files(self) -> bool:
        return any(self._files.values())

    def scan_once(self) -> None:
        """Not done at construction, because an actor never reads the buffer."""
        if not self._scanned:
            self.refresh()

    def refresh(self, max_size: int | None = None, max_bytes: int | None = None) -> None:
        """Catch up with the folders. With `max_size`, also evict the oldest of `fifo`."""
        self._scanned, listings = True, {}
        for folder in (self._fifo_folder, self._protected_folder):
            if (names := folder.names_if_changed()) is not None:
                listings[folder.path] = names
                self._admit_all(folder.path, names.difference(self._files[folder.path]))
        if max_size is not None:
            self._evict(max_size, max_bytes or self.quota.uncompressed_limit(self.fifo.nbytes))
        # Last, so that files which a fellow rank evicted first do not count as vanished.
        for path, names in listings.items():
            self._drop_vanished([path / name for name in self._files[path].keys() - names])

    def _admit_all(self, folder: Path, names: Iterable[str]) -> None:
        arrivals = self.arrivals
        found = ((not arrivals.was_counted(n), time_in_name(n) or 0.0, n) for n in names)
        for is_new, written_at, name in sorted(found):
            if (shard := self._open(folder / name)) is None:
                continue
            self._files[folder][name] = [shard]
            # A file that someone else named has no known age, so it is never evicted.
            evictable = written_at and folder == self._fifo_folder.path
            (self.fifo if evictable else self.protected).extend([shard])
            if evictable:
                self.quota.add(folder / name)
                add_marks(arrivals.marks, [name])
            if evictable and name not in self._counted and (is_new or arrivals.frames):
                arrivals.latest_weights_version = shard.entries[-1].weights_version
                for index, entry in enumerate(shard.entries):
                    arrivals.frames[entry.env_name] += shard.frames_spent_on(index)

    def _open(self, path: Path) -> Shard | None:
        if path in self._skipped and self._skipped[path] == _signature(path):
            return None
        try:
            shard = inspect_file(path, self._max_file_bytes)
            self._check_layout(shard)
            if self.fit_actions is not None:
                self.fit_actions(shard)
            if self.cached_bytes + shard.nbytes <= self._cache_limit:
                load_columns(shard)
        except FileNotFoundError:  # evicted by another process since the listing
            return None
        except FormatError as error:
            self._skip(path, error)
            return None
        self._skipped.pop(path, None)
        self.memory.admit(shard)
        return shard

    def _check_layout(self, shard: Shard) -> None:
        for name, (shape, _) in (self.memory.layout or {}).items():
            found = shard.layout[name][0] if name in shard.layout else "missing"
            if found != shape:
                raise FormatError(
                    f"{shard.path} is from another env: '{name}' is {found}, not {shape}."
                )

    def _skip(self, path: Path, error: FormatError) -> None:
        passing = isinstance(error, UnreachableError)
        if path not in self._skipped:
            fate = "will be tried again" if passing else "is skipped, and left where it is"
            warn(f"{error} It {fate}.")
        # Any other is tried again if it changes, as during a copy.
        self._skipped[path] = (-1, -1) if passing else _signature(path)

    def _drop_vanished(self, paths: list[Path]) -> None:
        if not paths:
            return
        if not self._warned_of_vanishing:
            warn(f"{paths[0]} has vanished. It is skipped, as any other will be that does.")
        self._warned_of_vanishing = True
        self._forget(paths)

    def _forget(self, paths: Sequence[Path]) -> None:
        for path in paths:
            self.quota.remove(path)
        shards = {shard for path in paths for shard in self._files[path.parent].pop(path.name)}
        for shard in shards:
            self.memory.forget(shard)
        for queue in (self.fifo, self.protected):
            queue.replace([shard for shard in queue.shards if shard not in shards])

    def _evict(self, max_size: int, max_bytes: int | None) -> None:
        files = self._files[self._fifo_folder.path]
        for shard in self.fifo.trim(max_size, max_bytes):
            assert shard.path is not None
            self.memory.forget(shard)
            files[shard.path.name].remove(shard)
            if not files[shard.path.name]:
                del files[shard.path.name]
                self.quota.remove(shard.path)
                shard.path.unlink(missing_ok=True)


def _span(offset: int, count: int, shard: Shard, index: int) -> Arrays:
    first = shard.entries[index].first_row + offset
    return shard.rows(first, first + count)


def _signature(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return None
