"""Notices what other processes do to a folder, without listing it more often than needed."""

import os
import time
from pathlib import Path

from amago_like.files import PARTIAL_SUFFIX, remove_if_abandoned

__all__: list[str] = []

# Two changes within one tick of the file system's clock leave the same modification time.
_CLOCK_TICK_NS = 20_000_000
# Network file systems cache that time, so it is never trusted for long.
_TRUST_SECONDS = 5.0
_SLOW_LISTING_SECONDS = 0.01
_MAX_SHARE_OF_TIME = 0.02


class FolderWatch:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._listed_mtime_ns: int | None = None
        self._listed_at = 0.0
        self._listing_seconds = 0.0

    def names_if_changed(self) -> set[str] | None:
        """The visible names, or None if they can be taken to be those of the last call."""
        start = time.monotonic()
        age = start - self._listed_at
        slow = self._listing_seconds > _SLOW_LISTING_SECONDS
        if slow and age * _MAX_SHARE_OF_TIME < self._listing_seconds:
            return None
        try:
            mtime_ns = self.path.stat().st_mtime_ns
            if mtime_ns == self._listed_mtime_ns and age < _TRUST_SECONDS:
                return None
            settled = abs(time.time_ns() - mtime_ns) > _CLOCK_TICK_NS
            cpu_start = time.thread_time()  # not the wall clock: a busy machine is no big folder
            names = set(os.listdir(self.path))
        except FileNotFoundError:
            return set()
        hidden = {name for name in names if name[0] == "."}
        self._listed_mtime_ns = mtime_ns if settled else None
        self._listed_at, self._listing_seconds = start, time.thread_time() - cpu_start
        for name in hidden:
            if name.endswith(PARTIAL_SUFFIX):
                remove_if_abandoned(self.path / name)
        return names - hidden
