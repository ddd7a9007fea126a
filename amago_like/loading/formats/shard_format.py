"""The "traj" format: many trajectories in one immutable safetensors file."""

import functools
import io
import json
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import safetensors.numpy

from amago_like.errors import FormatError
from amago_like.loading.formats.compression import Column, compress, open_columns
from amago_like.loading.formats.shard import EXTRAS, OBS, RL2S, Entry, Shard
from amago_like.loading.formats.tensor_file import StoredArray, read_header
from amago_like.spaces import Arrays
from amago_like.system.files import atomic_write, check_version, retrying

SUFFIX = ".safetensors"
FORMAT_VERSION = 2  # of a compressed file. Any other is the same as in version 1, and says so.
_VERSION_KEY = "amago_like_trajectories"
_TABLE = "trajectories"  # (m, 6) int64: the fields of `Entry` after first_row, the name by index
# For each key: all trajectories' notes end to end, and the (m,) rows that each has.
_NOTES, _NOTE_ROWS = "notes/", "note_rows/"
_MOST_STEPS = 1 << 48


def write(path: Path, shards: Sequence[Shard]) -> None:
    """Write in-memory shards as one file, and point each of them at its rows there."""
    entries = [entry for shard in shards for entry in shard.entries]
    names = {name: i for i, name in enumerate(dict.fromkeys(e.env_name for e in entries))}
    parts = [shard.rows(0, shard.row_count) for shard in shards]
    tensors = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    metadata = {_VERSION_KEY: "1", "env_names": json.dumps(list(names))}
    metadata["crc32"] = json.dumps({name: zlib.crc32(one.data) for name, one in tensors.items()})
    if shards[0].action_space:
        metadata["action_space"] = shards[0].action_space
    if compressed := compress(tensors):
        tensors, facts = compressed
        metadata |= {_VERSION_KEY: str(FORMAT_VERSION), "compressed": json.dumps(facts)}
    tensors[_TABLE] = np.array([(*e[1:-1], names[e.env_name]) for e in entries], np.int64)
    content = safetensors.numpy.save(tensors | _note_tensors(shards), metadata)
    with atomic_write(path) as file:
        file.write(content)
    in_memory, first_row = io.BytesIO(content), 0
    columns = _columns(in_memory, *read_header(in_memory))
    for shard in shards:
        shard.path, shard.file_row = path, first_row
        shard.read = functools.partial(_read_rows, path, columns, first_row)
        first_row += shard.row_count


def _note_tensors(shards: Sequence[Shard]) -> Arrays:
    notes = [shard.notes.get(index, {}) for shard in shards for index in range(len(shard))]
    tensors = {}
    for key in {key for own in notes for key in own}:
        tensors[_NOTES + key] = np.concatenate([own[key] for own in notes if key in own])
        tensors[_NOTE_ROWS + key] = np.array([len(own.get(key, ())) for own in notes], np.int64)
    return tensors


def _read_notes(
    path: Path, file: BinaryIO, arrays: dict[str, StoredArray], count: int
) -> dict[int, Arrays]:
    notes: dict[int, Arrays] = {}
    for key in (name.removeprefix(_NOTES) for name in arrays if name.startswith(_NOTES)):
        joined, rows = (arrays[prefix + key].read(file) for prefix in (_NOTES, _NOTE_ROWS))
        if rows.shape != (count,) or rows.min() < 0 or rows.sum() != len(joined):
            raise FormatError(f"{path} has a damaged table for the note '{key}'.")
        for index, own in enumerate(np.split(joined, rows.cumsum()[:-1])):
            if len(own):
                notes.setdefault(index, {})[key] = own
    return notes


def _columns(
    file: BinaryIO, arrays: dict[str, StoredArray], metadata: dict[str, str]
) -> dict[str, Column]:
    found: Mapping[str, Column] = arrays
    if "compressed" in metadata:
        found = open_columns(file, arrays, json.loads(metadata["compressed"]))
    names = [RL2S, *sorted(name for name in found if name.startswith((OBS, EXTRAS)))]
    return {name: found[name] for name in names}


@retrying
def inspect(path: Path) -> Shard:
    """Index a file without loading its rows."""
    with open(path, "rb") as file:
        arrays, metadata = read_header(file)
        version = metadata.get(_VERSION_KEY, "")
        check_version(path, int(version) if version.isdecimal() else None, FORMAT_VERSION)
        names, table = json.loads(metadata["env_names"]), arrays[_TABLE].read(file)
        if table.dtype != np.int64 or table.shape[1:] != (6,) or not len(table):
            raise FormatError(f"{path} has a damaged table of trajectories.")
        entries, row = [], 0
        for length, start_time, terminated, truncated, weights_version, name in table.tolist():
            if not (0 < length < _MOST_STEPS and 0 <= start_time < _MOST_STEPS):
                raise FormatError(f"{path} lists a trajectory of length {length} at {start_time}.")
            ends = (bool(terminated), bool(truncated))
            entries.append(Entry(row, length, start_time, *ends, weights_version, str(names[name])))
            row += length + 1
        columns = _columns(file, arrays, metadata)
        notes = _read_notes(path, file, arrays, len(entries))
    for name, column in columns.items():
        if column.shape[0] != row:
            raise FormatError(f"{path}: '{name}' has {column.shape[0]} rows, not {row}.")
    if len(shape := columns[RL2S].shape) != 2 or shape[1] < 2:
        raise FormatError(f"{path}: '{RL2S}' has the shape {shape}, so it holds no actions.")
    layout = {name: (column.shape[1:], column.dtype) for name, column in columns.items()}
    read = functools.partial(_read_rows, path, columns, 0)
    shard = Shard(entries, layout, None, path, read, dict(json.loads(metadata["crc32"])), notes)
    shard.action_space = metadata.get("action_space", "")
    return shard


@retrying
def _read_rows(
    path: Path,
    columns: dict[str, Column],
    offset: int,
    start: int,
    stop: int,
    names: Collection[str],
) -> Arrays:
    with open(path, "rb") as file:
        return {name: columns[name].read(file, offset + start, offset + stop) for name in names}
