"""Logs with a row for each step, from CSV, Parquet, npz or HDF5, as a folder of trajectories."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from amago_like.errors import ConfigError, import_extra
from amago_like.files import require_writable, write_json
from amago_like.loading.importers.adoption import FORMAT_VERSION, RECORD, write_shards
from amago_like.loading.importers.cells import Table, find_names, read_csv, read_parquet
from amago_like.loading.importers.demonstrations import Episode, EpisodeCodec
from amago_like.spaces.description import describe_space

__all__: list[str] = []

_MOST_INFERRED_CHOICES, _MOST_CATEGORIES = 20, 1000
_D4RL = {
    "terminated": ("terminals", "terminations", "dones"),
    "truncated": ("timeouts", "truncations"),
}
Arrays = dict[str, np.ndarray]


@dataclass
class Columns:
    """The flags of `amago-like import`. A row has an observation, the next action, its reward."""

    observations: Sequence[str] | None = None
    actions: Sequence[str] | None = None
    reward: str | None = None
    episode: str | None = None
    terminated: str | None = None
    truncated: str | None = None
    action_type: Literal["discrete", "continuous"] | None = None
    decimal: Literal[".", ","] | None = None
    following: str | None = None  # D4RL's next observations
    categories: dict[str, list[str]] = field(default_factory=dict)

    @property
    def values(self) -> list[str]:
        flags = [name for name in (self.terminated, self.truncated) if name]
        names = [*(self.observations or ()), *(self.actions or ()), self.reward or "", *flags]
        return list(dict.fromkeys(names))


def _from_table(path: Path, columns: Columns) -> Arrays:
    needed = {
        "observations": columns.observations,
        "actions": columns.actions,
        "reward": columns.reward,
    }
    if missing := [flag for flag, given in needed.items() if not given]:
        raise ConfigError(f"A table needs --{missing[0]}, to say which columns are meant.")
    names = list(dict.fromkeys([*columns.values, *filter(None, [columns.episode])]))
    if path.suffix.lower() in (".parquet", ".pq"):
        table, separator = read_parquet(path, names), ","
    else:
        table, separator = read_csv(path, names)
    if not len(table.cells):
        raise ConfigError(f"{path} has no rows.")
    if columns.decimal is None:
        table.settle_decimal_mark(columns.values, may_be_comma=separator == ";")
    table.decimal = columns.decimal or table.decimal
    arrays = {name: table.numbers(name) for name in columns.values}
    for name in columns.values:
        if (words := table.categories(name)) is not None:
            is_chosen = name in [*(columns.observations or ()), *(columns.actions or ())]
            if not is_chosen or len(words) > _MOST_CATEGORIES:
                raise table.refusal(table.text(name) != "", name, "is not a number")
            columns.categories[name] = words
    if columns.episode:
        arrays[columns.episode + " id"] = ids = table.text(columns.episode).to_numpy(str)
        if (ids == "").any():
            raise table.refusal(ids == "", columns.episode, "names no episode")
    _refuse_gaps(table, arrays, columns)
    return arrays


def _refuse_gaps(table: Table, arrays: Arrays, columns: Columns) -> None:
    """Only an episode's last row may lack its action and reward: it has the final observation."""
    is_final = np.zeros(len(table.cells), bool)
    is_final[[rows[-1] for _, rows in _episode_rows(arrays, columns)]] = True
    is_final &= np.isnan(arrays[(columns.actions or [""])[0]]).all(1)
    for name in columns.values:
        empty = np.isnan(arrays[name]).any(1) & (~is_final | (name in (columns.observations or ())))
        if name in (columns.terminated, columns.truncated):
            if (bad := ~np.isin(np.nan_to_num(arrays[name][:, 0]), (0, 1))).any():
                raise table.refusal(bad, name, "is neither true nor false")
        elif (bad := empty | (np.abs(arrays[name]) > np.finfo(np.float32).max).any(1)).any():
            raise table.refusal(bad, name, "needs a finite number")


@contextmanager
def _opened_arrays(path: Path) -> Iterator[dict[str, Any]]:
    try:
        if path.suffix.lower() == ".npz":
            with np.load(path, allow_pickle=False) as file:
                yield file
        else:
            h5py, found = import_extra("h5py", "tables"), {}
            with h5py.File(path, "r") as file:
                file.visititems(
                    lambda name, one: found.update({name: one} if hasattr(one, "dtype") else {})
                )
                yield found
    except ConfigError:
        raise
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ConfigError(
            f"{path} is damaged, or holds more than arrays of numbers: {error}"
        ) from error


