"""Finds and reads checkpoints. This needs no agent, so it can come before anything is built."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from amago_like.engine.checkpoints.weights import read_weights
from amago_like.engine.distributed.ranks import Ranks
from amago_like.engine.run.folder import RunFolder
from amago_like.errors import ConfigError, FormatError, warn
from amago_like.settings.migrations import upgrade_checkpoint_settings
from amago_like.system.files import NewerFormatError, atomic_write, check_version, read_tensors

FORMAT_VERSION = 1
# A checkpoint is one file, so it is whole or absent, and replacing it is one rename.
STATE_FILE = "state.pt"


class Checkpoint(NamedTuple):
    """The content of a state.pt. `parts` has the state of each registered part, by name."""

    place: Path
    seed: int
    settings: dict[str, str]
    agent: dict[str, Any]
    parts: dict[str, Any]


class CheckpointReader(NamedTuple):
    """Reads checkpoints on the main rank and sends them to the others, which may lack its disk."""

    folder: RunFolder
    ranks: Ranks

    def at(self, place: Path) -> Checkpoint:
        return self.ranks.on_main(lambda: _read(place))

    def of_epoch(self, epoch: int) -> Checkpoint:
        saved = self.ranks.on_main(self.folder.states_by_epoch)
        if epoch not in saved:
            raise ConfigError(f"{self.folder.states} has epochs {list(saved)}, but not {epoch}.")
        return self.at(saved[epoch])

    def weights_at(self, path: Path) -> dict[str, Any]:
        if not self.ranks.on_main(path.is_file):
            raise ConfigError(f"There are no saved weights at {path}.")
        return self.ranks.on_main(lambda: read_weights(path)[0])

    def newest(self) -> Checkpoint | None:
        """Return the newest whole checkpoint, or None if the run has none."""
        return self.ranks.on_main(self._find_newest)

    def _find_newest(self) -> Checkpoint | None:
        places = list(reversed(self.folder.states_by_epoch().values()))
        for place in [*places, self.folder.best]:
            try:
                return _read(place)
            except NewerFormatError:
                raise
            except FormatError as error:
                if place.exists():
                    warn(f"{error} Falling back to an earlier checkpoint.")
        if places or self.folder.has_lost_checkpoints():
            raise ConfigError(
                f"No checkpoint in {self.folder.states} is whole. To go on from the policy alone, "
                f"give --init-from {self.folder.path} and a new --run-dir."
            )
        return None

    def best_score(self) -> float:
        return self.ranks.on_main(self._read_best_score)

    def _read_best_score(self) -> float:
        try:
            if self.folder.best.exists():
                return _read(self.folder.best).parts["progress"]["best_score"]
        except FormatError as error:
            warn(f"{error} The next best policy will replace it.")
        return -math.inf


@contextmanager
def as_on_main(folder: RunFolder, ranks: Ranks) -> Iterator[RunFolder]:
    """Yield the folder on the main rank, and a copy of its small records on the others."""
    records = ranks.on_main(folder.records) if ranks.count > 1 else {}
    if ranks.is_main:
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        for name, content in records.items():
            with atomic_write(copy / name) as file:
                file.write(content)
        yield RunFolder(copy)


def _read(place: Path) -> Checkpoint:
    path = place if place.is_file() else place / STATE_FILE
    if not path.exists():
        raise FormatError(f"The checkpoint file {path} is missing.")
    state = read_tensors(path)
    found = state.get("format_version") if isinstance(state, dict) else None
    check_version(path, found, FORMAT_VERSION)
    if missing := [name for name in Checkpoint._fields[1:] if name not in state]:
        raise FormatError(f"{path} is not a whole checkpoint: it has no '{missing[0]}'.")
    tables = [state["settings"], state["agent"], state["parts"]]
    if not (all(isinstance(one, dict) for one in tables) and isinstance(state["seed"], int)):
        raise FormatError(f"{path} is damaged: it does not hold what a checkpoint does.")
    if "progress" not in state["parts"]:
        raise FormatError(f"{path} is not a whole checkpoint: it has no counters.")
    settings = upgrade_checkpoint_settings(state["settings"])
    return Checkpoint(place, state["seed"], settings, state["agent"], state["parts"])
