"""Saving and restoring everything that has state."""

import math
import secrets
import shutil
from collections import OrderedDict
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from amago_like.agent import BaseAgent
from amago_like.agent.blueprint import Blueprint
from amago_like.engine.checkpoints.weights import misfit, write_weights
from amago_like.engine.distributed.ranks import Ranks
from amago_like.engine.run.folder import RunFolder
from amago_like.errors import ConfigError, FormatError, warn
from amago_like.files import (
    PARTIAL_SUFFIX,
    NewerFormatError,
    check_version,
    read_tensors,
    sync_folder,
    write_json,
    write_tensors,
)

__all__: list[str] = []

FORMAT_VERSION = 1
# One file, so that a checkpoint is whole or absent, and replacing it is one rename.
STATE_FILE = "state.pt"


@runtime_checkable
class Stateful(Protocol):
    """Its state may hold only tensors and plain values, since nothing else is ever unpickled."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


class Checkpointer:
    """Only the main rank touches the disk, so ranks need not share one."""

    def __init__(
        self,
        folder: RunFolder,
        ranks: Ranks,
        agent: BaseAgent,
        blueprint: Blueprint,
        settings: dict[str, str],
        keep: int | None,
    ) -> None:
        self._folder, self._ranks, self._agent, self._keep = folder, ranks, agent, keep
        self._blueprint, self._settings = blueprint, settings
        self._parts: dict[str, Stateful] = {}
        self._blueprint_written = False

    def register(self, name: str, part: object) -> None:
        """Include `part` if it has state. Parts are restored in the order they were registered."""
        if isinstance(part, Stateful):
            self._parts[name] = part

    def write_blueprint(self) -> None:
        """Called before weights are saved, so that opening an old run does not overwrite it."""
        if not self._blueprint_written:
            write_json(self._folder.blueprint, self._blueprint.to_json())
            self._blueprint_written = True

    def save(self, epoch: int, seed: int) -> None:
        if not self._ranks.is_main:
            return
        self._write(self._folder.state_of(epoch), self._folder.weights_of(epoch), seed)
        saved = self._folder.states_by_epoch()
        for later in (path for number, path in saved.items() if number > epoch):
            # The run went back to an earlier epoch, and a resume must not jump ahead again.
            later.rename(later.with_name(f"{later.name}.abandoned-{secrets.token_hex(2)}"))
        earlier = [item for item in saved.items() if item[0] <= epoch]
        for old_epoch, old_place in earlier[: -self._keep] if self._keep else ():
            shutil.rmtree(old_place)
            self._folder.weights_of(old_epoch).unlink(missing_ok=True)

    def save_as_best(self, seed: int) -> None:
        if self._ranks.is_main:
            self._write(self._folder.best, self._folder.best / "policy.pt", seed)

    def _write(self, place: Path, weights_path: Path, seed: int) -> None:
        self.write_blueprint()
        write_weights(weights_path, self._agent, durable=True)
        state: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "seed": seed,
            "settings": self._settings,
            "agent": self._agent.state_dict(),
            "parts": {name: part.state_dict() for name, part in self._parts.items()},
        }
        for name, part in state["parts"].items():
            _require_plain(name, part)
        if place.exists():
            write_tensors(place / STATE_FILE, state, durable=True)
        else:
            partial = place.with_name(PARTIAL_SUFFIX)
            write_tensors(partial / STATE_FILE, state, durable=True)
            partial.rename(place)
            sync_folder(place.parent)

    def remove_leftovers(self) -> None:
        """Delete what a killed predecessor was in the middle of writing."""
        for path in list(self._folder.ckpts.rglob(f"*{PARTIAL_SUFFIX}")):
            if path.is_file() and path.parent != self._folder.starts:
                path.unlink()

    def best_score(self) -> float:
        score = -math.inf
        if self._ranks.is_main and self._folder.best.exists():
            try:
                score = _read_state(self._folder.best)["parts"]["progress"]["best_score"]
            except FormatError as error:
                warn(f"{error} The next best policy will replace it.")
        return self._ranks.from_main(score)

    def read(self, place: Path) -> dict[str, Any]:
        return self._ranks.from_main(_read_state(place) if self._ranks.is_main else {})

    def read_newest(self) -> tuple[Path, dict[str, Any]] | None:
        """The newest checkpoint that is whole, or None if the run has none."""
        return self._ranks.from_main(self._find_newest() if self._ranks.is_main else None)

    def _find_newest(self) -> tuple[Path, dict[str, Any]] | None:
        places = list(reversed(self._folder.states_by_epoch().values()))
        for place in [*places, self._folder.best] if places else ():
            try:
                return place, _read_state(place)
            except NewerFormatError:
                raise
            except FormatError as error:
                if place.exists():
                    warn(f"{error} Falling back to an earlier checkpoint.")
        if places:
            raise ConfigError(
                f"No checkpoint in {self._folder.states} is whole. Move that folder away to "
                "start over, or use --init-from with a new run folder."
            )
        return None

    def restore(self, state: dict[str, Any], source: Path) -> list[str]:
        """Load a state. Returns a line for each setting that has changed since it was saved."""
        before = state["settings"]
        changes = [
            f"{name}: {before.get(name, 'unset')} -> {self._settings.get(name, 'unset')}"
            for name in sorted(before.keys() | self._settings.keys())
            if before.get(name) != self._settings.get(name) and name != "Experiment.seed"
        ]
        try:
            if reason := misfit(self._agent, state["agent"]):
                raise ConfigError(reason)
            for name, part in self._parts.items():
                if name in state["parts"]:
                    part.load_state_dict(state["parts"][name])
        except ConfigError as error:
            raise ConfigError(
                f"The checkpoint {source} does not fit these settings: {error}.\n"
                f"Changed since it was saved: {'; '.join(changes) or 'only the code'}."
            ) from error
        self._agent.load_state_dict(state["agent"])
        return changes


def _require_plain(name: str, value: Any) -> None:
    """Refuse now what could not be loaded later."""
    if type(value) in (dict, OrderedDict):
        _require_plain(name, [*value, *value.values()])
    elif type(value) in (list, tuple, set):
        for item in value:
            _require_plain(name, item)
    elif not (
        isinstance(value, Tensor) or type(value) in (int, float, bool, str, bytes, type(None))
    ):
        raise ConfigError(
            f"The state_dict of the {name} holds a {type(value).__name__}. Checkpoints take only "
            "tensors, Python numbers, text, lists and dicts."
        )


def _read_state(place: Path) -> dict[str, Any]:
    path = place if place.is_file() else place / STATE_FILE
    if not path.exists():
        raise FormatError(f"The checkpoint file {path} is missing.")
    state = read_tensors(path)
    found = state.get("format_version") if isinstance(state, dict) else None
    check_version(path, found, FORMAT_VERSION)
    return state