def _from_arrays(path: Path, columns: Columns) -> Arrays:
    """D4RL's names are the defaults."""
    with _opened_arrays(path) as file:
        present = list(file)
        known = [name.casefold() for name in present]
        parts = [name for name in present if name.casefold().startswith("observations/")]
        columns.observations = columns.observations or parts or ["observations"]
        columns.actions, columns.reward = (
            columns.actions or ["actions"],
            columns.reward or "rewards",
        )
        for flag, usual in _D4RL.items():
            if getattr(columns, flag) is None:
                setattr(columns, flag, next((name for name in usual if name in known), None))
        is_usual = [name.casefold() for name in columns.observations] == ["observations"]
        if is_usual and "next_observations" in known:
            columns.following = "next_observations"
        names = [*columns.values, *filter(None, [columns.episode, columns.following])]
        places = find_names(names, present, path)
        arrays = {name: np.asarray(file[present[i]]) for name, i in zip(names, places, strict=True)}
    rows = len(np.atleast_1d(arrays[columns.reward]))
    for name, array in arrays.items():
        if array.shape[:1] != (rows,) or not rows:
            raise ConfigError(
                f"{path}: '{name}' has the shape {array.shape}, for {rows:,} rewards."
            )
        if array.dtype.kind not in "biuf" and name != columns.episode:
            raise ConfigError(f"{path}: '{name}' does not hold numbers.")
    ids = {f"{columns.episode} id": arrays[columns.episode].ravel()} if columns.episode else {}
    return {name: one[:, None] if one.ndim == 1 else one for name, one in arrays.items()} | ids


def _flag(arrays: Arrays, name: str | None, rows: int) -> np.ndarray:
    return np.nan_to_num(arrays[name][:, 0]) != 0 if name else np.zeros(rows, bool)


def _episode_rows(arrays: Arrays, columns: Columns) -> Iterator[tuple[str, np.ndarray]]:
    """Rows keep their order, and those of several episodes may alternate."""
    count = len(arrays[columns.reward or ""])
    ends = _flag(arrays, columns.terminated, count) | _flag(arrays, columns.truncated, count)
    actions = arrays[(columns.actions or [""])[0]].reshape(count, -1)
    has_action = np.asarray(~np.isnan(actions).all(1))
    ids = arrays.get(f"{columns.episode} id", np.zeros(count))
    names, firsts, groups = np.unique(ids, return_index=True, return_inverse=True)
    by_id = np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1])
    for group in firsts.argsort():
        rows = by_id[group]
        # A row with only the final observation may follow the one that is flagged.
        flagged, acts = ends[rows], has_action[rows]
        closes = ~acts & (flagged | np.append(False, flagged[:-1]))
        over = ((flagged & np.append(acts[1:], True)) | closes)[:-1]
        for number, own in enumerate(np.split(rows, 1 + np.flatnonzero(over))):
            yield f"{names[group]}" if columns.episode else f"{number}", own


def _observation_space(array: np.ndarray, words: list[str] | None) -> spaces.Space:
    if words is not None:
        return spaces.Discrete(len(words))
    if array.dtype == np.uint8:
        return spaces.Box(0, 255, array.shape[1:], np.uint8)
    finite = np.ma.masked_invalid(array)
    is_far = bool((np.abs(finite).max(0) > 1e4 * finite.std(0))[finite.std(0) > 0].any())
    return spaces.Box(-np.inf, np.inf, array.shape[1:], np.float64 if is_far else np.float32)


