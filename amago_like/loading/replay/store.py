"""The index of a replay buffer: which trajectories exist, and which are held in memory."""

import bisect
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from amago_like.errors import FormatError, warn
from amago_like.loading.formats import inspect_file, load_columns, time_in_name
from amago_like.loading.formats.shard import EXTRAS, Layout, Shard
from amago_like.loading.replay.folder import FolderWatch

__all__: list[str] = []


@dataclass
class Arrivals:
    """A running account of the files that other processes added to `fifo`.

    Attributes:
        counted_until: Files named with this time or an earlier one were counted before.
    """

    counted_until: float = 0.0
    frames: Counter[str] = field(default_factory=Counter)
    latest_weights_version: int = -1

    def note_file(self, written_at: float, weights_version: int) -> None:
        self.counted_until = max(self.counted_until, written_at)
        self.latest_weights_version = weights_version


class _Queue:
    """Shards in order, addressed by a running trajectory number that eviction never shifts."""

    def __init__(self) -> None:
        self.shards: list[Shard] = []
        self.ends: list[int] = []
        self.start = 0  # the number of the oldest trajectory that may be sampled
        self.nbytes = 0
        self.longest = 0  # of the trajectories that it has ever held

    def __len__(self) -> int:
        return self.ends[-1] - self.start if self.ends else 0

    def append(self, shard: Shard) -> None:
        self.ends.append(self.start + len(self) + len(shard))
        self.shards.append(shard)
        self.nbytes += shard.nbytes
        self.longest = max(self.longest, *(entry.length for entry in shard.entries))

    def locate(self, index: int) -> tuple[Shard, int]:
        number = self.start + index
        position = bisect.bisect_right(self.ends, number)
        shard = self.shards[position]
        return shard, number - self.ends[position] + len(shard.entries)

    def trim(self, max_size: int, max_bytes: int | None) -> list[Shard]:
        """Keep the newest trajectories; return the shards that no longer hold any of them."""
        self.start += max(0, len(self) - max_size)
        count = 0
        while count < len(self.shards) - 1 and self.shards[count].path is not None:
            if self.ends[count] > self.start and self.nbytes <= (max_bytes or self.nbytes):
                break
            self.start = max(self.start, self.ends[count])
            self.nbytes -= self.shards[count].nbytes
            count += 1
        dropped = self.shards[:count]
        del self.shards[:count], self.ends[:count]
        return dropped

    def remove(self, unwanted: set[Shard]) -> None:
        kept = [shard for shard in self.shards if shard not in unwanted]
        self.shards, self.ends, self.nbytes = [], [], 0
        for shard in kept:
            self.append(shard)


