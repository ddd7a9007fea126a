"""Imports a log with a row for each step as a folder of trajectories."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gymnasium import spaces

from amago_like.errors import ConfigError, import_extra
from amago_like.loading.formats import shard_format
from amago_like.loading.formats.shard import OBS, RL2S, Entry, Shard, layout_of
from amago_like.loading.importers.arrays import read_arrays
from amago_like.loading.importers.demonstrations import EpisodeCodec
from amago_like.loading.importers.episodes import Episodes, is_finite, rewards_of, split
from amago_like.loading.importers.order import in_time_order
from amago_like.loading.importers.parts import Part, join, natural_order
from amago_like.loading.importers.rows import MOST_CATEGORIES, Columns, Log
from amago_like.loading.importers.words import given_labels, number_words
from amago_like.loading.logged_actions import space_as_text
from amago_like.loading.origin import IMPORTED, Origin
from amago_like.loading.replay.writer import SHARD_BYTES
from amago_like.spaces import Arrays
from amago_like.spaces.labels import Labels
from amago_like.system.files import require_writable
from amago_like.trajectory import build_rl2s

_MOST_INFERRED_CHOICES = 20
_ARRAY_FILES = (".npz", ".h5", ".hdf5", ".hdf")
_TABLE_FILES = (".csv", ".tsv", ".parquet", ".pq", ".jsonl", ".ndjson", ".gz", ".bz2", ".zst")
_TEXT_FILES = (".txt", ".dat")  # beside files of the kinds above, these are taken for notes
_OTHER_FILES = (".xlsx", ".xlsm", ".xls", ".ods", ".pkl", ".pickle", ".npy", ".zip", ".xz")
_FORMATS = "CSV, JSON Lines (.jsonl), Parquet, npz or HDF5"


def import_log(path: Path, out: Path, columns: Columns) -> list[str]:
    """Import a file, or a folder of files, into `out`. Return lines that say what was found."""
    files = _files_of(path)
    if out.is_dir() and any(out.iterdir()):
        raise ConfigError(f"{out} is not empty, and nothing is overwritten. Choose a new folder.")
    log = join(path, _read(files, path, columns), columns)
    log = in_time_order(log)
    given = given_labels(log)
    words = number_words(log, given)
    episodes = split(log)

    parts = {name: log.values[name].reshape(len(log), -1) for name in columns.actions}
    actions = np.hstack(list(parts.values())).astype(float)
    rewards = rewards_of(episodes, log)
    keys = {name: re.sub("(?i)^obs(ervations?)?/", "", name) for name in columns.observations}
    labels = Labels(
        actions=[words.get(name) for name, part in parts.items() for _ in range(part.shape[1])],
        observations={key: words[name] for name, key in keys.items() if name in words},
        alphabetical=[keys.get(name, name) for name in words if name not in given],
    )
    leaves = {key: _observation_space(log.values[n], words.get(n)) for n, key in keys.items()}
    observation_space: spaces.Space = spaces.Dict(list(leaves.items()))
    if len(keys) == 1 and log.values[columns.observations[0]][0].size > 1:
        (observation_space,) = leaves.values()
    action_space = _action_space(actions, labels.actions, columns)
    codec = EpisodeCodec(observation_space, action_space, clip_actions=True)

    require_writable(out)
    total_reward = 0.0
    for number, some in enumerate(_in_shards(episodes, log, codec)):
        shard = _shard_of(some, log, keys, actions, rewards, codec)
        total_reward += shard.returns().sum()
        name = f"{IMPORTED}-{number:06d}{shard_format.SUFFIX}"
        shard_format.write(out / "buffer" / "protected" / name, [shard])
    # The record comes last, so that a folder which has one is whole.
    Origin(observation_space, codec.actions.env_space, labels).write(out)
    ended = episodes.terminated.sum()
    return [
        f"Episodes      {len(episodes):,}, of which {ended:,} terminated; others were cut short",
        f"Steps         {episodes.steps.sum():,}",
        f"Mean return   {total_reward / len(episodes):.6g}",
        f"Observations  {', '.join(f'{k} {list(v.shape or ())}' for k, v in leaves.items())}",
        f"Actions       {codec.actions.env_space}",
        f"Rewards       {columns.reward or 'none, so the actions can only be cloned'}",
        *(f"{name:<13} {dict(enumerate(own))}" for name, own in words.items()),
        *log.notes,
    ]


def _files_of(path: Path) -> list[Path]:
    """Return the log's file, or the files of its folder in the order of their names."""
    if path.suffix.lower() in (*_OTHER_FILES, ".json", ".mat", ".feather"):
        raise ConfigError(f"{path} cannot be imported. It must be {_FORMATS}.")
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise ConfigError(f"{path} is neither a file nor a folder.")
    by_suffix = defaultdict(list)
    for file in sorted(path.rglob("*"), key=natural_order):
        is_hidden = any(part[0] in "._" for part in file.relative_to(path).parts)
        if file.is_file() and not is_hidden:
            by_suffix[file.suffix.lower()].append(file)
    suffixes = sorted(by_suffix.keys() & {*_ARRAY_FILES, *_TABLE_FILES, *_OTHER_FILES})
    suffixes = suffixes or sorted(by_suffix.keys() & _TEXT_FILES)
    if len(suffixes) != 1 or suffixes[0] in _OTHER_FILES:
        raise ConfigError(
            f"{path} must hold {_FORMATS} files, all of one kind. It has "
            f"{' and '.join(suffixes) or 'none'}."
        )
    return [file for file in by_suffix[suffixes[0]] if file.stat().st_size]


