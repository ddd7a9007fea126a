"""A folder of trajectory files: what other processes do to it, and how much disk it may take."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from amago_like.errors import warn
from amago_like.system.files import PARTIAL_SUFFIX, PASSING_ERRORS

# Two changes within one tick of the file system's clock leave the same modification time.
_CLOCK_TICK_SECONDS = 0.02
# Network file systems cache that time, so it is never trusted for long.
_TRUST_SECONDS = 5.0
_SLOW_LISTING_SECONDS = 0.01
_MAX_SHARE_OF_TIME = 0.02
ABANDONED_AFTER_SECONDS = 600.0


class FolderWatch:
    """Lists a folder no more often than needed. It times things by this process's clock alone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._mtime_ns: int | None = None
        self._changed_at = self._listed_at = self._listing_seconds = 0.0
        self._partial_since: dict[str, float] = {}

    def names_if_changed(self) -> set[str] | None:
        """The visible names, or None if they can be taken to be those of the last call."""
        start = time.monotonic()
        age = start - self._listed_at
        slow = self._listing_seconds > _SLOW_LISTING_SECONDS
        if slow and age * _MAX_SHARE_OF_TIME < self._listing_seconds:
            return None
        try:
            if (mtime_ns := self.path.stat().st_mtime_ns) != self._mtime_ns:
                self._mtime_ns, self._changed_at = mtime_ns, start
            if self._listed_at > self._changed_at + _CLOCK_TICK_SECONDS and age < _TRUST_SECONDS:
                return None
            cpu_start = time.thread_time()  # not the wall clock: a busy machine is no big folder
            names = set(os.listdir(self.path))
        except FileNotFoundError:
            return set()
        except OSError as error:
            if error.errno not in PASSING_ERRORS:
                raise
            warn(f"Cannot list {self.path} for now ({error.strerror}). It will be tried again.")
            return None
        hidden = {name for name in names if name[0] == "."}
        self._listed_at, self._listing_seconds = start, time.thread_time() - cpu_start
        self._remove_abandoned({name for name in hidden if name.endswith(PARTIAL_SUFFIX)}, start)
        return names - hidden

    def _remove_abandoned(self, partials: set[str], now: float) -> None:
        """Those of killed writers. A live one renames its file within moments."""
        self._partial_since = {name: self._partial_since.get(name, now) for name in partials}
        for name, since in self._partial_since.items():
            if now - since > ABANDONED_AFTER_SECONDS:
                (self.path / name).unlink(missing_ok=True)


def free_bytes(path: Path) -> int:
    """On the disk where `path` is, or will be."""
    existing = next(one for one in (path, *path.absolute().parents) if one.exists())
    return shutil.disk_usage(existing).free


class DiskQuota:
    """Holds a folder's files to half of the room that they had at the start, or to their size then.

    It is fixed once, so that a disk which others fill never shrinks the buffer.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._sizes = path, dict[Path, int]()
        self._used, self._limit, self._warned = 0, 0, False

    def add(self, file: Path) -> None:
        with suppress(OSError):  # the next listing tells of a file that has gone
            self._sizes[file] = file.stat().st_size
            self._used += self._sizes[file]

    def remove(self, file: Path) -> None:
        self._used -= self._sizes.pop(file, 0)

    def room(self) -> int:
        return self._limit or max(1, self._used, (self._used + free_bytes(self._path)) // 2)

    @property
    def limit(self) -> int:
        self._limit = self.room()
        return self._limit

    def uncompressed_limit(self, uncompressed_bytes: int) -> int | None:
        """Of files that now unpack to this many bytes. None while they fit."""
        if self._used <= self.limit:
            return None
        if not self._warned:
            self._warned = True
            warn(
                f"The replay buffer has filled its share of the disk, {self.limit / 1e6:,.0f} MB, "
                "so its oldest trajectories go early. DiskTrajDataset.dset_max_bytes sets another."
            )
        return max(1, uncompressed_bytes * self.limit // self._used)
