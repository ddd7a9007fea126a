"""How the policy's [-1, 1] covers Box actions whose bounds are missing."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from amago_like.errors import ConfigError
from amago_like.settings import Positive, configurable

__all__ = ["ActionRange"]

_AS_GOOD_AS_INFINITE = 1e30

# Stored trajectories and policies rely on the logarithmic scale, so these numbers may never change.
_POWER, _EDGE = 4, 0.999
_UNIT_WITH_ONE_BOUND, _UNIT_WITH_NO_BOUND = 2.0, 1.5
_LEAST_GROWTH = ((1 - _EDGE) / (1 + _EDGE)) ** _POWER

# The share of a policy's usual noise that suits the logarithmic scale. It keeps random play to
# amounts of about 10, and larger ones are played only as the policy itself moves towards them.
UNBOUNDED_NOISE_SCALE = 0.25


@configurable("spaces")
@dataclass
class ActionRange:
    """Where a policy acts in a Box whose bounds are infinite, or the largest of their dtype.

    The bounds that result are saved with the policy.

    Args:
        limit: None lets the policy reach any amount, on a logarithmic scale. With a number the
            scale is linear: an entry with no bounds lies in [-limit, limit], and one with a single
            bound reaches this far past 0, or past that bound if it is further.
        like: An action space laid out as the env's, whose bounds, finite or not, fill in the
            missing ones instead. An evaluation passes the policy's own.
    """

    limit: Positive | None = None
    like: spaces.Space | None = None


class UnboundedBox(spaces.Box):
    """A Box that is meant to keep its infinite bounds, so `ActionRange` leaves it alone.

    Args:
        ends: The (2, *shape) lower and upper bounds. They may be infinite in any dtype.
    """

    def __init__(self, ends: np.ndarray, dtype: Any) -> None:
        dtype = np.dtype(dtype)
        held = ends.astype(dtype) if dtype.kind == "f" else _as_integers(ends, dtype)
        super().__init__(held[0, ...], held[1, ...], ends.shape[1:], dtype)
        self.bounded_below = np.isfinite(ends[0, ...])
        self.bounded_above = np.isfinite(ends[1, ...])


class PolicyBox(spaces.Box):
    """The [-1, 1] that an agent sees in place of a Box with infinite bounds.

    Attributes:
        open_ends: (2, n) marks of the entries that have no lower bound, and no upper one.
    """

    def __init__(self, open_ends: np.ndarray) -> None:
        super().__init__(-1, 1, open_ends.shape[1:], np.float32)
        self.open_ends = open_ends


class LogScale(NamedTuple):
    """A monotonic map from [-1, 1] to amounts of up to 1e13, for each entry of a flat Box.

    An action u stands for `origin + up * g - down / g`, where log g is 8 atanh(0.999 u). With no
    bounds that is a sinh, which is linear around 0. With one, the distance from it is exponential.
    """

    origin: Any
    up: Any
    down: Any

    @classmethod
    def of(cls, low: np.ndarray, high: np.ndarray) -> "LogScale":
        """Return the scale for these bounds. The caller ignores it where both are finite."""
        has_low, has_high = np.isfinite(low), np.isfinite(high)
        bound = np.select([has_low, has_high], [low, high], 0.0)
        # The middle of the scale lies just past 0, or just past a bound that excludes 0.
        up = np.where(has_low, _UNIT_WITH_ONE_BOUND + np.maximum(-bound, 0), 0)
        down = np.where(has_high & ~has_low, _UNIT_WITH_ONE_BOUND + np.maximum(bound, 0), 0)
        free = _UNIT_WITH_NO_BOUND * ~(has_low | has_high)
        return cls(bound - (up - down) * _LEAST_GROWTH, up + free, down + free)

    def amounts(self, actions: Any) -> Any:
        """Convert float64 actions in [-1, 1]. They and the scale are all arrays, or all tensors."""
        growth = ((1 + _EDGE * actions) / (1 - _EDGE * actions)) ** _POWER
        return self.origin + self.up * growth - self.down / growth

    def actions(self, amounts: np.ndarray) -> np.ndarray:
        """Undo `amounts`. An amount that is out of reach gives a value just outside [-1, 1]."""
        offset, unit = amounts - self.origin, np.maximum(self.up, self.down)
        side = np.sign(self.up - self.down)
        distance = np.maximum(side * offset / unit, _LEAST_GROWTH)
        log_growth = np.where(side == 0, np.arcsinh(offset / (2 * unit)), side * np.log(distance))
        return np.tanh(log_growth / (2 * _POWER)) / _EDGE


def with_action_range(
    space: Any, settings: ActionRange | None = None, path: tuple[Any, ...] = ()
) -> Any:
    """Apply these settings, or else gin's, to a space. One with all its bounds is not changed."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        old = dict(space.items() if isinstance(space, spaces.Dict) else enumerate(space))
        new: dict[Any, Any] = {
            key: with_action_range(part, settings, (*path, key)) for key, part in old.items()
        }
        if all(new[key] is old[key] for key in old):
            return space
        named = isinstance(space, spaces.Dict)
        return spaces.Dict(list(new.items())) if named else spaces.Tuple(new.values())
    if not isinstance(space, spaces.Box) or (isinstance(space, UnboundedBox) and not settings):
        return space
    ends = ends_of(space)
    missing = np.isinf(ends)
    if not missing.any():
        return space
    settings = settings or ActionRange()
    model = _same_box_in(settings.like, path, space.shape)
    if model is not None:
        ends = np.where(missing, ends_of(model), ends)
    elif settings.limit is not None:
        limited = np.minimum(ends[1], 0) - settings.limit, np.maximum(ends[0], 0) + settings.limit
        ends = np.where(missing, limited, ends)
    dtype = np.dtype(space.dtype)
    if dtype.kind != "f":
        ends = np.array([np.floor(ends[0]), np.ceil(ends[1])])
    if np.isinf(ends).any():
        return UnboundedBox(ends, dtype)
    filled = ends.clip(*extremes(dtype)).astype(dtype)
    box = spaces.Box(filled[0, ...], filled[1, ...], space.shape, dtype)  # type: ignore[arg-type]
    if np.isinf(ends_of(box)).any():
        raise ConfigError(f"The ActionRange is too large for {space}. Leave its limit as None.")
    return box


