"""Action masks, from the forms in which envs give them to the one that agents read."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from amago_like.errors import ConfigError
from amago_like.spaces.actions import ActionCodec, JoinedActions


class MaskReader:
    """Reads one env's masks: flat, or nested as its actions are. None allows everything.

    A bit of a MultiBinary has two entries (may be 0, may be 1), or one (may be 1). From the first
    2 on, single entries mean what they do to Gymnasium: 0 and 1 fix the bit, and 2 leaves it free.
    """

    def __init__(self, codec: ActionCodec) -> None:
        self._codec, self._fixes_bits = codec, False

    def read(self, mask: Any) -> np.ndarray:
        """Return the mask as (`mask_size`,) bools."""
        try:
            return self._read(self._codec, mask)
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"An action mask does not fit: {error}; {self._codec.env_space} needs "
                f"({self._codec.mask_size},), with 1 for each legal choice."
            ) from error

    def declare(self, space: spaces.Space) -> None:
        """Check the space of the masks, whose largest values tell whether a 2 may come."""
        self.read(_largest(space))

    def _read(self, codec: ActionCodec, mask: Any) -> np.ndarray:
        if mask is None or not codec.mask_size:
            return np.ones(codec.mask_size, bool)
        if isinstance(codec, JoinedActions) and (parts := _by_part(codec, mask)) is not None:
            return np.concatenate(list(map(self._read, codec.parts, parts)))
        flat = _flattened(mask)
        if not (flat >= 0).all():
            raise ValueError(f"it holds {flat.min()}")
        if len(flat) == codec.mask_size:
            return flat != 0
        if len(flat) == _shortest(codec) and isinstance(codec, JoinedActions):
            cuts = np.cumsum(list(map(_shortest, codec.parts)))[:-1]
            return np.concatenate(list(map(self._read, codec.parts, np.split(flat, cuts))))
        if len(flat) == _shortest(codec):  # one entry for each bit
            self._fixes_bits |= bool((flat == 2).any())
            return np.stack([(flat != 1) | (not self._fixes_bits), flat != 0], 1).reshape(-1)
        raise ValueError(f"it has {len(flat)} entries")


def _by_part(codec: JoinedActions, mask: Any) -> list[Any] | None:
    """Split a nested mask by the parts of the action. Return None if the mask is flat."""
    if isinstance(mask, Mapping):
        if unknown := [key for key in mask if key not in codec.keys]:
            raise ValueError(f"it has the key {unknown[0]!r}")
        return [mask.get(key) for key in codec.keys]
    nested = len(mask) == len(codec.parts) and not any(map(np.isscalar, mask))
    return list(mask) if nested else None


def _flattened(mask: Any) -> np.ndarray:
    if isinstance(mask, Mapping):
        raise ValueError("it is a dict, where the actions are not")
    is_list = isinstance(mask, list | tuple) or getattr(mask, "dtype", None) == np.dtype(object)
    if is_list and not all(map(np.isscalar, mask)):
        return np.concatenate(list(map(_flattened, mask)))
    return np.asarray(mask, np.float64).reshape(-1)


def _shortest(codec: ActionCodec) -> int:
    """Return the length of a flat mask that has one entry for each bit."""
    if isinstance(codec, JoinedActions):
        return sum(map(_shortest, codec.parts))
    return min(codec.size, codec.mask_size)


def _largest(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _largest(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_largest, space))
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec - 1
    return space.high if isinstance(space, spaces.Box) else np.ones(space.shape or ())


def row_of(batch: Any, row: int) -> Any:
    """Return one env's share of a vector env's observation, or of an entry in its `info`."""
    if isinstance(batch, Mapping):  # "_key" marks the envs that gave a value for "key"
        given = (key for key in batch if not str(key).startswith("_"))
        return {k: row_of(batch[k], row) for k in given if _has(batch, k, row)}
    return tuple(row_of(part, row) for part in batch) if isinstance(batch, tuple) else batch[row]


def _has(batch: Mapping[Any, Any], key: Any, row: int) -> bool:
    return f"_{key}" not in batch or bool(batch[f"_{key}"][row])
