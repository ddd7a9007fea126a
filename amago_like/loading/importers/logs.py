"""Logs with a row for each step, from CSV, Parquet, npz or HDF5, as a folder of trajectories."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from gymnasium import spaces

from amago_like.errors import ConfigError
from amago_like.files import require_writable
from amago_like.loading.importers.adoption import write_shards
from amago_like.loading.importers.cells import plain_name
from amago_like.loading.importers.demonstrations import Episode, EpisodeCodec
from amago_like.loading.importers.episodes import (
    Span,
    in_time_order,
    rewards_of,
    split,
    terminations,
)
from amago_like.loading.importers.rows import (
    Columns,
    Log,
    is_number,
    read_arrays,
    read_table,
    refuse_gaps,
)
from amago_like.loading.origin import IMPORTED, Origin
from amago_like.spaces import Arrays
from amago_like.spaces.labels import Labels

__all__: list[str] = []

_MOST_INFERRED_CHOICES, _MOST_CATEGORIES = 20, 1000
Words = dict[str, list[str]]  # by column


def _given_labels(log: Log, columns: Columns) -> Words:
    """Match the lists of --action-labels and --observation-labels to their columns."""
    given = {}
    by_plain_name = {plain_name(name): name for name in columns.observations}
    for name, *words in columns.observation_labels:
        if plain_name(name) not in by_plain_name or not words:
            raise ConfigError(
                f"--observation-labels takes one of {list(columns.observations)}, and then its "
                f"words. It was given {[name, *words]}."
            )
        given[by_plain_name[plain_name(name)]] = words
    if lists := list(columns.action_labels):
        names = list(columns.actions)
        if len(lists) != len(names):
            names = [name for name in names if log.values[name].dtype.kind == "U"] or names
        if len(lists) == 1:
            lists *= len(names)
        if len(lists) != len(names):
            raise ConfigError(f"Give --action-labels once, or once for each of {names}.")
        given |= {name: list(words) for name, words in zip(names, lists, strict=True)}
    for name, words in given.items():
        if len(set(words)) < len(words):
            raise ConfigError(f"The labels of '{name}' have a word twice: {words}.")
        if log.values[name][0].size != 1:
            raise ConfigError(f"'{name}' has several numbers in a row, so it cannot have labels.")
    return given


def _folded(word: str) -> str:
    return unicodedata.normalize("NFKC", word).strip().lower()


def _alphabetical(log: Log, name: str) -> list[str]:
    """Return a column's words, each as it is first spelled."""
    cells = (
        log.values[name].ravel().tolist() + log.following.get(name, np.zeros(0)).ravel().tolist()
    )
    spellings: dict[str, str] = {}
    for word in dict.fromkeys(cells):
        if word and isinstance(word, str):
            spellings.setdefault(_folded(word), word)
    if len(spellings) > _MOST_CATEGORIES:
        raise ConfigError(
            f"{log.path}: '{name}' has {len(spellings):,} different words, and the limit is "
            f"{_MOST_CATEGORIES:,}."
        )
    return [spellings[key] for key in sorted(spellings)]


def _numbered(log: Log, name: str, cells: np.ndarray, words: Sequence[str]) -> np.ndarray:
    """Return (rows, 1) places among the words, with NaN for an empty cell."""
    places: dict[object, int]
    if cells.dtype.kind == "U":
        # Letter case counts only where it tells two of the words apart.
        places = {_folded(word): index for index, word in enumerate(words)}
        if len(places) < len(words):
            places = {}
        places |= {word: index for index, word in enumerate(words)}
    elif all(map(is_number, words)):
        places = {float(word): index for index, word in enumerate(words)}
    else:  # the log has numbered the words already
        places = {index: index for index in range(len(words))}
    distinct, which = np.unique(cells.ravel(), return_inverse=True)
    numbers = np.full(len(distinct), np.nan)
    for index, cell in enumerate(distinct.tolist()):
        key = _folded(cell) if isinstance(cell, str) and cell not in places else cell
        if key in places:
            numbers[index] = places[key]
        elif cell != "" and (isinstance(cell, str) or not np.isnan(cell)):
            raise ConfigError(
                f"{log.place(int(np.argmax(which == index)))}, column '{name}': {cell!r} is not "
                f"among its labels, {list(words)}."
            )
    return numbers[which][:, None]


def _number_words(log: Log, given: Words) -> Words:
    """Replace the log's words by their numbers, and return the words of each such column."""
    words = dict(given)
    for name, cells in log.values.items():
        if name not in words and cells.dtype.kind == "U":
            words[name] = _alphabetical(log, name)
    for name, own in words.items():
        log.values[name] = _numbered(log, name, log.values[name], own)
        if name in log.following:
            log.following[name] = _numbered(log, name, log.following[name], own)
    return words


def _observation_space(array: np.ndarray, words: list[str] | None) -> spaces.Space:
    if words is not None:
        return spaces.Discrete(len(words))
    if array.dtype == np.uint8:
        return spaces.Box(0, 255, array.shape[1:], np.uint8)
    finite = np.ma.masked_invalid(array)
    is_far = bool((np.abs(finite).max(0) > 1e4 * finite.std(0))[finite.std(0) > 0].any())
    return spaces.Box(-np.inf, np.inf, array.shape[1:], np.float64 if is_far else np.float32)


