"""Lets a stored run see its env and data as it did in training, whatever the defaults now are."""

from pathlib import Path
from typing import Any

from amago_like.agent.blueprint import blaming
from amago_like.engine.checkpoints.saved_settings import settings_by_source
from amago_like.engine.run.folder import RunFolder
from amago_like.envs import AMAGOEnv
from amago_like.envs.wrappers.logged import logged_keys
from amago_like.files import PathLike, read_json
from amago_like.nets.tstep_encoders.auto import embedding_as_stored
from amago_like.settings import gin_state
from amago_like.settings.config_files import EXPERIMENT
from amago_like.spaces import ActionRange, ObservationCodec, action_codec
from amago_like.spaces.description import build_space

__all__: list[str] = []

SOURCE = "implied by the run's start"
# What these defaults were in the releases whose records lack the key `_NEWER_KEY`.
_EARLIER_DEFAULTS: dict[str, dict[str, Any]] = {
    "LeRobotReader": {"revision": "main"},
    "LeRobotDataset": {"clip_actions": True},
    "LeRobotStream": {"clip_actions": True},
    "ClipDataset": {"clip_actions": True},
    "ClipStream": {"clip_actions": True},
}
_NEWER_KEY = "Experiment.average_weights"


def as_trained(description: Path) -> gin_state.Bindings:
    """Return the bindings under which an env has the spaces that a policy.json describes."""
    record, known = read_json(description), gin_state.registered()
    with blaming(description):
        observations = build_space(record["observation_space"])
        actions = build_space(record["action_space"])
        # Dreamer once left out the observations whose keys start with "log_".
        keys_read = {
            (scope, owner): {"input_keys": str(values["input_keys"])}
            for scope, owner, values in record["settings"]
            if owner.endswith(".WorldModel") and owner in known and "input_keys" in values
        }
        settings = {(scope, owner): values for scope, owner, values in record["settings"]}
        embedding = {
            key: {"embed_above": values["embed_above"]}
            for key, values in embedding_as_stored(observations, settings).items()
        }
    of_the_env: dict[str, Any] = {
        "find_masks": action_codec(actions).is_masked_in(ObservationCodec(observations).space),
        "hide_log_keys": not logged_keys(observations),
        # The releases that did not record this allowed them.
        "allow_running_normalizers": bool(record.get("allow_running_normalizers", True)),
    }
    return (
        keys_read
        | embedding
        | {
            ("", gin_state.gin_name(AMAGOEnv)): of_the_env,
            ("", gin_state.gin_name(ActionRange)): {"like": actions},
        }
    )


def implied_by(folder: RunFolder, init_from: PathLike | None) -> gin_state.Bindings:
    """Return what a run's own stored policy implies, or else the policy that it starts from."""
    if folder.blueprint.is_file():
        return as_trained(folder.blueprint)
    source = None if init_from is None else RunFolder(init_from).description
    if source is None or read_json(source).get("bounds_from_logs"):  # a log's range is no env's
        return {}
    # On another scale its actions would mean other amounts. New observations can be learned.
    of_actions = ("", gin_state.gin_name(ActionRange))
    return {of_actions: as_trained(source)[of_actions]}


def with_earlier_defaults(stored: gin_state.Bindings, folder: RunFolder) -> gin_state.Bindings:
    """Return a run's stored bindings, with the defaults of its release where those have changed."""
    if any(_NEWER_KEY in values for values in settings_by_source(folder).values()):
        return stored
    callbacks = repr(stored.get(EXPERIMENT, {}).get("callbacks"))
    earlier: gin_state.Bindings = {EXPERIMENT: {"average_weights": "EMA()" in callbacks}}
    used = folder.config.read_text(encoding="utf-8") if folder.config.is_file() else ""
    for owner in gin_state.registered():
        name = owner.rpartition(".")[2]
        if name in _EARLIER_DEFAULTS and f"Parameters for {name}:" in used:
            earlier["", owner] = _EARLIER_DEFAULTS[name]
    return {key: earlier.get(key, {}) | stored.get(key, {}) for key in stored | earlier}


def bind_implied(implied: gin_state.Bindings) -> None:
    """Bind those that are not bound otherwise, in place of what was implied for an earlier run."""
    bindings, sources = gin_state.current_bindings(), gin_state.current_sources()
    for key, own in sources.items():
        for name in [name for name, source in own.items() if source == SOURCE]:
            del bindings[key][name], own[name]
    for key, values in implied.items():
        for name in values.keys() - bindings.get(key, {}).keys():
            bindings.setdefault(key, {})[name] = values[name]
            sources.setdefault(key, {})[name] = SOURCE
    gin_state.install({key: values for key, values in bindings.items() if values}, sources)