class TrajectoryStore:
    """The trajectories of a `fifo` and a `protected` folder, numbered from 0 to `len` - 1.

    Sampling is uniform, so no file is worth more than another in memory: the cache admits
    files while it has room, and frees them as they are evicted.

    Attributes:
        layout: The columns that every file must have. The first file sets it, if nobody has.
    """

    def __init__(self, fifo: Path, protected: Path, cache_bytes: int, max_file_bytes: int) -> None:
        self.fifo, self.protected = _Queue(), _Queue()
        self.layout: Layout | None = None
        self.arrivals = Arrivals()
        self.cached_bytes = 0
        self._fifo_folder, self._protected_folder = FolderWatch(fifo), FolderWatch(protected)
        self._cache_limit, self._max_file_bytes = cache_bytes, max_file_bytes
        self._files: dict[Path, dict[str, list[Shard]]] = {fifo: {}, protected: {}}
        self._skipped: dict[Path, tuple[int, int] | None] = {}
        self._scanned = self._warned_of_vanishing = False

    def __len__(self) -> int:
        return len(self.fifo) + len(self.protected)

    def locate(self, index: int) -> tuple[Shard, int]:
        """The shard that holds a trajectory, and its position there."""
        fifo_size = len(self.fifo)
        if index < fifo_size:
            return self.fifo.locate(index)
        return self.protected.locate(index - fifo_size)

    def add(self, shard: Shard) -> None:
        """Index fresh trajectories that this process will write later."""
        self.scan_once()  # older files come first
        self.layout = self.layout or _required_columns(shard)
        self.fifo.append(shard)
        self.cached_bytes += shard.nbytes

    def mark_written(self, shards: Sequence[Shard]) -> None:
        """These added shards now make up one file."""
        assert shards[0].path is not None
        self._files[self._fifo_folder.path][shards[0].path.name] = list(shards)
        if self.cached_bytes > self._cache_limit:
            self._release(shards)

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
            self._evict(max_size, max_bytes)
        # Last, so that files which a fellow rank evicted first do not count as vanished.
        for path, names in listings.items():
            self._drop_vanished([path / name for name in self._files[path].keys() - names])

    def _admit_all(self, folder: Path, names: Iterable[str]) -> None:
        counted_until = self.arrivals.counted_until
        for written_at, name in sorted((time_in_name(name) or 0.0, name) for name in names):
            if (shard := self._open(folder / name)) is None:
                continue
            self._files[folder][name] = [shard]
            # A file that someone else named has no known age, so it is never evicted.
            evictable = written_at and folder == self._fifo_folder.path
            (self.fifo if evictable else self.protected).append(shard)
            if evictable and (written_at > counted_until or self.arrivals.frames):
                self.arrivals.note_file(written_at, shard.entries[-1].weights_version)
                for index, entry in enumerate(shard.entries):
                    self.arrivals.frames[entry.env_name] += shard.frames_spent_on(index)

    def _open(self, path: Path) -> Shard | None:
        if path in self._skipped and self._skipped[path] == _signature(path):
            return None
        try:
            shard = inspect_file(path, self._max_file_bytes)
            self._check_layout(shard)
            if self.cached_bytes + shard.nbytes <= self._cache_limit:
                load_columns(shard)
                self.cached_bytes += shard.nbytes
        except FileNotFoundError:  # evicted by another process since the listing
            return None
        except FormatError as error:
            self._skip(path, error)
            return None
        self.layout = self.layout or _required_columns(shard)
        return shard

    def _check_layout(self, shard: Shard) -> None:
        for name, (shape, _) in (self.layout or {}).items():
            found = shard.layout[name][0] if name in shard.layout else "missing"
            if found != shape:
                raise FormatError(
                    f"{shard.path} is from another env: '{name}' is {found}, not {shape}."
                )

    def _skip(self, path: Path, error: FormatError) -> None:
        if path not in self._skipped:
            warn(f"{error} It is skipped, and left where it is.")
        self._skipped[path] = _signature(path)  # tried again if it changes, as during a copy

    def drop_unreadable(self, shard: Shard, error: FormatError | FileNotFoundError) -> None:
        assert shard.path is not None
        if isinstance(error, FormatError):
            self._skip(shard.path, error)
            self._forget([shard.path])
        else:
            self._drop_vanished([shard.path])

    def _drop_vanished(self, paths: list[Path]) -> None:
        if not paths:
            return
        if not self._warned_of_vanishing:
            warn(f"{paths[0]} has vanished. It is skipped, as any other will be that does.")
        self._warned_of_vanishing = True
        self._forget(paths)

    def _forget(self, paths: Iterable[Path]) -> None:
        shards = {shard for path in paths for shard in self._files[path.parent].pop(path.name)}
        self._release(shards)
        self.fifo.remove(shards)
        self.protected.remove(shards)

    def _evict(self, max_size: int, max_bytes: int | None) -> None:
        files = self._files[self._fifo_folder.path]
        for shard in self.fifo.trim(max_size, max_bytes):
            assert shard.path is not None
            self._release([shard])
            files[shard.path.name].remove(shard)
            if not files[shard.path.name]:
                del files[shard.path.name]
                shard.path.unlink(missing_ok=True)

    def _release(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            if shard.columns is not None:
                self.cached_bytes -= shard.nbytes
                shard.columns = None


def _required_columns(shard: Shard) -> Layout:
    return {name: row for name, row in shard.layout.items() if not name.startswith(EXTRAS)}


def _signature(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return None
