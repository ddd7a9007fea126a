"""Finds the settings under which a stored policy sees its env as it did in training."""

from pathlib import Path

from amago_like.agent.blueprint import blaming, read_description
from amago_like.engine.run.folder import RunFolder
from amago_like.envs import AMAGOEnv
from amago_like.envs.wrappers.logged import logged_keys
from amago_like.settings import gin_state
from amago_like.settings.layers import Binding, Key, Layer
from amago_like.spaces import ActionRange, ObservationCodec, action_codec
from amago_like.spaces.description import build_space
from amago_like.system.files import PathLike, read_json

_SOURCE = "implied by the run's start"
ACTION_RANGE = Key("", gin_state.gin_name(ActionRange), "like")
# These shape a network, and their defaults once were other ones.
_NETWORK_SETTINGS = ("input_keys", "embed_above", "dueling", "use_target_actor")


def as_trained(description: Path, source: str = _SOURCE) -> Layer:
    """Return the settings that give an env, and a network, the spaces of a policy.json."""
    stored, known = read_description(description), gin_state.registered()
    with blaming(description):
        observations = build_space(stored["observation_space"])
        actions = build_space(stored["action_space"])
    env, flat = gin_state.gin_name(AMAGOEnv), ObservationCodec(observations).space
    values = {
        ACTION_RANGE: actions,
        Key("", env, "find_masks"): action_codec(actions).is_masked_in(flat),
        Key("", env, "hide_log_keys"): not logged_keys(observations),
        Key("", env, "allow_running_normalizers"): bool(stored["allow_running_normalizers"]),
    }
    for scope, owner, own in stored["settings"]:
        for name in own.keys() & _NETWORK_SETTINGS:
            if owner.startswith("amago_like.") and owner in known:
                values[Key(scope, owner, name)] = own[name]
    return {key: Binding(value, source) for key, value in values.items()}


def implied_by(folder: RunFolder, init_from: PathLike | None) -> Layer:
    """Return what a run's own stored policy implies, or else the policy that it starts from."""
    if folder.blueprint.is_file():
        return as_trained(folder.blueprint)
    source = None if init_from is None else RunFolder(init_from).description
    if source is None or read_json(source).get("bounds_from_logs"):  # a log's range is no env's
        return {}
    # On another scale its actions would mean other amounts. New observations can be learned.
    return {ACTION_RANGE: as_trained(source)[ACTION_RANGE]}


def bind_implied(implied: Layer) -> None:
    """Bind these settings beneath all others, and drop those implied for an earlier run."""
    settings = gin_state.current_layer()
    gin_state.install(implied | {k: one for k, one in settings.items() if one.source != _SOURCE})
