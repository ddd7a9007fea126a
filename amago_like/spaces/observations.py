"""An observation of any supported space as a flat dictionary of arrays."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from amago_like.errors import ConfigError, EnvError
from amago_like.spaces.text import Tokens, holds_text, tokenize

Arrays = dict[str, np.ndarray]
_Path = tuple[str | int, ...]
_MOST_CATEGORIES = 10_000_000
_FLOAT32_SQUARED = float(np.finfo(np.float32).max) ** 2
_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def _leaves(space: spaces.Space, path: _Path = ()) -> Iterator[tuple[_Path, spaces.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, child in children:
            yield from _leaves(child, (*path, key))
    elif isinstance(space, _ARRAY_SPACES):
        yield path, space
    elif holds_text(space):
        yield path, Tokens()
    else:
        place = f" at '{_key(path)}'" if path else ""
        raise ConfigError(
            f"The observation space {type(space).__name__}{place} is not supported. Use Box, "
            "Discrete, MultiDiscrete, MultiBinary, Text, or a Dict or Tuple of them."
        )


def _key(path: _Path) -> str:
    return "/".join(map(str, path)) or "observation"


class ObservationCodec:
    """Flattens nested observations; each leaf keeps the shape and dtype of its space.

    Nested keys are joined with "/". A space that is not nested gets the key "observation".
    A value that its leaf's dtype cannot hold is refused, unless `lossy` is set.
    """

    def __init__(self, env_space: spaces.Space, lossy: bool = False) -> None:
        leaves = list(_leaves(env_space))
        self.env_space, self._lossy = env_space, lossy
        self.space = spaces.Dict({_key(path): leaf for path, leaf in leaves})
        if not leaves or len(self.space) != len(leaves):
            raise ConfigError(f"The observation space {env_space} has no keys, or two that clash.")
        self._fields = [(_key(path), path, leaf.shape or (), leaf.dtype) for path, leaf in leaves]
        self._floats = [k for k, leaf in self.space.items() if np.dtype(leaf.dtype).kind == "f"]
        self._categories = [
            (key, *category_bounds(leaf))
            for key, leaf in self.space.items()
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
        ]

    def empty(self, *leading: int) -> Arrays:
        return {
            key: np.zeros((*leading, *(leaf.shape or ())), leaf.dtype)
            for key, leaf in self.space.items()
        }

    def write(self, observation: Any, target: Arrays, rows: int | slice) -> None:
        """Copy one observation into a row of `target`, or a batch of them into a slice."""
        leading = (rows.stop - rows.start,) if isinstance(rows, slice) else ()
        for key, path, shape, dtype in self._fields:
            try:
                value = observation
                for part in path:
                    value = value[part]
                array = np.asarray(value)
                if array.dtype.kind == "U" and isinstance(self.space[key], Tokens):
                    array = np.stack([tokenize(text) for text in array.reshape(-1).tolist()])
                if array.shape != leading + shape:
                    array = _with_unit_axes(array, leading + shape)
                target[key][rows] = array if array.dtype is dtype else self.cast(key, array)
            except (LookupError, OverflowError, TypeError, ValueError) as error:
                raise EnvError(
                    f"The observation '{key}' does not fit its space {self.space[key]}: {error!r}"
                ) from error

    def cast(self, key: str, array: np.ndarray) -> np.ndarray:
        """Return an array in its leaf's dtype. A float may be rounded, but must not overflow."""
        dtype: Any = self.space.spaces[key].dtype
        if self._lossy or _surely_fits(array, dtype):
            return array
        with np.errstate(over="ignore", invalid="ignore"):
            stored = array.astype(dtype)
        changed = stored != array
        if dtype.kind == "f":  # an infinity that the env gave is `find_invalid`'s to report
            changed &= np.isinf(stored)
        if np.count_nonzero(changed):
            raise EnvError(
                f"The observation '{key}' has the value {array[changed][0]!s}, which {dtype} "
                "cannot hold. Give its space another dtype, or round and clip it first. In "
                "training, AMAGOEnv.lossy_casts = True stores it as NumPy casts it."
            )
        return stored

    def encode(self, observation: Any, batch_size: int | None = None) -> Arrays:
        """Return new (N, ...) arrays from one observation, or from a batch of `batch_size`."""
        arrays = self.empty(batch_size or 1)
        self.write(observation, arrays, 0 if batch_size is None else slice(0, batch_size))
        return arrays

    def nest(self, arrays: Arrays) -> Any:
        """Undo the flattening. Text stays as its word ids."""

        def build(space: spaces.Space, path: _Path) -> Any:
            if isinstance(space, spaces.Dict):
                return {key: build(child, (*path, key)) for key, child in space.items()}
            if isinstance(space, spaces.Tuple):
                return tuple(build(child, (*path, index)) for index, child in enumerate(space))
            return arrays[_key(path)]

        return build(self.env_space, ())

    def find_invalid(self, arrays: Arrays) -> tuple[int, str] | None:
        """Return the first row that is not finite or is out of range, and its problem."""
        for key in self._floats:
            finite = np.isfinite(arrays[key])
            if not finite.all():
                return int(np.argwhere(~finite)[0, 0]), f"a NaN or infinite observation '{key}'"
        for key, first, stop in self._categories:
            outside = (arrays[key] < first) | (arrays[key] >= stop)
            if outside.any():
                problem = f"an observation '{key}' outside {self.space[key]}"
                return int(np.argwhere(outside)[0, 0]), problem
        return None


