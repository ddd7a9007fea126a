"""Checks logged actions, and converts them from the space they were logged in to an env's."""

import functools
import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from amago_like.errors import ConfigError, FormatError
from amago_like.loading.formats.shard import RL2S, Shard
from amago_like.spaces import Arrays, action_codec
from amago_like.spaces.actions import ActionCodec, JoinedActions
from amago_like.spaces.description import build_space, describe_space, same_space
from amago_like.spaces.ranges import ActionRange, with_action_range

_EARLIER_LIMIT = 10
_ROUNDING = 1e-4  # of a Box's span: how far outside it an action may lie


def space_as_text(space: spaces.Space) -> str:
    """Describe an action space as a trajectory file records it."""
    return json.dumps(describe_space(space))


@functools.lru_cache(maxsize=16)
def space_from_text(text: str) -> spaces.Space:
    try:
        return build_space(json.loads(text))
    except (AssertionError, LookupError, TypeError, ValueError) as error:
        raise FormatError(f"A file's record of its action space is damaged: {text[:80]}") from error


def finite_numbers(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"The {name} are not numbers of one shape: {error}") from error
    if not (np.abs(array) <= np.finfo(np.float32).max).all():
        raise ConfigError(f"The {name} hold NaN or infinite values.")
    return array


def encode_actions(codec: ActionCodec, given: Any, clip: bool = False) -> np.ndarray:
    """Return the stored form of a sequence of actions that are given in the env's units.

    Args:
        clip: Box actions outside the space are clipped to it. Otherwise they are refused.
    """
    if isinstance(codec, JoinedActions):
        return _encode_parts(codec, given, clip)
    space, actions = codec.env_space, finite_numbers("actions", given)
    if actions.ndim == 0 or len(actions) == 0:
        raise ConfigError("An episode needs a sequence of at least one action.")
    if actions[0].squeeze().shape != tuple(size for size in space.shape if size != 1):
        raise ConfigError(
            f"Each action has the shape {actions.shape[1:]}, but {space} has {space.shape}. "
            "Give actions as the env's step takes them."
        )
    actions = actions.reshape(len(actions), *space.shape)
    chosen = codec.from_env(actions)
    if isinstance(space, spaces.Box):
        span = space.high.astype(float) - space.low
        slack = _ROUNDING * np.where(span < 1e30, span, 1)
        outside = (actions < space.low - slack) | (actions > space.high + slack)
        outside &= not clip
    else:
        counts = getattr(space, "nvec", space.n if isinstance(space, spaces.Discrete) else 2)
        index = chosen.reshape(actions.shape)
        outside = (index < 0) | (index >= counts) | (actions % 1 != 0)
    if outside.any():
        step = np.argwhere(outside)[0, 0]
        raise ConfigError(f"The action at step {step}, {actions[step]}, is outside {space}.")
    return codec.to_stored(chosen)


def _encode_parts(codec: JoinedActions, actions: Any, clip: bool) -> np.ndarray:
    """Encode Dict or Tuple actions, given as a list of steps or as stacked parts."""
    try:
        stacked = _is_stacked(codec, actions)
        columns = [actions[k] if stacked else [one[k] for one in actions] for k in codec.keys]
    except (LookupError, TypeError) as error:
        raise ConfigError(f"Each action needs the parts {codec.keys}.") from error
    parts = [encode_actions(*pair, clip) for pair in zip(codec.parts, columns, strict=True)]
    if len(lengths := {len(part) for part in parts}) > 1:
        raise ConfigError(f"The parts of the actions have {sorted(lengths)} steps.")
    return np.hstack(parts)


def _is_stacked(codec: JoinedActions, actions: Any) -> bool:
    """Tell actions whose parts are stacked from a sequence of steps, which may be a tuple too."""
    parts = len(codec.keys)
    if not (isinstance(codec.env_space, spaces.Tuple) and isinstance(actions, tuple)):
        return isinstance(actions, Mapping)
    if len(actions) == parts and all(type(x) is tuple and len(x) == parts for x in actions):
        raise ConfigError(
            f"{parts} tuples of {parts} may be steps or parts of actions. Give a list of the steps."
        )
    return len(actions) == parts