def ends_of(box: spaces.Box) -> np.ndarray:
    """Return the (2, *shape) lower and upper bounds as float64, with infinity for missing ones."""
    dtype = np.dtype(box.dtype)
    # The whole range of a small integer type is meant.
    is_small = dtype.kind != "f" and dtype.itemsize < 4
    far = np.inf if is_small else min(_AS_GOOD_AS_INFINITE, extremes(dtype)[1])
    low, high = np.array([box.low, box.high], np.float64)
    low = np.where(box.bounded_below & (low > -far), low, -np.inf)
    high = np.where(box.bounded_above & (high < far), high, np.inf)
    return np.array([low, high])


def extremes(dtype: np.dtype) -> tuple[float, float]:
    """Return the least and the greatest float64 that can be cast to this dtype."""
    if dtype.kind == "b":
        return 0, 1
    limits: Any = (np.finfo if dtype.kind == "f" else np.iinfo)(dtype)
    greatest = float(limits.max)
    if greatest > limits.max:  # it was rounded up, as that of a 64-bit integer is
        greatest = float(np.nextafter(greatest, 0))
    return float(limits.min), greatest


def _as_integers(ends: np.ndarray, dtype: np.dtype) -> np.ndarray:
    held = ends.clip(*extremes(dtype)).astype(dtype)
    held[ends == np.inf] = np.iinfo(dtype).max
    return held


def _same_box_in(like: Any, path: tuple[Any, ...], shape: tuple[int, ...]) -> spaces.Box | None:
    for key in path:
        parts = getattr(like, "spaces", ())
        like = (parts if isinstance(parts, dict) else dict(enumerate(parts))).get(key)
    return like if isinstance(like, spaces.Box) and like.shape == shape else None