def as_the_env_gave(observation: Any, own_keys: Sequence[str] | None) -> Any:
    """Leave out of a nested observation what the library has added, such as a mask of actions.

    Args:
        own_keys: None if nothing was added. Otherwise the keys of the env's own Dict; or none, if
            it has no Dict and its observation stands under "observation".
    """
    if own_keys is None:
        return observation
    return {key: observation[key] for key in own_keys} if own_keys else observation["observation"]


class BoxBounds:
    """The loosest bounds of each Box among some flat spaces, where they rule any value out."""

    def __init__(self, flat_spaces: Sequence[spaces.Dict]) -> None:
        self._bounds = {}
        for key, leaf in flat_spaces[0].items():
            if isinstance(leaf, spaces.Box) and leaf.dtype != bool:
                boxes: list[Any] = [space[key] for space in flat_spaces]
                low = functools.reduce(np.minimum, (box.low for box in boxes))
                high = functools.reduce(np.maximum, (box.high for box in boxes))
                limits: Any = (np.finfo if low.dtype.kind == "f" else np.iinfo)(low.dtype)
                if (low > limits.min).any() or (high < limits.max).any():
                    self._bounds[key] = low, high

    def find_outside(self, arrays: Arrays) -> tuple[int, str] | None:
        """Return the first row of (N, ...) arrays with a value out of bounds, and its problem."""
        for key, (low, high) in self._bounds.items():
            if np.count_nonzero(outside := (arrays[key] < low) | (arrays[key] > high)):
                row, *entry = np.argwhere(outside)[0].tolist()
                value, least, most = (
                    array[tuple(entry)] for array in (arrays[key][row], low, high)
                )
                name = f"'{key}'{entry or ''}"
                return row, f"{value!s} in {name}, outside its space's [{least!s}, {most!s}]"
        return None


def category_bounds(space: spaces.Discrete | spaces.MultiDiscrete) -> tuple[np.ndarray, np.ndarray]:
    """Return the first value, and one past the last, of each entry."""
    first = np.asarray(space.start, np.int64)
    return first, first + (space.n if isinstance(space, spaces.Discrete) else space.nvec)


def count_categories(space: spaces.Discrete | spaces.MultiDiscrete) -> int:
    """Count the values of all entries, for a network that has weights for each of them."""
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    total = sum(np.ravel(counts).tolist())
    if total > _MOST_CATEGORIES:
        raise ConfigError(
            f"The observation {space} has {total:,} categories, and the limit is "
            f"{_MOST_CATEGORIES:,}. Give it as a Box if it is an amount, or split it into its "
            "parts with a MultiDiscrete."
        )
    return total


def _surely_fits(array: np.ndarray, dtype: np.dtype) -> bool:
    """Test a cast quickly, since many envs give float64 or integers for float32 at every step."""
    if dtype.kind != "f" or dtype.itemsize < 4 or array.dtype.kind not in "biuf":
        return np.can_cast(array.dtype, dtype)
    return array.dtype.char not in "dg" or np.vdot(array, array) < _FLOAT32_SQUARED


def _with_unit_axes(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Add or drop axes of length 1. Any other reshape would scramble the data silently."""
    if array.squeeze().shape != tuple(size for size in shape if size != 1):
        raise ValueError(f"its shape is {array.shape}, not {shape}")
    return array.reshape(shape)