def convert_actions(stored: np.ndarray, logged: ActionCodec, env: ActionCodec) -> np.ndarray:
    """Bring (n, A) actions to the env's stored form, keeping their values in the env's units."""
    if isinstance(logged, JoinedActions) or isinstance(env, JoinedActions):
        return _convert_parts(stored, logged, env)
    space = logged.env_space
    actions = logged.to_env(logged.from_stored(stored)).astype(float)
    if isinstance(space, spaces.Box) and not isinstance(env.env_space, spaces.Box):
        # The stored form is float32, which leaves whole numbers a rounding error off.
        error = 1e-3 + 1e-6 * np.abs(actions).max()
        actions = np.where(np.abs(actions - actions.round()) < error, actions.round(), actions)
    return encode_actions(env, actions)


def _convert_parts(stored: np.ndarray, logged: ActionCodec, env: ActionCodec) -> np.ndarray:
    if not (
        isinstance(logged, JoinedActions)
        and isinstance(env, JoinedActions)
        and set(logged.keys) == set(env.keys)
    ):
        raise ConfigError(f"Its actions are {logged.env_space}, and the env's {env.env_space}.")
    cuts = np.cumsum([part.size for part in logged.parts])[:-1]
    columns = np.split(stored, cuts, axis=1)
    converted = []
    for key, part in zip(env.keys, env.parts, strict=True):
        place = logged.keys.index(key)
        converted.append(convert_actions(columns[place], logged.parts[place], part))
    return np.hstack(converted)


def assume_earlier_range(shard: Shard, action_space: spaces.Space) -> None:
    """Give a shard that records no action space the range that earlier releases acted in.

    Files of unbounded actions have recorded their space ever since those got a logarithmic scale.
    """
    if not shard.action_space and action_codec(action_space).unbounded.any():
        earlier = with_action_range(action_space, ActionRange(limit=_EARLIER_LIMIT, like=None))
        shard.action_space = space_as_text(earlier)


def needs_converting(shard: Shard, action_space: spaces.Space) -> bool:
    """Return whether the shard was logged in another action space than this one."""
    if not shard.action_space or shard.action_space == space_as_text(action_space):
        return False
    return not same_space(space_from_text(shard.action_space), action_space)


def convert_shard(shard: Shard, action_space: spaces.Space) -> None:
    """Make a loaded shard give its actions as this space stores them. Its file is not changed."""
    if not needs_converting(shard, action_space):
        return
    assert shard.columns is not None
    logged, env = action_codec(space_from_text(shard.action_space)), action_codec(action_space)
    if shard.layout[RL2S][0] != (1 + logged.size,):
        raise ConfigError(f"Its actions do not fit {logged.env_space}, which is given for them.")
    resets = [entry.first_row for entry in shard.entries if entry.start_time == 0]
    acted = np.ones(shard.row_count, bool)
    acted[resets] = False
    rl2s = np.zeros((shard.row_count, 1 + env.size), np.float32)
    rl2s[:, 0] = shard.columns[RL2S][:, 0]
    rl2s[acted, 1:] = convert_actions(shard.columns[RL2S][acted, 1:], logged, env)
    read_file = shard.read

    def read(start: int, stop: int, names: Collection[str]) -> Arrays:
        assert read_file is not None
        rows = read_file(start, stop, names)
        return rows | {RL2S: rl2s[start:stop]} if RL2S in rows else rows

    shard.columns[RL2S], shard.read = rl2s, read
    shard.layout = shard.layout | {RL2S: (rl2s.shape[1:], rl2s.dtype)}
    shard.action_space = space_as_text(action_space)
    shard.checksums.pop(RL2S, None)
