"""Writes trajectories to a folder."""

import os
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Protocol

from amago_like.errors import ConfigError
from amago_like.loading.formats import file_name, npz_format, shard_format, time_in_name
from amago_like.loading.formats.shard import Shard
from amago_like.loading.replay.store import TrajectoryStore
from amago_like.settings import NonNegative, Size, configurable
from amago_like.settings.checks import checked
from amago_like.system.files import PathLike
from amago_like.trajectory import Trajectory

__all__ = ["TrajectoryWriter"]

Format = Literal["traj", "npz", "npz-compressed"]
SHARD_BYTES = 64 << 20
_FAR_FUTURE = 2**32  # Unix seconds; beyond it a float cannot tell microseconds apart
FILES_PER_BUFFER = 16  # at least; bounds how far the folder can exceed its limit


class OpenStore(Protocol):
    def update_open(self, closed: list[int], new_steps: dict[int, Trajectory]) -> None: ...


@configurable("loading")
class TrajectoryWriter:
    """Gathers trajectories into files. Call `flush` at the end, or use it in a `with` block.

    Args:
        folder: Where the files go.
        save_trajs_as: The file format: "traj" (safetensors, many trajectories to a file), or
            AMAGO's "npz" or "npz-compressed" (one to a file).
        store: Is handed each trajectory at once, so that it can be sampled before it is on disk.
        shard_bytes, flush_seconds: A "traj" file is written once this much is waiting, or the
            oldest has waited this long. The npz formats never wait.

    Attributes:
        token: What tells its files' names from those of other writers.
        open_store: If set, an env pool also hands it the steps of episodes that have not ended.
        action_space: If set, each file records it. See `Shard.action_space`.
    """

    open_store: OpenStore | None = None
    action_space = ""

    def __init__(
        self,
        folder: PathLike,
        save_trajs_as: str = "traj",
        store: TrajectoryStore | None = None,
        shard_bytes: Size = SHARD_BYTES,
        flush_seconds: NonNegative = 10.0,
    ) -> None:
        self.folder = Path(folder)
        self.format = checked("save_trajs_as", save_trajs_as, Format)
        self.store = store
        self.frames_written = self.trajectories_written = 0
        self._shard_bytes, self._flush_seconds = shard_bytes, flush_seconds
        self._waiting: list[Shard] = []
        self._waiting_since = 0.0
        self.token, self._last_microseconds = secrets.token_hex(4), 0
        self._per_file = 2**62 if self.format == "traj" else 1

    def limit_file_size(self, trajectories: int, nbytes: int | None) -> None:
        """Files are evicted whole, so each must be a small part of a bounded buffer."""
        self._per_file = max(1, min(self._per_file, trajectories))
        self._shard_bytes = min(self._shard_bytes, nbytes or self._shard_bytes)

    def write(self, trajectories: Sequence[Trajectory]) -> None:
        for shard in self._split(trajectories):
            if shard.notes and self.format != "traj":
                raise ConfigError(
                    "Only the format 'traj' can hold the notes of these trajectories."
                )
            if sum(map(len, self._waiting)) + len(shard) > self._per_file:
                self.flush()
            if not self._waiting:
                self._waiting_since = time.monotonic()
            shard.action_space = self.action_space
            self._waiting.append(shard)
            if self.store is not None:
                self.store.add(shard)
            full = sum(waiting.nbytes for waiting in self._waiting) >= self._shard_bytes
            if full or sum(map(len, self._waiting)) >= self._per_file:
                self.flush()
        if time.monotonic() - self._waiting_since >= self._flush_seconds:
            self.flush()

    def _split(self, trajectories: Sequence[Trajectory]) -> list[Shard]:
        groups: list[list[Trajectory]] = []
        nbytes = 0
        for trajectory in trajectories:
            if not groups or len(groups[-1]) == self._per_file or nbytes >= self._shard_bytes:
                groups.append([])
                nbytes = 0
            groups[-1].append(trajectory)
            nbytes += trajectory.rl2s.nbytes + sum(a.nbytes for a in trajectory.obs.values())
        return [Shard.join(group) for group in groups]

    def flush(self) -> None:
        if not self._waiting:
            return
        # Names decide the order of eviction, so their times must rise even if the clock doesn't.
        last = self._last_microseconds or self._newest_in_folder()
        self._last_microseconds = max(last + 1, time.time_ns() // 1000)
        suffix = shard_format.SUFFIX if self.format == "traj" else npz_format.SUFFIX
        env_name = self._waiting[0].entries[0].env_name
        path = self.folder / file_name(env_name, self._last_microseconds, suffix, self.token)
        if self.format == "traj":
            shard_format.write(path, self._waiting)
        else:
            npz_format.write(path, self._waiting[0], compressed=self.format == "npz-compressed")
        if self.store is not None:
            self.store.mark_written(self._waiting)
        for shard in self._waiting:
            self.frames_written += sum(map(shard.frames_spent_on, range(len(shard))))
        self.trajectories_written += sum(map(len, self._waiting))
        self._waiting = []

    def _newest_in_folder(self) -> int:
        """A run may have come from a machine whose clock is ahead."""
        names = os.listdir(self.folder) if self.folder.is_dir() else ()
        times = [when for when in map(time_in_name, names) if when and when < _FAR_FUTURE]
        return round(10**6 * max(times, default=0))

    @property
    def last_file_time(self) -> float:
        """The time in the name of the newest file."""
        return self._last_microseconds / 10**6

    def __enter__(self) -> "TrajectoryWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()


class MemoryWriter(TrajectoryWriter):
    """Keeps trajectories until they are taken, for data that never goes to this disk."""

    def __init__(self) -> None:
        super().__init__("")
        self.kept: list[Trajectory] = []

    def write(self, trajectories: Sequence[Trajectory]) -> None:
        self.kept += trajectories

    def take(self) -> list[Trajectory]:
        taken, self.kept = self.kept, []
        return taken