def _read(files: list[Path], root: Path, columns: Columns) -> list[Part]:
    if any(file.suffix.lower() in _ARRAY_FILES for file in files):
        return [part for file in files for part in read_arrays(file, columns)]
    for module in ("pandas", "pyarrow"):
        import_extra(module, "tables")
    from amago_like.loading.importers.tables import read_tables

    return list(read_tables(files, root, columns))


def _observation_space(array: np.ndarray, words: list[str] | None) -> spaces.Space:
    if words is not None:
        return spaces.Discrete(len(words))
    if array.dtype == np.uint8:
        return spaces.Box(0, 255, array.shape[1:], np.uint8)
    # float32 would round away the changes of a value that lies far from 0, such as a Unix time.
    sample = array[is_finite(array)][:: 1 + len(array) // 100_000].astype(float)
    spread = sample.std(0)
    is_far = ((spread > 0) & (np.abs(sample).max(0) > 1e4 * spread)).any()
    return spaces.Box(-np.inf, np.inf, array.shape[1:], np.float64 if is_far else np.float32)


def _action_space(
    actions: np.ndarray, words: list[list[str] | None], columns: Columns
) -> spaces.Space:
    """`words` has those of each entry of an action, or None for an entry that is a number."""
    known = actions[is_finite(actions)]
    low, high = known.min(0), known.max(0)
    for entry, own in enumerate(words):
        if own is not None:
            low[entry], high[entry] = 0, len(own) - 1
    is_whole, span = bool((known % 1 == 0).all()), (high - low).max()
    kind = columns.action_type
    if any(words) and kind == "continuous":
        raise ConfigError("Actions that are words cannot be continuous. Drop --action-type.")
    if any(words) or (kind is None and is_whole and span < _MOST_INFERRED_CHOICES):
        kind = "discrete"
    if kind is None and is_whole and len(np.unique(known)) <= MOST_CATEGORIES:
        raise ConfigError(
            f"The actions in {list(columns.actions)} are whole numbers from {low.min():.0f} to "
            f"{high.max():.0f}. Give --action-type discrete if they are ids, or --action-type "
            "continuous if they are amounts."
        )
    if kind != "discrete":
        room = low == high
        return spaces.Box(np.float32(low - room), np.float32(high + room))
    if not is_whole or span >= MOST_CATEGORIES:
        raise ConfigError(
            f"Discrete actions must be whole numbers that span fewer than {MOST_CATEGORIES:,}. "
            "List ids that lie further apart with --action-labels."
        )
    starts, counts = low.astype(np.int64), (high - low + 1).astype(np.int64)
    if len(counts) == 1:
        return spaces.Discrete(int(counts[0]), start=int(starts[0]))
    return spaces.MultiDiscrete(counts, start=starts)


def _in_shards(episodes: Episodes, log: Log, codec: EpisodeCodec) -> Iterator[Episodes]:
    """Yield as many episodes at a time as fill a file."""
    row_bytes = 4 * codec.actions.size + sum(array[0].nbytes for array in log.values.values())
    shard_numbers = np.cumsum(episodes.steps + 1) * row_bytes // SHARD_BYTES
    for indices in np.split(np.arange(len(episodes)), 1 + np.flatnonzero(np.diff(shard_numbers))):
        yield episodes[indices]


def _shard_of(
    episodes: Episodes,
    log: Log,
    keys: dict[str, str],
    actions: np.ndarray,
    rewards: np.ndarray,
    codec: EpisodeCodec,
) -> Shard:
    """Encode many episodes at once, since a log may have a million of one step each."""
    timesteps = episodes.steps + 1
    starts = np.cumsum(timesteps) - timesteps
    time = np.arange(timesteps.sum()) - np.repeat(starts, timesteps)
    rows = np.repeat(episodes.first, timesteps) + time
    # Where the final observation is not logged, the last one stands in for it.
    observed_rows = np.minimum(rows, np.repeat(episodes.last, timesteps))
    obs: Arrays = {key: log.values[name][observed_rows] for name, key in keys.items()}
    for name, following in log.next_observations.items():
        final = following[episodes.last]
        is_known = is_finite(final) & ~episodes.has_final_row
        obs[keys[name]] = obs[keys[name]].astype(np.result_type(obs[keys[name]], final))
        obs[keys[name]][(starts + episodes.steps)[is_known]] = final[is_known]
    is_dict = isinstance(codec.observations.env_space, spaces.Dict)
    obs = codec.encode_observations(obs if is_dict else next(iter(obs.values())), len(rows))

    acted_rows = rows[time > 0] - 1
    rl2s = np.zeros((len(rows), 1 + codec.actions.size), np.float32)
    rl2s[time > 0] = build_rl2s(rewards[acted_rows], codec.encode_actions(actions[acted_rows]))[1:]
    columns = {RL2S: rl2s} | {OBS + key: array for key, array in obs.items()}
    env_name = log.path.stem
    facts = zip(starts.tolist(), episodes.steps.tolist(), episodes.terminated.tolist(), strict=True)
    entries = [Entry(row, steps, 0, ended, not ended, -1, env_name) for row, steps, ended in facts]
    action_space = space_as_text(codec.actions.env_space)
    return Shard(entries, layout_of(columns), columns, action_space=action_space)
