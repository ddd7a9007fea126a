"""Reads an npz or HDF5 file. Its arrays may be flat, or one set for each episode."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from amago_like.errors import ConfigError, import_extra
from amago_like.loading.importers.parts import (
    Part,
    find_name,
    names_of_next,
    natural_order,
    usual_name,
)
from amago_like.loading.importers.rows import Columns, is_named_like_time

Stored = Mapping[str, ArrayLike]  # an array is read when it is converted to NumPy

_OBSERVATIONS, _ACTIONS = ("observations", "obs", "observation"), ("actions", "action")
_OPTIONAL = {
    "reward": ("rewards", "reward"),
    "terminated": ("terminals", "terminations", "terminated", "terminal", "dones", "done"),
    "truncated": ("timeouts", "truncations", "truncated", "timeout"),
}
_LAST_ROWS, _FIRST_ROWS = "episode_terminals", "episode_starts"  # d3rlpy's; Stable Baselines'


def read_arrays(file: Path, columns: Columns) -> list[Part]:
    """Read a file. Names that `columns` leaves open are set to the usual ones that it has."""
    with _opened(file) as stored:
        groups = _episode_groups(list(stored), columns)
        if not groups:
            return [_read_part(str(file), stored, columns, is_episode=False)]
        parts = []
        for group, names in groups.items():
            own = {short_name: stored[name] for short_name, name in names.items()}
            parts.append(_read_part(f"{file}, {group}", own, columns, is_episode=True))
        return parts


@contextmanager
def _opened(path: Path) -> Iterator[Stored]:
    try:
        if path.suffix.lower() == ".npz":
            with np.load(path, allow_pickle=False) as file:
                yield file
        else:
            h5py = import_extra("h5py", "tables")
            with h5py.File(path, "r") as file:
                nodes: dict[str, ArrayLike] = {}
                file.visititems(nodes.__setitem__)
                yield {name: one for name, one in nodes.items() if isinstance(one, h5py.Dataset)}
    except ConfigError:
        raise
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ConfigError(
            f"{path} is damaged, or holds more than arrays of numbers: {error}"
        ) from error


def _episode_groups(names: list[str], columns: Columns) -> dict[str, dict[str, str]]:
    """Return, for each episode, the full name of each of its arrays by its short name.

    robomimic writes `data/demo_0/actions`, and d3rlpy `actions_0`. A flat file has no groups.
    """
    actions = columns.actions[:1] or _ACTIONS
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name in () if usual_name(actions, names) else names:
        if found := re.fullmatch(r"(.*?\d)/(.+)", name):
            groups[found[1]][found[2]] = name
        elif found := re.fullmatch(r"(.+?)_(\d+)(?:_(\d+))?", name):
            short_name = found[1] if found[3] is None else f"{found[1]}/{found[3]}"
            groups[f"episode {found[2]}"][short_name] = name
    episodes = [key for key, own in groups.items() if usual_name(actions, list(own))]
    return {key: groups[key] for key in sorted(episodes, key=natural_order)}


def _choose_names(present: list[str], columns: Columns) -> None:
    """Fill in the names that no flag gives. A group of observations stands for its members."""
    top_names = [name.partition("/")[0] for name in present]
    observations = []
    for wanted in columns.observations or [usual_name(_OBSERVATIONS, top_names) or "observations"]:
        members = [name for name in present if name.casefold().startswith(f"{wanted.casefold()}/")]
        observations += members or [wanted]
    columns.observations = observations
    columns.actions = columns.actions or [usual_name(_ACTIONS, present) or "actions"]
    for flag, usual in _OPTIONAL.items():
        setattr(columns, flag, getattr(columns, flag) or usual_name(usual, present))


def _read_part(place: str, stored: Stored, columns: Columns, is_episode: bool) -> Part:
    present = list(stored)
    _choose_names(present, columns)
    next_names = names_of_next(columns.observations, present)
    marks = [name for name in (_LAST_ROWS, _FIRST_ROWS) if name in present]
    wanted = [*columns.names, *next_names.values(), *marks]
    arrays = {name: np.atleast_1d(stored[find_name(name, present, place)]) for name in wanted}
    count = len(arrays[columns.actions[0]])
    ends = (np.arange(count) == count - 1) & is_episode
    for name in columns.flags if is_episode else ():
        # d3rlpy has one flag for an episode, and robomimic flags every step after a success.
        flags = arrays[name].ravel() != 0
        if len(flags) == 1 or (flags[1:] & flags[:-1]).any():
            arrays[name] = ends & flags[-1]
    is_one_episode = not any(arrays[name].ravel()[:-1].any() for name in columns.flags)
    for name in columns.observations if is_one_episode else ():
        if len(arrays[name]) == count + 1:  # it ends with the final observation
            next_names[name] = f"next {name}"
            arrays[name], arrays[next_names[name]] = arrays[name][:-1], arrays[name][1:]

    rows = {name: _as_rows(f"{place}: '{name}'", array, count) for name, array in arrays.items()}
    if _LAST_ROWS in marks:
        ends |= rows[_LAST_ROWS][:, 0] != 0
    if _FIRST_ROWS in marks:
        ends[:-1] |= rows[_FIRST_ROWS][1:, 0] != 0
    times = {}
    for name in [columns.step] if columns.step else filter(is_named_like_time, present):
        array = np.asarray(stored[find_name(name, present, place)])
        if array.shape in ((count,), (count, 1)) and array.dtype.kind in "iuf":
            times[name] = array.ravel().astype(float)
    values = {name: rows[name] for name in columns.values}
    following = {name: rows[next_name] for name, next_name in next_names.items()}
    ids = rows[columns.episode].ravel() if columns.episode else None
    return Part(place, np.arange(count), values, following, times, ids, ends)


def _as_rows(label: str, array: np.ndarray, count: int) -> np.ndarray:
    """Return an array as (rows, ...) numbers, or as (rows, 1) words."""
    if len(array) != count or not array.size:
        raise ConfigError(f"{label} has the shape {array.shape}, for {count:,} actions.")
    if array.size == count and isinstance(array.flat[0], bytes):
        array = np.char.decode(array.astype(bytes), errors="replace")
    if array.size == count and isinstance(array.flat[0], str):
        array = np.char.strip(array.astype(str)).ravel()
    elif array.dtype.kind not in "biuf":
        raise ConfigError(f"{label} does not hold numbers.")
    return array[:, None] if array.ndim == 1 else array
