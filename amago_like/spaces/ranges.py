"""Finite bounds for Box actions that have none."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from amago_like.errors import ConfigError, warn
from amago_like.settings import Positive, configurable

__all__ = ["ActionRange"]

_USUAL_LIMIT, _AS_GOOD_AS_INFINITE = 10.0, 1e30


@configurable("spaces")
@dataclass
class ActionRange:
    """Where a policy acts in a Box whose bounds are infinite, or the largest of their dtype.

    The bounds that result are saved with the policy.

    Args:
        limit: An entry with no bounds lies in [-limit, limit]. One with a single bound reaches
            this far past 0, or past that bound if it is further. None is 10, with a warning.
        like: An action space laid out as the env's, whose bounds fill in the missing ones instead.
            An evaluation passes the policy's own.
    """

    limit: Positive | None = None
    like: spaces.Space | None = None


def bounded(space: Any, path: tuple[Any, ...] = ()) -> Any:
    """The action space with finite bounds throughout. It is the same object if it had them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        old = dict(space.items() if isinstance(space, spaces.Dict) else enumerate(space))
        new: dict[Any, Any] = {key: bounded(part, (*path, key)) for key, part in old.items()}
        if all(new[key] is old[key] for key in old):
            return space
        named = isinstance(space, spaces.Dict)
        return spaces.Dict(list(new.items())) if named else spaces.Tuple(new.values())
    if not isinstance(space, spaces.Box) or not np.any(missing := _missing_bounds(space)):
        return space
    settings, (low, high) = ActionRange(), np.array([space.low, space.high], np.float64)
    limit = settings.limit or _USUAL_LIMIT
    ends = -limit + np.minimum(high, 0), limit + np.maximum(low, 0)
    if model := _same_box_in(settings.like, path, space.shape):
        ends = model.low, model.high
    filled = np.where(missing, ends, [low, high])
    if space.dtype.kind != "f":  # type: ignore[union-attr]
        filled = np.array([np.floor(filled[0]), np.ceil(filled[1])])
    filled = filled.clip(*_extremes(space.dtype)).astype(space.dtype)
    box = spaces.Box(filled[0, ...], filled[1, ...], space.shape, space.dtype)  # type: ignore[arg-type]
    if np.any(_missing_bounds(box)):
        raise ConfigError(f"ActionRange.limit ({limit:g}) is too large for {space}.")
    if settings.limit is None and model is None:
        warn(f"Actions in {space} are kept within {box}. ActionRange.limit sets that range.")
    return box


def _extremes(dtype: Any) -> tuple[float, float]:
    if dtype.kind == "b":
        return 0, 1
    limits: Any = (np.finfo if dtype.kind == "f" else np.iinfo)(dtype)
    return float(limits.min), float(limits.max)


def _missing_bounds(box: Any) -> np.ndarray:
    """(2, *shape) marks, for low and high. The whole range of a small integer type is meant."""
    is_small = box.dtype.kind != "f" and box.dtype.itemsize < 4
    far = np.inf if is_small else min(_AS_GOOD_AS_INFINITE, _extremes(box.dtype)[1])
    low, high = np.array([box.low, box.high], np.float64)
    return np.array([~box.bounded_below | (low <= -far), ~box.bounded_above | (high >= far)])


def _same_box_in(like: Any, path: tuple[Any, ...], shape: tuple[int, ...]) -> spaces.Box | None:
    for key in path:
        parts = getattr(like, "spaces", ())
        like = (parts if isinstance(parts, dict) else dict(enumerate(parts))).get(key)
    fits = isinstance(like, spaces.Box) and like.shape == shape
    return like if fits and not _missing_bounds(like).any() else None
