"""Numbers the words in a log's actions and observations."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from amago_like.errors import ConfigError
from amago_like.loading.importers.rows import MOST_CATEGORIES, Columns, Log, plain_name

Words = dict[str, list[str]]  # by column


def is_number(text: str) -> bool:
    return re.fullmatch(r"[-+]?\d+(\.\d*)?", text) is not None


def require_few_words(place: object, name: str, count: int) -> None:
    if count > MOST_CATEGORIES:
        raise ConfigError(
            f"{place}: the column '{name}' has {count:,} different words, and the limit is "
            f"{MOST_CATEGORIES:,}. Leave it out, or group its words."
        )


def labels_given_for(name: str, columns: Columns) -> list[str]:
    """Return all the labels that may be meant for a column."""
    if name in columns.actions:
        return [word for words in columns.action_labels for word in words]
    own = [one for one in columns.observation_labels if plain_name(one[0]) == plain_name(name)]
    return [word for _, *words in own for word in words]


def given_labels(log: Log) -> Words:
    """Match the lists of --action-labels and --observation-labels to their columns."""
    columns, given = log.columns, {}
    by_plain_name = {plain_name(name): name for name in columns.observations}
    for name, *words in columns.observation_labels:
        if plain_name(name) not in by_plain_name or not words:
            raise ConfigError(
                f"--observation-labels takes one of {list(columns.observations)}, and then its "
                f"words. It was given {[name, *words]}."
            )
        given[by_plain_name[plain_name(name)]] = words
    if columns.action_labels:
        names, lists = list(columns.actions), list(columns.action_labels)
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


def number_words(log: Log, given: Words) -> Words:
    """Replace the log's words by their numbers, and return the words of each such column."""
    words = dict(given)
    for name, cells in log.values.items():
        if name not in words and cells.dtype.kind == "U":
            words[name] = _alphabetical(log, name)
    for name, own in words.items():
        log.values[name] = _numbered(log, name, log.values[name], own)
        if name in log.next_observations:
            log.next_observations[name] = _numbered(log, name, log.next_observations[name], own)
    return words


def _folded(word: str) -> str:
    return unicodedata.normalize("NFKC", word).strip().lower()


def _alphabetical(log: Log, name: str) -> list[str]:
    """Return a column's words in alphabetical order, each as it is first spelled."""
    spellings: dict[str, str] = {}
    for cells in (log.values[name], log.next_observations.get(name, np.zeros(0))):
        for word in dict.fromkeys(cells.ravel().tolist()):
            if word and isinstance(word, str):
                spellings.setdefault(_folded(word), word)
    require_few_words(log.path, name, len(spellings))
    return [spellings[key] for key in sorted(spellings)]


def _numbered(log: Log, name: str, cells: np.ndarray, words: Sequence[str]) -> np.ndarray:
    """Return each cell's index among the words, as (rows, 1), with NaN for an empty cell."""
    indices: dict[object, int]
    if cells.dtype.kind == "U":
        # Letter case counts only where it tells two of the words apart.
        indices = {_folded(word): index for index, word in enumerate(words)}
        if len(indices) < len(words):
            indices = {}
        indices |= {word: index for index, word in enumerate(words)}
    elif all(map(is_number, words)):
        indices = {float(word): index for index, word in enumerate(words)}
    else:  # the log has numbered the words already
        indices = {index: index for index in range(len(words))}
    distinct, which = np.unique(cells.ravel(), return_inverse=True)
    numbers = np.full(len(distinct), np.nan)
    for index, cell in enumerate(distinct.tolist()):
        key = _folded(cell) if isinstance(cell, str) and cell not in indices else cell
        is_empty = cell == "" if isinstance(cell, str) else np.isnan(cell)
        if key in indices:
            numbers[index] = indices[key]
        elif not is_empty:
            raise ConfigError(
                f"{log.place(int(np.argmax(which == index)))}, column '{name}': {cell!r} is not "
                f"among its labels, {list(words)}."
            )
    return numbers[which][:, None]
