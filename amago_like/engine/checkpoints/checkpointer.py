"""Saves and restores each part of a run that has state."""

import re
import secrets
import shutil
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from amago_like.agent import BaseAgent
from amago_like.agent.blueprint import Blueprint
from amago_like.engine.checkpoints.reading import FORMAT_VERSION, STATE_FILE, Checkpoint
from amago_like.engine.checkpoints.saved_settings import without_secrets
from amago_like.engine.checkpoints.weights import misfit, write_weights
from amago_like.engine.run.folder import RunFolder
from amago_like.errors import ConfigError
from amago_like.system.devices import on_host
from amago_like.system.files import PARTIAL_SUFFIX, sync_folder, write_tensors

# The seed has a check of its own, and the others follow from the stored policy.
_NOT_LISTED = (
    *("Experiment.seed", "AMAGOEnv.find_masks", "AMAGOEnv.hide_log_keys"),
    *("AMAGOEnv.allow_running_normalizers", "ActionRange.like", "AutoTstepEncoder.embed_above"),
)


class Checkpointer:
    """Saves the agent and each registered part, if this process `writes`, and restores them."""

    def __init__(
        self,
        folder: RunFolder,
        writes: Callable[[], bool],
        agent: BaseAgent,
        blueprint: Blueprint,
        settings: dict[str, str],
        defaults: dict[str, str],
        keep: int | None,
    ) -> None:
        self._folder, self._writes, self._agent, self._keep = folder, writes, agent, keep
        if writes():
            for path in (folder.states, folder.weights, folder.latest.parent):
                path.mkdir(parents=True, exist_ok=True)
        self._blueprint, self._settings, self._defaults = blueprint, settings, defaults
        self._parts: dict[str, Any] = {}
        self._written_sampling: bool | None = None

    def register(self, name: str, part: object) -> None:
        """Include `part` if it has state. Parts are restored in the order they were registered."""
        if hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
            self._parts[name] = part

    def write_blueprint(self) -> None:
        """Write policy.json. This is done only with weights, so opening a run changes nothing."""
        if self._written_sampling != self._blueprint.sample_actions:
            self._blueprint.write(self._folder.blueprint)
            self._written_sampling = self._blueprint.sample_actions

    def save(self, epoch: int, seed: int) -> None:
        """Write an epoch's checkpoint and weights, and prune the older ones."""
        if not self._writes():
            return
        self._write(self._folder.state_of(epoch), self._folder.weights_of(epoch), seed)
        saved = self._folder.states_by_epoch()
        for later in (path for number, path in saved.items() if number > epoch):
            # The run went back to an earlier epoch, and a resume must not jump ahead again.
            later.rename(later.with_name(f"{later.name}.abandoned-{secrets.token_hex(2)}"))
        self.prune(epoch)

    def prune(self, epoch: int) -> None:
        """Delete the oldest checkpoints up to `epoch`, beyond the number to keep."""
        if not self._keep:
            return
        earlier = [item for item in self._folder.states_by_epoch().items() if item[0] <= epoch]
        for old_epoch, old_place in earlier[: -self._keep]:
            shutil.rmtree(old_place)
            self._folder.weights_of(old_epoch).unlink(missing_ok=True)

    def parts(self) -> dict[str, Any]:
        """Return the state of everything but the agent."""
        return {name: part.state_dict() for name, part in self._parts.items()}

    def save_as_best(self, seed: int, parts: dict[str, Any] | None = None) -> None:
        """Save to `best`. Give `parts` if the agent holds the weights of an earlier moment."""
        if self._writes():
            self._write(self._folder.best, self._folder.best / "policy.pt", seed, parts)

    def _write(
        self, place: Path, weights_path: Path, seed: int, parts: dict[str, Any] | None = None
    ) -> None:
        self.write_blueprint()
        write_weights(weights_path, self._agent, durable=True)
        state: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "seed": seed,
            "settings": self._settings,
            "agent": self._agent.state_dict(),
            "parts": parts or self.parts(),
        }
        for name, part in state["parts"].items():
            _require_plain(name, part)
        state = on_host(state)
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

    def restore(self, checkpoint: Checkpoint) -> list[str]:
        """Load a checkpoint, and return a line for each setting that has changed since."""
        # A setting that the checkpoint lacks, as one from an earlier release may, had its default.
        before = self._defaults | without_secrets(checkpoint.settings)
        changes = [
            f"{name}: {_shown(before.get(name))} -> {_shown(self._settings.get(name))}"
            for name in sorted(before.keys() | self._settings.keys())
            if before.get(name) != self._settings.get(name) and name not in _NOT_LISTED
        ]
        try:
            if reason := misfit(self._agent, checkpoint.agent):
                raise ConfigError(reason)
            for name, part in self._parts.items():
                if name in checkpoint.parts:
                    part.load_state_dict(checkpoint.parts[name])
        except ConfigError as error:
            raise ConfigError(
                f"The checkpoint {checkpoint.place} does not fit these settings: {error}.\n"
                f"Changed since it was saved: {'; '.join(changes) or 'only the code'}."
            ) from error
        self._agent.load_state_dict(checkpoint.agent)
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


def _shown(setting: str | None) -> str:
    """Format a setting for a message. JSON has no infinity, so one is stored as an object."""
    return re.sub(r'{"float": "(.+?)"}', r"\1", setting or "unset")
