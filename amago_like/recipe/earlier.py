"""What a new start takes from an earlier run: its settings, or its architecture."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import gin

from amago_like.agent.blueprint import Blueprint, from_json_value
from amago_like.engine.checkpoints.migrations import with_earlier_defaults
from amago_like.engine.checkpoints.saved_settings import bound_values, prefix_of, settings_by_source
from amago_like.engine.run.folder import RunFolder
from amago_like.errors import ConfigError, FormatError
from amago_like.files import PathLike, read_json
from amago_like.redaction import find_secrets, redact
from amago_like.settings import gin_state
from amago_like.settings.config_files import (
    EXPERIMENT,
    PROBE,
    SETTINGS,
    bind,
    source_of_config,
)
from amago_like.settings.stored import StoredSettings

__all__: list[str] = []

LIMITS = ("epochs", "budget", "max_minutes", "target_score")
_STEPS = "train_timesteps_per_epoch"
_UNRECORDED = "an earlier start"
# A learner has these for its role, and the last is a copy of the agent's.
_SET_BY_THE_RUN = ("start_collecting_at_epoch", "always_save_latest", "critic_loss_weight")
_OF_NETWORKS = re.compile(r"amago_like\.nets\..*|.*\.(Multigammas|DreamerSize)")
_SHAPING_AN_AGENT = {
    *("num_critics", "use_multigamma", "use_target_actor", "actor_type", "critic_type"),
    *("pass_obs_keys_to_actor", "action_memory", "value_layers", "value_width"),
    *("bins", "decoder", "input_keys"),
}


class Remembered:
    """The settings of a run, each in the layer that it first came from.

    Its recipe's are among them, so a run goes on as it began even if the recipe has changed.

    Args:
        configs: Those that are given again. They alone say what they hold, so that a line that
            has been deleted is gone.
        given: The options of `Experiment` that the new command sets.
    """

    def __init__(
        self,
        folder: RunFolder,
        stored: StoredSettings,
        configs: Collection[PathLike],
        given: dict[str, Any],
    ) -> None:
        sources = {key: s for s, values in settings_by_source(folder).items() for key in values}
        self._sources = sources
        self.folder, self.used_auto = folder, "recipe auto" in sources.values()
        with gin_state.isolated():
            stored.load()
            saved, self._imports = gin_state.current_bindings(), gin_state.imported_modules()
        saved[EXPERIMENT] = _beyond_gin(folder) | saved.get(EXPERIMENT, {})
        saved = with_earlier_defaults(saved, folder)
        has_data = saved[EXPERIMENT].get("data_from") is not None
        self.collects_beside_data = has_data and saved[EXPERIMENT].get(_STEPS) != 0
        again = {"default", *map(source_of_config, configs)}
        dropped = _no_longer_meant(folder, saved.get(EXPERIMENT, {}), given)
        self.keeps_env_kwargs = "env_kwargs" not in dropped
        self.rows: list[tuple[str, Any, str]] = []
        for (scope, owner), values in saved.items():
            for name, value in values.items():
                key = f"{prefix_of(scope, owner)}.{name}"
                source = sources.get(key, _UNRECORDED)
                derived = source.startswith((PROBE, "implied ")) or source in again
                if (scope, owner) == EXPERIMENT:
                    by_hand = source not in (gin_state.PYTHON, _UNRECORDED)
                    derived |= name in dropped or (name in _SET_BY_THE_RUN and not by_hand)
                    derived |= name == "critic_loss_weight" and _is_copy(saved, value)
                if source.startswith("file ") and not stored.is_own:
                    source = _UNRECORDED  # or later commands would import from beside that file
                if not derived and gin_state.is_known(value):
                    full = key if owner.startswith("amago_like.") else f"{scope}/{owner}.{name}"
                    self.rows.append((full.lstrip("/"), value, source))

    def layer(self, of_configs: bool) -> Callable[[], None]:
        def apply() -> None:
            if of_configs:
                self._unbind_newer_parts_of_recipe()
            gin.parse_config([f"import {module}" for module in self._imports], skip_unknown=True)
            for key, value, source in self.rows:
                if source.startswith(("recipe ", "file ", "config ", _UNRECORDED)) == of_configs:
                    with gin_state.attributed_to(source):
                        bind(key, value)

        return apply

    def _unbind_newer_parts_of_recipe(self) -> None:
        """Leave at their defaults the settings that the recipe has gained since the run began."""
        bindings, sources = gin_state.current_bindings(), gin_state.current_sources()
        recipes = {source for source in self._sources.values() if source.startswith("recipe ")}
        for key, own in sources.items():
            for name, source in own.items():
                recorded = self._sources.get(f"{prefix_of(*key)}.{name}", "default")
                if source in recipes and recorded == "default":
                    del bindings[key][name]
        gin_state.install(bindings, sources)

    def describe(self) -> list[str]:
        """Those that hold, though the new command does not give them."""
        typed = (row for row in self.rows if row[2] in ("flag", "--bind", SETTINGS))
        held = ((key, value) for key, value, source in typed if _holds(key, value, source))
        known = find_secrets(bound_values())
        return [f"{key}={redact(value, key, known)!r}" for key, value in held]


def _beyond_gin(folder: RunFolder) -> dict[str, Any]:
    """Classes that gin has no name for, and partials, if this process has defined them."""
    found = {}
    for values in settings_by_source(folder).values():
        for key, value in values.items():
            if re.fullmatch(r"Experiment\.\w+_type", key) and "gin" not in (value or ["gin"]):
                with suppress(ConfigError):  # the resume then names the setting that differs
                    found[key.partition(".")[2]] = from_json_value(value)
    return found


def _holds(key: str, value: object, source: str) -> bool:
    return gin_state.source_of(key) == source and gin.query_parameter(key) is value


def _is_copy(saved: gin_state.Bindings, weight: object) -> bool:
    others = (values for key, values in saved.items() if key != EXPERIMENT)
    return any(values.get("critic_loss_weight") == weight for values in others)


def _no_longer_meant(folder: RunFolder, saved: dict[str, Any], given: dict[str, Any]) -> set[str]:
    """A new limit takes the place of the one that has stopped the run."""
    dropped = {"init_from"} if folder.states_by_epoch() else set()
    if given.keys() & set(LIMITS):
        with suppress(FileNotFoundError, FormatError):  # the run itself warns of a damaged one
            dropped |= {str(read_json(folder.summary).get("stopped_by"))} & set(LIMITS)
    envs = [given.get("make_train_env"), saved.get("make_train_env")]
    if all(isinstance(env, str) for env in envs) and envs[0] != envs[1]:
        dropped.add("env_kwargs")
    return dropped


def blueprint_of(folder: RunFolder) -> Blueprint | None:
    """None for a bare file of weights, or a network whose classes are not imported."""
    with suppress(ConfigError):  # loading the weights will say what does not fit
        return Blueprint.read(path) if (path := folder.description) else None
    return None


def adopt_architecture(source: Blueprint, label: str) -> None:
    """It outranks recipes and shipped configs, but not the user's own files and bindings."""
    values: dict[str, Any] = {
        f"Experiment.{name}": getattr(source, name)
        for name in ("tstep_encoder_type", "traj_encoder_type", "max_seq_len", "action_repeat")
    }
    known = gin_state.registered()
    for (scope, owner), own in (source.bindings or {}).items():
        whole = _OF_NETWORKS.fullmatch(owner) or not owner.startswith("amago_like.")
        for name, value in own.items() if owner in known and not scope else ():
            is_inherited = repr(value).startswith("<") and not isinstance(value, type)
            if (whole or name in _SHAPING_AN_AGENT) and not is_inherited:
                values[f"{owner}.{name}"] = value
    with gin_state.attributed_to(f"architecture of {label}"):
        for key, value in values.items():
            origin = gin_state.source_of(key) or "recipe "
            if origin.startswith(("recipe ", "config ", PROBE)) and _in_effect(key) != value:
                bind(key, value)


def _in_effect(key: str) -> object:
    owner, _, name = key.rpartition(".")
    bound = gin_state.current_bindings().get(EXPERIMENT if owner == "Experiment" else ("", owner))
    if bound and name in bound:
        return gin_state.resolve(bound[name])
    return gin_state.default_of(owner, name)
