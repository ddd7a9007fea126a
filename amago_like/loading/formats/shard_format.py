"""The "traj" format: many trajectories in one immutable safetensors file."""

import functools
import json
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import safe_open

from amago_like.errors import FormatError
from amago_like.files import atomic_write, check_version
from amago_like.loading.formats.shard import EXTRAS, OBS, RL2S, Entry, Shard
from amago_like.spaces import Arrays

__all__: list[str] = []

SUFFIX = ".safetensors"
FORMAT_VERSION = 1
_VERSION_KEY = "amago_like_trajectories"
_TABLE = "trajectories"  # (m, 6) int64: the fields of `Entry` after first_row, the name by index
# For each key: all trajectories' notes end to end, and the (m,) rows that each has.
_NOTES, _NOTE_ROWS = "notes/", "note_rows/"


def write(path: Path, shards: Sequence[Shard]) -> None:
    """Write in-memory shards as one file, and point each of them at its rows there."""
    entries = [entry for shard in shards for entry in shard.entries]
    names = {name: i for i, name in enumerate(dict.fromkeys(e.env_name for e in entries))}
    parts = [shard.rows(0, shard.row_count) for shard in shards]
    tensors = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    tensors[_TABLE] = np.array([(*e[1:-1], names[e.env_name]) for e in entries], np.int64)
    tensors |= _note_tensors(shards)
    metadata = {_VERSION_KEY: str(FORMAT_VERSION), "env_names": json.dumps(list(names))}
    metadata["crc32"] = json.dumps({name: zlib.crc32(tensors[name].data) for name in parts[0]})
    with atomic_write(path) as file:
        file.write(safetensors.numpy.save(tensors, metadata))
    first_row = 0
    for shard in shards:
        shard.path, shard.file_row = path, first_row
        shard.read = functools.partial(_read_rows, path, first_row)
        first_row += shard.row_count


def _note_tensors(shards: Sequence[Shard]) -> Arrays:
    notes = [shard.notes.get(index, {}) for shard in shards for index in range(len(shard))]
    tensors = {}
    for key in {key for own in notes for key in own}:
        tensors[_NOTES + key] = np.concatenate([own[key] for own in notes if key in own])
        tensors[_NOTE_ROWS + key] = np.array([len(own.get(key, ())) for own in notes], np.int64)
    return tensors


def _read_notes(path: Path, file: Any, count: int) -> dict[int, Arrays]:
    notes: dict[int, Arrays] = {}
    for key in (name.removeprefix(_NOTES) for name in file.keys() if name.startswith(_NOTES)):  # noqa: SIM118
        joined, rows = file.get_tensor(_NOTES + key), file.get_tensor(_NOTE_ROWS + key)
        if rows.shape != (count,) or rows.min() < 0 or rows.sum() != len(joined):
            raise FormatError(f"{path} has a damaged table for the note '{key}'.")
        for index, own in enumerate(np.split(joined, rows.cumsum()[:-1])):
            if len(own):
                notes.setdefault(index, {})[key] = own
    return notes


def inspect(path: Path) -> Shard:
    """Index a file without loading its rows."""
    with safe_open(path, "np") as file:
        metadata = file.metadata() or {}
        version = metadata.get(_VERSION_KEY, "")
        check_version(path, int(version) if version.isdecimal() else None, FORMAT_VERSION)
        names, table = json.loads(metadata["env_names"]), file.get_tensor(_TABLE)
        if table.dtype != np.int64 or table.shape[1:] != (6,) or not len(table):
            raise FormatError(f"{path} has a damaged table of trajectories.")
        entries, row = [], 0
        for length, start_time, terminated, truncated, weights_version, name in table.tolist():
            if length < 1 or start_time < 0:
                raise FormatError(f"{path} lists a trajectory of length {length} at {start_time}.")
            ends = (bool(terminated), bool(truncated))
            entries.append(Entry(row, length, start_time, *ends, weights_version, names[name]))
            row += length + 1
        layout = {}
        for name in [RL2S, *(key for key in file.keys() if key.startswith((OBS, EXTRAS)))]:  # noqa: SIM118
            column = file.get_slice(name)
            rows, *row_shape = column.get_shape()
            if rows != row:
                raise FormatError(f"{path}: '{name}' has {rows} rows, but should have {row}.")
            layout[name] = (tuple(row_shape), column[:1].dtype)
        notes = _read_notes(path, file, len(entries))
    read = functools.partial(_read_rows, path, 0)
    return Shard(entries, layout, None, path, read, dict(json.loads(metadata["crc32"])), notes)


def _read_rows(path: Path, offset: int, start: int, stop: int, names: Collection[str]) -> Arrays:
    with safe_open(path, "np") as file:
        return {name: file.get_slice(name)[offset + start : offset + stop] for name in names}