def _action_space(actions: np.ndarray, columns: Columns) -> spaces.Space:
    if not len(known := actions[np.isfinite(actions).all(1)]):
        raise ConfigError("The log has no actions.")
    low, high, whole = known.min(0), known.max(0), bool((known % 1 == 0).all())
    named = any(name in columns.categories for name in columns.actions or ())
    inferred = named or (whole and (high - low).max() < _MOST_INFERRED_CHOICES)
    if columns.action_type == "continuous" or not (columns.action_type or inferred):
        room = low == high
        return spaces.Box(np.float32(low - room), np.float32(high + room))
    if not whole or (high - low).max() >= _MOST_CATEGORIES:
        raise ConfigError(
            f"Discrete actions must be whole numbers, of at most {_MOST_CATEGORIES:,} kinds."
        )
    start = np.where((low > 0) & (low < _MOST_INFERRED_CHOICES), 0, low).astype(np.int64)
    counts = high.astype(np.int64) - start + 1
    if len(counts) == 1:
        return spaces.Discrete(int(counts[0]), start=int(start[0]))
    return spaces.MultiDiscrete(counts, start=start)


def import_log(path: Path, out: Path, columns: Columns) -> list[str]:
    """Returns lines that say what was found."""
    if not path.is_file():
        raise ConfigError(f"{path} is not a file.")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".pkl", ".pickle", ".npy", ".json"):
        raise ConfigError(f"{path} cannot be imported. Save it as CSV, Parquet, npz or HDF5.")
    if out.is_dir() and any(out.iterdir()):
        raise ConfigError(f"{out} is not empty, and nothing is overwritten. Choose a new folder.")
    has_arrays = path.suffix.lower() in (".npz", ".h5", ".hdf5", ".hdf")
    arrays = (_from_arrays if has_arrays else _from_table)(path, columns)
    if not (columns.episode or columns.terminated or columns.truncated):
        raise ConfigError("Give --episode, --terminated or --truncated, to say where episodes end.")
    assert columns.observations and columns.actions and columns.reward
    rewards = arrays[columns.reward]
    actions = np.hstack([arrays[name].reshape(len(rewards), -1) for name in columns.actions]) * 1.0
    keys = {name: re.sub("(?i)^observations/", "", name) for name in columns.observations}
    leaves = {name: _observation_space(arrays[name], columns.categories.get(name)) for name in keys}
    is_flat = len(keys) == 1 and arrays[columns.observations[0]][0].size > 1
    seen = spaces.Dict([(keys[name], leaf) for name, leaf in leaves.items()])
    codec = EpisodeCodec(
        seen[keys[columns.observations[0]]] if is_flat else seen,
        _action_space(actions, columns),
        True,
    )

    by_episode = list(_episode_rows(arrays, columns))
    terminal, limited = (
        _flag(arrays, x, len(rewards)) for x in (columns.terminated, columns.truncated)
    )
    longest = max(len(rows) for _, rows in by_episode)

    def episode(name: str, rows: np.ndarray) -> Episode:
        obs = {keys[column]: arrays[column][rows] for column in keys}
        acted = rows[:-1] if len(rows) > 1 and np.isnan(actions[rows[-1]]).all() else rows
        if columns.following:
            obs = {
                key: np.concatenate([x, arrays[columns.following][rows[-1:]]])
                for key, x in obs.items()
            }
        if columns.terminated:
            ended = terminal[rows].any()
        elif limited.any():  # the log itself may stop in mid-episode
            ended = not limited[rows].any() and rows[-1] + 1 < len(rewards)
        else:  # the longest episodes are taken to have met a time limit
            ended = len(rows) < longest
        return Episode(
            name,
            next(iter(obs.values())) if is_flat else obs,
            actions[acted],
            rewards[acted],
            bool(ended),
        )

    episodes = list(codec.encode_all((episode(*one) for one in by_episode), env_name=path.stem))
    require_writable(out)
    write_shards(episodes, out / "buffer" / "protected", "imported")
    record = {
        "format_version": FORMAT_VERSION,
        "observation_space": describe_space(codec.observations.env_space),
        "action_space": describe_space(codec.actions.env_space),
        "categories": columns.categories,
    }
    write_json(out / RECORD, record)  # last, so that a folder which has one is whole
    ended = sum(one.terminated for one in episodes)
    return [
        f"Episodes      {len(episodes):,}, of which {ended:,} terminated; others were cut short",
        f"Steps         {sum(map(len, episodes)):,}",
        f"Mean return   {np.mean([one.rews.sum(dtype=float) for one in episodes]):.6g}",
        f"Observations  {', '.join(f'{k} {list(v.shape or ())}' for k, v in seen.items())}",
        f"Actions       {codec.actions.env_space}",
        *(f"{name:<13} {dict(enumerate(words))}" for name, words in columns.categories.items()),
    ]
