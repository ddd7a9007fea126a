"""Reads npz and HDF5 files as a log. Their arrays may be flat, or one set for each episode."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from amago_like.errors import ConfigError, import_extra
from amago_like.loading.importers.rows import (
    Columns,
    Log,
    TimeColumn,
    find_name,
    ids_across_files,
    is_named_like_time,
    names_of_next,
    natural_order,
    plain_name,
    usual_name,
)
from amago_like.spaces import Arrays

_OBSERVATIONS, _ACTIONS = ("observations", "obs", "observation"), ("actions", "action")
_OPTIONAL = {
    "reward": ("rewards", "reward"),
    "terminated": ("terminals", "terminations", "terminated", "terminal", "dones", "done"),
    "truncated": ("timeouts", "truncations", "truncated", "timeout"),
}
_LAST_ROWS, _FIRST_ROWS = "episode_terminals", "episode_starts"  # d3rlpy's; Stable Baselines'


def read_arrays(path: Path, files: Sequence[Path], columns: Columns) -> Log:
    """Read the files as one log. Names that `columns` leaves open are given the usual ones."""
    parts: dict[str, Arrays] = {}
    has_episode_groups = False
    for file in files:
        with _opened(file) as stored:
            for group, names in _episode_groups(list(stored), columns).items():
                if not parts:
                    next_names = _choose_names(list(names), columns)
                    marks = [name for name in (_LAST_ROWS, _FIRST_ROWS) if name in names]
                    times = [name for name in names if is_named_like_time(name)]
                    wanted = [*columns.names, *next_names.values(), *marks, *times]
                present = list(names)
                found = {name: present[find_name(name, present, file)] for name in wanted}
                arrays = {name: np.asarray(stored[names[one]]) for name, one in found.items()}
                place = f"{file}, {group}" if group else str(file)
                parts[place] = _as_rows(place, arrays, columns, next_names, is_episode=bool(group))
                has_episode_groups |= bool(group)

    places, sizes = list(parts), [len(part[columns.actions[0]]) for part in parts.values()]
    firsts = np.cumsum([0, *sizes])

    def describe_row(position: int) -> str:
        part = np.searchsorted(firsts, position, side="right") - 1
        return f"{places[part]}, row {position - firsts[part]}"

    arrays = _joined(path, list(parts.values()))
    ends = np.zeros(firsts[-1], bool)
    if _LAST_ROWS in marks:
        ends |= arrays[_LAST_ROWS][:, 0] != 0
    if _FIRST_ROWS in marks:
        ends[:-1] |= arrays[_FIRST_ROWS][1:, 0] != 0
    values = {name: arrays[name] for name in columns.values}
    following = {name: arrays[f"next {name}"] for name in values if f"next {name}" in arrays}
    ids = arrays[columns.episode].ravel() if columns.episode else None
    log = Log(path, describe_row, values, following, ids, ends, np.arange(len(ends)))
    for name in [columns.step] if columns.step else times:
        if name in arrays and arrays[name][0].size == 1 and arrays[name].dtype.kind in "iuf":
            readings = arrays[name].reshape(1, -1).astype(float)
            chosen = TimeColumn(name, "counter", readings)
            log.times += filter(None, [chosen if columns.step else TimeColumn.of(name, readings)])
    if has_episode_groups:
        log.ids = np.repeat(np.arange(len(sizes)), sizes)
    else:
        log.ids = ids_across_files(log, columns, sizes)
    return log


@contextmanager
def _opened(path: Path) -> Iterator[Mapping[str, Any]]:
    """Yield a file's arrays by name. Each is read when it is converted to NumPy."""
    try:
        if path.suffix.lower() == ".npz":
            with np.load(path, allow_pickle=False) as file:
                yield file
        else:
            h5py = import_extra("h5py", "tables")
            with h5py.File(path, "r") as file:
                nodes: dict[str, Any] = {}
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

    robomimic writes `data/demo_0/actions`, and d3rlpy `actions_0`. A flat file has one group, "".
    """
    actions = set(map(plain_name, columns.actions[:1] or _ACTIONS))
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names if actions.isdisjoint(map(plain_name, names)) else ():
        if found := re.fullmatch(r"(.*?\d)/(.+)", name):
            groups[found[1]][found[2]] = name
        elif found := re.fullmatch(r"(.+?)_(\d+)(?:_(\d+))?", name):
            short_name = found[1] if found[3] is None else f"{found[1]}/{found[3]}"
            groups[f"episode {found[2]}"][short_name] = name
    episodes = [key for key, own in groups.items() if actions.intersection(map(plain_name, own))]
    if not episodes:
        return {"": {name: name for name in names}}
    return {key: groups[key] for key in sorted(episodes, key=natural_order)}


def _choose_names(present: list[str], columns: Columns) -> dict[str, str]:
    """Fill in the names that no flag gives. Return those of the next observations."""
    top_names = [name.partition("/")[0] for name in present]
    observations = []
    for wanted in columns.observations or [usual_name(_OBSERVATIONS, top_names) or "observations"]:
        members = [name for name in present if name.casefold().startswith(f"{wanted.casefold()}/")]
        observations += members or [wanted]
    columns.observations = observations
    columns.actions = columns.actions or [usual_name(_ACTIONS, present) or "actions"]
    for flag, usual in _OPTIONAL.items():
        setattr(columns, flag, getattr(columns, flag) or usual_name(usual, present))
    return names_of_next(observations, present)


def _as_rows(
    place: str, arrays: Arrays, columns: Columns, next_names: dict[str, str], is_episode: bool
) -> Arrays:
    """Return one file's or episode's arrays as (rows, ...), with next observations as "next x"."""
    count = len(np.atleast_1d(arrays[columns.actions[0]]))
    for name, next_name in next_names.items():
        arrays[f"next {name}"] = arrays.pop(next_name)
    for name in columns.flags if is_episode else ():
        # d3rlpy has one flag for an episode, and robomimic flags every step after a success.
        arrays[name] = (np.arange(count) == count - 1) & arrays[name].ravel()[-1:].any()
    is_one_episode = is_episode or not any(arrays[one].ravel()[:-1].any() for one in columns.flags)
    for name in columns.observations if is_one_episode else ():
        if arrays[name].shape[:1] == (count + 1,):  # it ends with the final observation
            arrays[name], arrays[f"next {name}"] = arrays[name][:-1], arrays[name][1:]
    rows = {}
    for name, array in arrays.items():
        if name not in columns.names and is_named_like_time(name):
            if array.shape[:1] != (count,) or array.dtype.kind not in "iuf":
                continue
        elif array.shape[:1] != (count,) or not count:
            raise ConfigError(
                f"{place}: '{name}' has the shape {array.shape}, for {count:,} actions."
            )
        may_be_words = name not in [columns.reward, *columns.flags] and array.size == count
        if may_be_words and isinstance(array.flat[0], bytes):
            array = np.char.decode(array.astype(bytes), errors="replace")
        if may_be_words and isinstance(array.flat[0], str):
            array = np.char.strip(array.astype(str)).ravel()
        elif array.dtype.kind not in "biuf":
            raise ConfigError(f"{place}: '{name}' does not hold numbers.")
        if name in [columns.reward, *columns.flags] and array.size != count:
            raise ConfigError(f"{place}: '{name}' has the shape {array.shape}, not one a step.")
        rows[name] = array[:, None] if array.ndim == 1 else array
    return rows


def _joined(path: Path, parts: list[Arrays]) -> Arrays:
    if len(parts) == 1:
        return parts[0]
    joined = {}
    for name in [name for name in parts[0] if all(name in part for part in parts)]:
        shapes = {part[name].shape[1:] for part in parts}
        if len(shapes) > 1:
            raise ConfigError(f"{path}: the steps of '{name}' have the shapes {sorted(shapes)}.")
        joined[name] = np.concatenate([part.pop(name) for part in parts])
    return joined
