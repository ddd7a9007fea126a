"""What an import or a run has recorded about the trajectories in its folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from amago_like.errors import ConfigError, FormatError
from amago_like.loading.formats import inspect_file
from amago_like.loading.formats.shard import Shard
from amago_like.loading.logged_actions import space_as_text, space_from_text
from amago_like.spaces.description import build_space, describe_space
from amago_like.spaces.labels import Labels
from amago_like.system.files import PathLike, check_version, read_json, write_json

FORMAT_VERSION, RECORD = 1, "import.json"
IMPORTED = "imported"  # how the names of an import's trajectory files begin
_CHOICES = (spaces.Discrete, spaces.MultiDiscrete)


def root_of(folder: PathLike) -> Path:
    """Return the import's or the run's folder, given it, its buffer or a folder of that."""
    root = Path(folder).resolve()
    if root.name in ("fifo", "protected"):
        root = root.parent
    return root.parent if root.name == "buffer" else root


@dataclass
class Origin:
    """The spaces and the words of a folder of trajectories.

    Attributes:
        is_run: A run recorded them, and not `amago-like import`.
        predates_labels: The log was imported before the order of its words could be given.
        is_recording: `amago-like record` wrote them, so the spaces are an env's own.
        own_keys: Of such an env's observations; see `as_the_env_gave`.
    """

    observation_space: spaces.Space
    action_space: spaces.Space
    labels: Labels
    is_run: bool = False
    predates_labels: bool = False
    is_recording: bool = False
    own_keys: list[str] | None = None

    @classmethod
    def of(cls, folder: PathLike) -> "Origin | None":
        """Return None for a bare folder of trajectories."""
        for root in (Path(folder), root_of(folder)):
            for path in (root / RECORD, root / "ckpts" / "policy.json"):
                if path.is_file():
                    return cls._read(path)
        return None

    @classmethod
    def _read(cls, path: Path) -> "Origin":
        record = read_json(path)
        check_version(path, record.get("format_version"), FORMAT_VERSION)
        try:
            observations = build_space(record["observation_space"])
            actions = build_space(record["action_space"])
            labels = Labels.from_json(record)
            if record.get("categories"):
                labels = _labels_of_categories(record["categories"], observations, actions)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise FormatError(f"{path} does not describe spaces ({error!r}).") from error
        is_run, recording = path.name != RECORD, ("own_keys" in record, record.get("own_keys"))
        return cls(observations, actions, labels, is_run, "categories" in record, *recording)

    def write(self, folder: Path) -> None:
        record: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "observation_space": describe_space(self.observation_space),
            "action_space": describe_space(self.action_space),
        }
        record |= {"own_keys": self.own_keys} if self.is_recording else {}
        write_json(folder / RECORD, record | self.labels.to_json())

    def describe(self, shard: Shard) -> None:
        """Give this action space to a shard of this folder whose file records none."""
        is_imported = shard.path is not None and shard.path.name.startswith(IMPORTED)
        if not shard.action_space and (self.is_run or is_imported):
            shard.action_space = space_as_text(self.action_space)

    def number_words_as(self, shard: Shard, env_space: spaces.Space) -> None:
        """Make the first word of a shard's actions the env's first choice, which need not be 0."""
        has_words = np.array([words is not None for words in self.labels.actions])
        if not has_words.any() or not isinstance(env_space, _CHOICES):
            return
        if shard.action_space != space_as_text(self.action_space):
            return
        counts, starts = _choices_of(self.action_space)
        env_counts, env_starts = _choices_of(env_space)
        if len(counts) != len(env_counts) or (counts != env_counts)[has_words].any():
            raise ConfigError(
                f"Its actions are {self.labels.action_labels}, and the env's are {env_space}. "
                "Import the log again, and give --action-labels a word for each of the env's."
            )
        starts = np.where(has_words, env_starts, starts)
        if isinstance(self.action_space, spaces.Discrete):
            shard.action_space = space_as_text(spaces.Discrete(counts[0], start=starts[0]))
        else:
            shard.action_space = space_as_text(spaces.MultiDiscrete(counts, start=starts))


def recorded_action_space(path: Path, origin: Origin | None) -> spaces.Space | None:
    """Return the action space of a trajectory file, if it or its folder's origin tells it."""
    shard = inspect_file(path)
    if origin is not None:
        origin.describe(shard)
    return space_from_text(shard.action_space) if shard.action_space else None


def _choices_of(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of choices, and the first choice, of each entry of a discrete space."""
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(counts), np.ravel(space.start)


def _labels_of_categories(
    categories: dict[str, list[str]], observation_space: spaces.Space, action_space: spaces.Space
) -> Labels:
    """Read an older import's record, which lists words by column, in alphabetical order."""
    keys = observation_space.keys() if isinstance(observation_space, spaces.Dict) else ()
    observations = {name: words for name, words in categories.items() if name in keys}
    remaining = [words for name, words in categories.items() if name not in keys]
    actions: list[list[str] | None] = []
    for count in _choices_of(action_space)[0] if isinstance(action_space, _CHOICES) else ():
        is_next = bool(remaining) and len(remaining[0]) == count
        actions.append(remaining.pop(0) if is_next else None)
    return Labels(actions, observations, list(categories))