def _action_space(
    actions: np.ndarray, words: list[list[str] | None], columns: Columns
) -> spaces.Space:
    """`words` has those of each entry of an action, or None for an entry that is a number."""
    if not len(known := actions[np.isfinite(actions).all(1)]):
        raise ConfigError("The log has no actions.")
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
    if kind is None and is_whole and len(np.unique(known)) <= _MOST_CATEGORIES:
        raise ConfigError(
            f"The actions in {list(columns.actions)} are whole numbers from {low.min():.0f} to "
            f"{high.max():.0f}. Give --action-type discrete if they are ids, or --action-type "
            "continuous if they are amounts."
        )
    if kind != "discrete":
        room = low == high
        return spaces.Box(np.float32(low - room), np.float32(high + room))
    if not is_whole or span >= _MOST_CATEGORIES:
        raise ConfigError(
            f"Discrete actions must be whole numbers that span fewer than {_MOST_CATEGORIES:,}. "
            "List ids that lie further apart with --action-labels."
        )
    starts, counts = low.astype(np.int64), (high - low + 1).astype(np.int64)
    if len(counts) == 1:
        return spaces.Discrete(int(counts[0]), start=int(starts[0]))
    return spaces.MultiDiscrete(counts, start=starts)


def _observations_of(span: Span, log: Log, keys: dict[str, str]) -> Arrays:
    """Return an episode's observations by key, with the final one if the log has it."""
    obs = {key: log.values[name][span.rows] for name, key in keys.items()}
    final = {keys[name]: array[span.rows[-1:]] for name, array in log.following.items()}
    is_known = bool(final) and not any(np.isnan(array).all() for array in final.values())
    if is_known and len(span.acted) == len(span.rows):
        return {key: np.concatenate([obs[key], final[key]]) for key in obs}
    return obs


def import_log(path: Path, out: Path, columns: Columns) -> list[str]:
    """Returns lines that say what was found."""
    if not path.is_file():
        raise ConfigError(f"{path} is not a file.")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".pkl", ".pickle", ".npy", ".json"):
        raise ConfigError(f"{path} cannot be imported. Save it as CSV, Parquet, npz or HDF5.")
    if out.is_dir() and any(out.iterdir()):
        raise ConfigError(f"{out} is not empty, and nothing is overwritten. Choose a new folder.")
    if path.suffix.lower() in (".npz", ".h5", ".hdf5", ".hdf"):
        log, table = read_arrays(path, columns), None
    else:
        log, table = read_table(path, columns)
    log = in_time_order(log, columns)
    spans = split(log, columns)
    given = _given_labels(log, columns)
    words = _number_words(log, given)
    if table is not None:
        refuse_gaps(log, table, columns, [span.rows[-1] for span in spans])

    parts = {name: log.values[name].reshape(len(log), -1) for name in columns.actions}
    actions = np.hstack(list(parts.values())).astype(float)
    keys = {name: re.sub("(?i)^observations/", "", name) for name in columns.observations}
    labels = Labels(
        [words.get(name) for name, part in parts.items() for _ in range(part.shape[1])],
        {key: words[name] for name, key in keys.items() if name in words},
        [keys.get(name, name) for name in words if name not in given],
    )
    leaves = {key: _observation_space(log.values[n], words.get(n)) for n, key in keys.items()}
    is_flat = len(keys) == 1 and log.values[columns.observations[0]][0].size > 1
    seen = next(iter(leaves.values())) if is_flat else spaces.Dict(list(leaves.items()))
    codec = EpisodeCodec(seen, _action_space(actions, labels.actions, columns), clip_actions=True)

    def episode(span: Span, terminated: bool) -> Episode:
        obs = _observations_of(span, log, keys)
        observations = next(iter(obs.values())) if is_flat else obs
        rewards = rewards_of(span, log, columns)
        return Episode(span.name, observations, actions[span.acted], rewards, terminated)

    logged = map(episode, spans, terminations(spans, log, columns))
    episodes = list(codec.encode_all(logged, env_name=path.stem))
    require_writable(out)
    action_space = codec.actions.env_space
    write_shards(episodes, out / "buffer" / "protected", IMPORTED, action_space)
    # The record comes last, so that a folder which has one is whole.
    Origin(codec.observations.env_space, action_space, labels).write(out)
    ended = sum(one.terminated for one in episodes)
    return [
        f"Episodes      {len(episodes):,}, of which {ended:,} terminated; others were cut short",
        f"Steps         {sum(map(len, episodes)):,}",
        f"Mean return   {np.mean([one.rews.sum(dtype=float) for one in episodes]):.6g}",
        f"Observations  {', '.join(f'{k} {list(v.shape or ())}' for k, v in leaves.items())}",
        f"Actions       {action_space}",
        *(f"{name:<13} {dict(enumerate(own))}" for name, own in words.items()),
        *([f"Sorted by     {log.sorted_by}"] if log.sorted_by else []),
    ]
