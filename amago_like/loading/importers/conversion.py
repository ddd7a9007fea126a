"""Copies a buffer into another format."""

import secrets
import shutil
from pathlib import Path

import numpy as np

from amago_like.errors import ConfigError, warn
from amago_like.loading.formats import file_name, files_in, npz_format, shard_format, time_in_name
from amago_like.loading.formats.shard import Shard
from amago_like.loading.importers.survey import Buffer
from amago_like.loading.replay.writer import FILES_PER_BUFFER, SHARD_BYTES, Format
from amago_like.system.files import PARTIAL_SUFFIX, require_writable, write_error


class _Copier:
    """Writes one folder. Unlike `TrajectoryWriter`, it gives files the times of their sources."""

    def __init__(self, folder: Path, target: Format, sources_per_file: int) -> None:
        self._folder, self._target, self._sources_per_file = folder, target, sources_per_file
        self._waiting: list[Shard] = []
        self._waiting_bytes = self._files = self._last_microseconds = 0
        self._time: float | None = None

    def add(self, shard: Shard, written_at: float | None) -> None:
        if self._target != "traj":
            self._time = written_at
            for trajectory in shard.trajectories():
                path = self._next_path(trajectory.env_name, npz_format.SUFFIX)
                single = Shard.join([trajectory])
                single.action_space = shard.action_space
                npz_format.write(path, single, self._target == "npz-compressed")
            return
        if self._waiting and not self._can_share_file(shard, written_at):
            self.flush()
        # An npz may hold arrays in Fortran's order, which safetensors cannot record.
        columns = shard.rows(0, shard.row_count)
        shard.columns = {name: np.ascontiguousarray(column) for name, column in columns.items()}
        self._waiting.append(shard)
        self._waiting_bytes, self._time = self._waiting_bytes + shard.nbytes, written_at

    def _can_share_file(self, shard: Shard, written_at: float | None) -> bool:
        last = self._waiting[-1]
        alike = shard.layout == last.layout and bool(written_at) == bool(self._time)
        alike &= shard.action_space == last.action_space
        room = len(self._waiting) < self._sources_per_file and self._waiting_bytes < SHARD_BYTES
        return alike and room and not (shard.notes or last.notes)

    def flush(self) -> None:
        if self._waiting:
            path = self._next_path(self._waiting[0].entries[0].env_name, shard_format.SUFFIX)
            shard_format.write(path, self._waiting)
            self._waiting, self._waiting_bytes = [], 0

    def _next_path(self, env_name: str, suffix: str) -> Path:
        self._files += 1
        if not self._time:  # a file with no time in its name is never evicted, nor is its copy
            return self._folder / f"kept-{self._files:09d}{suffix}"
        self._last_microseconds = max(self._last_microseconds + 1, round(self._time * 10**6))
        return self._folder / file_name(env_name, self._last_microseconds, suffix)


def convert(buffer: Buffer, target: Format, out: Path) -> int:
    """Copy a buffer's folders to `out` in another format. Return the number of trajectories."""
    if out.resolve().is_relative_to(buffer.root.resolve()):
        raise ConfigError(
            f"{out} lies within {buffer.root}, which is never changed. Go outside it."
        )
    require_writable(out)
    if any(out.iterdir()):
        raise ConfigError(f"{out} is not empty, and nothing is overwritten. Choose a new folder.")
    # Hidden until it is whole, so that half a copy is never taken for the buffer.
    staging = out / f".{secrets.token_hex(6)}{PARTIAL_SUFFIX}"
    try:
        copied = _copy(buffer, target, staging)
        for part in list(staging.iterdir()):
            part.rename(out / part.name)
    except OSError as error:
        raise write_error(out, error) from error
    finally:
        if staging.exists():
            shutil.rmtree(staging)
    return copied


def _copy(buffer: Buffer, target: Format, out: Path) -> int:
    copied, notes = 0, set[str]()
    for folder in buffer.folders:
        place = out / folder.relative_to(buffer.root)
        place.mkdir(parents=True)
        copier = _Copier(place, target, len(files_in(folder)) // FILES_PER_BUFFER)
        for path, _, shard in buffer.read(folder):
            copier.add(shard, time_in_name(path.name))
            copied += len(shard)
            notes.update(*shard.notes.values())
        copier.flush()
    if buffer.origin and buffer.folders != [buffer.root]:
        buffer.origin.write(out)
    for problem in buffer.bad_files.values():
        warn(f"{problem} It is not copied.")
    if not copied:
        raise ConfigError(f"There are no sound trajectories in {buffer.root} to convert.")
    if notes and target != "traj":
        warn(
            f"The format '{target}' cannot hold notes about whole trajectories, so the copy lacks "
            f"these: {', '.join(sorted(notes))}. Only 'traj' keeps them."
        )
    if buffer.folders != [buffer.root] and (buffer.folders[0].parent / "latents").is_dir():
        warn(
            "The latents are tied to the source's files, and are not copied. The memories that "
            "were recorded while acting stand in for them."
        )
    return copied
