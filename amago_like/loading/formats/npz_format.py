"""AMAGO's layout: one trajectory in one `.npz` file. What it lacks goes in optional arrays."""

import functools
import math
import zipfile
from collections.abc import Collection
from pathlib import Path

import numpy as np

from amago_like.errors import FormatError
from amago_like.loading.formats.shard import EXTRAS, OBS, RL2S, Entry, Layout, Shard
from amago_like.spaces import Arrays
from amago_like.system.files import atomic_write, check_version, retrying
from amago_like.trajectory import build_rl2s

SUFFIX = ".npz"
FORMAT_VERSION = 1
_OBS_PREFIX, _EXTRA_PREFIX = "_OBS_KEY_", "_EXTRA_KEY_"
_FACTS = "_amago_like"  # int64: format version, truncated, weights version
_ENV_NAME = "_env_name"  # UTF-8 bytes; the file name holds only a cleaned form
_ACTION_SPACE = "_action_space"  # UTF-8 bytes


def write(path: Path, shard: Shard, compressed: bool) -> None:
    trajectory = shard.trajectory(0)
    facts = [FORMAT_VERSION, trajectory.truncated, trajectory.weights_version]
    arrays = {
        **{_OBS_PREFIX + key: array for key, array in trajectory.obs.items()},
        **{_EXTRA_PREFIX + key: array for key, array in trajectory.extras.items()},
        "rl2s": trajectory.rl2s,
        "time_idxs": trajectory.time_idxs,
        "actions": trajectory.actions,
        "rews": trajectory.rews,
        "dones": trajectory.dones,
        _FACTS: np.array(facts, np.int64),
        _ENV_NAME: np.frombuffer(trajectory.env_name.encode(), np.uint8),
    }
    if shard.action_space:
        arrays[_ACTION_SPACE] = np.frombuffer(shard.action_space.encode(), np.uint8)
    with atomic_write(path) as file:
        save = np.savez_compressed if compressed else np.savez
        save(file, **arrays)  # type: ignore[arg-type]
    shard.path, shard.read = path, functools.partial(_read_rows, path)


@retrying
def inspect(path: Path, max_bytes: int) -> Shard:
    """Check a file's headers and index it, without loading its observations."""
    headers = _read_headers(path, max_bytes)
    for name in ("rl2s", "time_idxs", "actions", "rews", "dones"):
        if name not in headers:
            raise FormatError(f"{path} has no array '{name}', so it is not a trajectory.")
    length, width = headers["actions"][0]
    if length < 1 or headers["rl2s"][0] != (length + 1, 1 + width):
        raise FormatError(f"{path}: {length} actions do not fit rl2s of {headers['rl2s'][0]}.")
    layout: Layout = {RL2S: ((1 + width,), np.dtype(np.float32))}
    for name, (shape, dtype) in headers.items():
        per_timestep = name.startswith(_OBS_PREFIX) or name == "time_idxs"
        if per_timestep or name.startswith(_EXTRA_PREFIX) or name in ("rews", "dones"):
            if shape[:1] != (length + per_timestep,):
                raise FormatError(f"{path}: '{name}' of {shape} does not fit {length} actions.")
            if column := _column_name(name):
                layout[column] = (shape[1:], dtype)

    with np.load(path, allow_pickle=False) as file:
        times, dones = file["time_idxs"].reshape(-1), file["dones"].reshape(-1)
        facts = file[_FACTS].tolist() if _FACTS in headers else [FORMAT_VERSION, False, -1]
        stored_name = file[_ENV_NAME].tobytes().decode() if _ENV_NAME in headers else ""
        space = file[_ACTION_SPACE].tobytes().decode() if _ACTION_SPACE in headers else ""
    check_version(path, facts[0], FORMAT_VERSION)
    if dones[:-1].any() or times[0] < 0 or (np.diff(times) != 1).any():
        raise FormatError(f"{path} does not hold consecutive steps of one episode.")
    name = stored_name or path.stem.split("_")[0]
    entry = Entry(0, length, int(times[0]), bool(dones[-1]), bool(facts[1]), facts[2], name)
    read = functools.partial(_read_rows, path)
    return Shard([entry], layout, None, path, read, action_space=space)


def _read_headers(path: Path, max_bytes: int) -> Layout:
    """Return the whole shape and the dtype of each array, after checking them against its size."""
    headers = {}
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        if size > max_bytes:
            raise FormatError(f"{path} unpacks to {size:,} bytes; the limit is {max_bytes:,}.")
        for member in archive.infolist():
            with archive.open(member) as file:
                if np.lib.format.read_magic(file) == (1, 0):
                    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
                else:
                    shape, _, dtype = np.lib.format.read_array_header_2_0(file)
            if dtype.hasobject:
                raise FormatError(f"{path} holds pickled objects, which are never loaded.")
            if math.prod(shape) * dtype.itemsize > member.file_size:
                raise FormatError(f"{path}: '{member.filename}' is shorter than its header says.")
            headers[member.filename.removesuffix(".npy")] = (shape, dtype)
    return headers


def _column_name(array_name: str) -> str | None:
    for theirs, ours in ((_OBS_PREFIX, OBS), (_EXTRA_PREFIX, EXTRAS)):
        if array_name.startswith(theirs):
            return ours + array_name.removeprefix(theirs)
    return None


@retrying
def _read_rows(path: Path, start: int, stop: int, names: Collection[str]) -> Arrays:
    with np.load(path, allow_pickle=False) as file:
        columns = {}
        if RL2S in names:
            columns[RL2S] = build_rl2s(file["rews"], file["actions"], first=file["rl2s"][0])
        for name in file.files:
            if (column := _column_name(name)) and column in names:
                array = file[name]
                if column.startswith(EXTRAS):
                    array = np.concatenate([array, np.zeros_like(array[:1])])
                columns[column] = array
    return {name: column[start:stop] for name, column in columns.items()}
