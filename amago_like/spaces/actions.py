"""Actions in their three forms.

| Space | Policy form (N, `width`) | Stored form (N, `size`), float32 |
|---|---|---|
| Discrete | index from 0 | one-hot |
| MultiDiscrete | an index from 0 for each part | the parts' one-hots, joined |
| MultiBinary | 0 or 1 | the same |
| Box | flat, scaled to [-1, 1]; logarithmically where a bound is infinite | the same |
| Dict, Tuple | the parts' forms joined, as float32 | the parts' forms joined |

The third form is what the env's `step` takes.

A mask is (N, `mask_size`): an entry for each choice of each discrete part, so two for a bit.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces

from amago_like.errors import ConfigError
from amago_like.spaces.ranges import (
    UNBOUNDED_NOISE_SCALE,
    LogScale,
    PolicyBox,
    UnboundedBox,
    ends_of,
    extremes,
    with_action_range,
)

# The observation key that marks legal discrete actions.
ACTION_MASK = "action_mask"
_MOST_CHOICES = 100_000  # each timestep stores a number for each of them
_REACH_FROM_THE_POLICY = 0.5  # wider steps give costs so large that they drown out the others
_LARGEST = float(np.finfo(np.float32).max)


class ActionCodec(ABC):
    dtype: type[np.generic] = np.int64
    mask_size = 0

    def __init__(self, env_space: Any, width: int, size: int) -> None:
        self.env_space = env_space
        self.space = env_space  # the space as the agent sees it
        self.width = width
        self.size = size
        self.open_ends = np.zeros((2, size), bool)  # stored entries with no lower, no upper bound

    @property
    def unbounded(self) -> np.ndarray:
        """Mark the stored entries that are on a logarithmic scale."""
        return self.open_ends[0] | self.open_ends[1]

    @abstractmethod
    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """Convert actions in policy form to a new array of (N, *the env's action shape)."""

    def to_env_list(self, actions: np.ndarray) -> list[Any]:
        """Convert actions in policy form to a list with one action for each env."""
        return list(self.to_env(actions))

    def to_stored(self, actions: np.ndarray) -> np.ndarray:
        return actions.astype(np.float32)

    def accepts(self, action: Any) -> bool:
        """Return whether this is one action in the env's form."""
        return self.env_space.contains(action)

    def is_masked_in(self, obs_space: spaces.Dict) -> bool:
        """Return whether the observations have a flat mask with an entry for each choice."""
        shape = obs_space[ACTION_MASK].shape if ACTION_MASK in obs_space.spaces else None
        return self.mask_size > 0 and shape == (self.mask_size,)

    def make_legal(
        self, actions: np.ndarray, mask: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Replace each action that `mask` forbids by a uniformly drawn legal one."""
        return actions

    def from_stored(self, stored: np.ndarray) -> np.ndarray:
        return stored.astype(self.dtype)

    @abstractmethod
    def from_env(self, actions: np.ndarray) -> np.ndarray:
        """Convert (N, *the env's action shape) actions to policy form."""

    @abstractmethod
    def perturb(self, actions: np.ndarray, eps: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Add exploration noise of strength `eps` (N,) to actions in policy form."""

    def draw(self, actions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return random actions to play in place of these, in policy form."""
        return self.perturb(np.zeros_like(actions), np.ones(len(actions)), rng)


class _Choices(ActionCodec):
    """Each entry is one of `counts` choices; exploring replaces the whole action."""

    def __init__(self, env_space: Any, counts: np.ndarray, size: int) -> None:
        super().__init__(env_space, len(counts), size)
        self.counts, self.mask_size = counts, int(counts.sum())
        self._start = np.reshape(getattr(env_space, "start", 0), -1)

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        shifted = (actions + self._start).astype(self.env_space.dtype)
        return shifted.reshape(len(actions), *self.env_space.shape)

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        return np.asarray(actions, np.int64).reshape(-1, self.width) - self._start

    def perturb(self, actions: np.ndarray, eps: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        draws = rng.random((len(actions), 1 + self.width))
        uniform = (draws[:, 1:] * self.counts).astype(np.int64)
        return np.where(draws[:, :1] < eps[:, None], uniform, actions)


class _Bits(_Choices):
    def make_legal(
        self, actions: np.ndarray, mask: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        return np.where(mask[:, 1::2] == 0, 0, np.where(mask[:, ::2] == 0, 1, actions))


class _OneHots(_Choices):
    def __init__(self, env_space: Any, counts: np.ndarray) -> None:
        size = sum(counts.tolist())
        if size > _MOST_CHOICES:
            raise ConfigError(
                f"The action space {env_space} has {size:,} choices, and the limit is "
                f"{_MOST_CHOICES:,}. Use a Box if the action is an amount, or split it into its "
                "parts with a MultiDiscrete."
            )
        super().__init__(env_space, counts, size)
        self._offsets = np.cumsum(counts) - counts

    def to_env_list(self, actions: np.ndarray) -> list[Any]:
        for_env = self.to_env(actions)
        return for_env.tolist() if isinstance(self.env_space, spaces.Discrete) else list(for_env)

    def to_stored(self, actions: np.ndarray) -> np.ndarray:
        stored = np.zeros((len(actions), self.size), np.float32)
        stored[np.arange(len(actions))[:, None], actions + self._offsets] = 1
        return stored

    def make_legal(
        self, actions: np.ndarray, mask: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        return self.from_stored(
            (mask != 0) * (1 + self.to_stored(actions) + rng.random(mask.shape))
        )

    def from_stored(self, stored: np.ndarray) -> np.ndarray:
        parts = np.split(stored, self._offsets[1:], axis=-1)
        return np.stack([part.argmax(-1) for part in parts], axis=-1)


class _Box(ActionCodec):
    dtype = np.float32

    def __init__(self, env_space: spaces.Box) -> None:
        size = env_space.low.size
        super().__init__(env_space, size, size)
        if isinstance(env_space, PolicyBox):
            self.open_ends = env_space.open_ends
        else:
            self.space = spaces.Box(-1, 1, (size,), np.float32)
        self.low = env_space.low.astype(np.float64).reshape(-1)
        self.high = env_space.high.astype(np.float64).reshape(-1)

    def _amounts(self, actions: np.ndarray) -> np.ndarray:
        return self.low + (actions + 1.0) / 2 * (self.high - self.low)

    def _actions(self, amounts: np.ndarray) -> np.ndarray:
        span = np.maximum(self.high - self.low, np.finfo(np.float64).tiny)
        return 2 * (amounts - self.low) / span - 1

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        scaled = self._amounts(actions)
        if self.env_space.dtype.kind != "f":
            scaled = scaled.round()
        inside = np.minimum(np.maximum(scaled, self.low), self.high)
        return inside.astype(self.env_space.dtype).reshape(len(actions), *self.env_space.shape)

    def accepts(self, action: Any) -> bool:
        """Accept finite numbers of any type. They are clipped to the bounds later."""
        values = np.asarray(action)
        fits = values.size == self.width and values.dtype.kind in "iuf"
        return fits and bool(np.isfinite(values).all())

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        amounts = np.asarray(actions)
        # An empty Box has no entries to count its rows by.
        rows = -1 if self.width else math.prod(amounts.shape[: -len(self.env_space.shape)])
        scaled = self._actions(amounts.reshape(rows, self.width))
        return scaled.clip(-1, 1).astype(np.float32)

    def perturb(self, actions: np.ndarray, eps: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        noisy = actions + eps[:, None] * rng.standard_normal(actions.shape)
        return noisy.clip(-1, 1).astype(np.float32)


class UnboundedActions(_Box):
    """A Box whose entries are on a logarithmic scale wherever a bound is infinite.

    Attributes:
        low, high: The bounds, or the extremes of the dtype in place of infinite ones.
    """

    def __init__(self, env_space: UnboundedBox) -> None:
        super().__init__(env_space)
        ends = ends_of(env_space).reshape(2, -1)
        self.open_ends, self.scale = np.isinf(ends), LogScale.of(*ends)
        self.space = PolicyBox(self.open_ends)
        least, greatest = extremes(np.dtype(env_space.dtype))
        self.low, self.high = ends.clip(max(least, -_LARGEST), min(greatest, _LARGEST))

    def _amounts(self, actions: np.ndarray) -> np.ndarray:
        inside = actions.astype(np.float64).clip(-1, 1)
        return np.where(self.unbounded, self.scale.amounts(inside), super()._amounts(inside))

    def _actions(self, amounts: np.ndarray) -> np.ndarray:
        return np.where(self.unbounded, self.scale.actions(amounts), super()._actions(amounts))

    def _moved(self, actions: np.ndarray, noise: np.ndarray, reach: np.ndarray) -> np.ndarray:
        """Add noise. It multiplies an unbounded amount, by at most 7 where `reach` is 1."""
        step = np.tanh(UNBOUNDED_NOISE_SCALE * reach * noise.clip(-1, 1))
        multiplied = (actions + step) / (1 + actions * step)  # the tanh of the sum of their atanh
        noisy = np.where(self.unbounded, multiplied, actions + noise)
        return noisy.clip(-1, 1).astype(np.float32)

    def perturb(self, actions: np.ndarray, eps: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        noise = eps[:, None] * rng.standard_normal(actions.shape)
        return self._moved(actions, noise, np.array(_REACH_FROM_THE_POLICY))

    def draw(self, actions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw everyday amounts half of the time, and otherwise ones near the policy's own."""
        follows = self.unbounded & (rng.random((len(actions), 1)) < 0.5)
        centres, reach = np.where(follows, actions, 0), np.where(follows, _REACH_FROM_THE_POLICY, 1)
        return self._moved(centres, rng.standard_normal(actions.shape), reach)


class JoinedActions(ActionCodec):
    """A Dict or Tuple of action spaces, in the space's own order."""

    dtype = np.float32

    def __init__(self, env_space: spaces.Dict | spaces.Tuple) -> None:
        named = isinstance(env_space, spaces.Dict)
        self.keys: list[Any] = list(env_space if named else range(len(env_space)))
        self.parts = [action_codec(env_space[key]) for key in self.keys]
        if not self.parts:
            raise ConfigError(
                f"The action space {env_space} is empty. For a choice with no parameters, use a "
                "Box of the shape (0,)."
            )
        widths, sizes = np.cumsum([(part.width, part.size) for part in self.parts], axis=0).T
        super().__init__(env_space, int(widths[-1]), int(sizes[-1]))
        self._width_cuts, self._size_cuts = widths[:-1], sizes[:-1]
        self.mask_size = sum(part.mask_size for part in self.parts)
        self.open_ends = np.hstack([part.open_ends for part in self.parts])
        seen = [part.space for part in self.parts]
        pairs = list(zip(self.keys, seen, strict=True))
        self.space = spaces.Dict(pairs) if named else spaces.Tuple(seen)

    def make_legal(
        self, actions: np.ndarray, mask: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        masks = np.split(mask, np.cumsum([part.mask_size for part in self.parts])[:-1], axis=-1)
        pairs = zip(self._split(actions), masks, strict=True)
        return self._join(part.make_legal(own, legal, rng) for (part, own), legal in pairs)

    def accepts(self, action: Any) -> bool:
        try:
            return all(p.accepts(action[k]) for k, p in zip(self.keys, self.parts, strict=True))
        except (LookupError, TypeError):
            return False

    def _split(self, actions: np.ndarray) -> list[tuple[ActionCodec, np.ndarray]]:
        columns = zip(self.parts, np.split(actions, self._width_cuts, axis=-1), strict=True)
        return [(part, own.astype(part.dtype)) for part, own in columns]

    def _nest(self, values: Iterable[Any]) -> Any:
        if isinstance(self.env_space, spaces.Dict):
            return dict(zip(self.keys, values, strict=True))
        return tuple(values)

    def _join(self, columns: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate(list(columns), axis=-1, dtype=np.float32)

    def to_env(self, actions: np.ndarray) -> Any:
        return self._nest(part.to_env(own) for part, own in self._split(actions))

    def to_env_list(self, actions: np.ndarray) -> list[Any]:
        by_part = (part.to_env_list(own) for part, own in self._split(actions))
        return [self._nest(values) for values in zip(*by_part, strict=True)]

    def to_stored(self, actions: np.ndarray) -> np.ndarray:
        return self._join(part.to_stored(own) for part, own in self._split(actions))

    def from_stored(self, stored: np.ndarray) -> np.ndarray:
        columns = zip(self.parts, np.split(stored, self._size_cuts, axis=-1), strict=True)
        return self._join(part.from_stored(own) for part, own in columns)

    def from_env(self, actions: Any) -> np.ndarray:
        pairs = zip(self.keys, self.parts, strict=True)
        return self._join(part.from_env(actions[key]) for key, part in pairs)

    def perturb(self, actions: np.ndarray, eps: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self._join(part.perturb(own, eps, rng) for part, own in self._split(actions))

    def draw(self, actions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self._join(part.draw(own, rng) for part, own in self._split(actions))


def action_codec(space: spaces.Space) -> ActionCodec:
    """Return the codec of an action space, with `ActionRange` applied to any missing bounds."""
    space = with_action_range(space)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return JoinedActions(space)
    if isinstance(space, spaces.Discrete):
        return _OneHots(space, np.array([space.n], np.int64))
    if isinstance(space, spaces.MultiDiscrete):
        return _OneHots(space, space.nvec.astype(np.int64).reshape(-1))
    if isinstance(space, spaces.MultiBinary):
        bits = int(np.prod(space.shape))
        return _Bits(space, np.full(bits, 2), bits)
    if isinstance(space, UnboundedBox):
        return UnboundedActions(space)
    if isinstance(space, spaces.Box):
        return _Box(space)
    raise ConfigError(
        f"The action space {type(space).__name__} is not supported. "
        "Use Discrete, MultiDiscrete, MultiBinary, Box, or a Dict or Tuple of them."
    )
