"""Which distribution an action space needs, and the one for Dict and Tuple actions."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributions as D
from gymnasium import spaces
from torch import Tensor

from amago_like.nets.layers.activations import LogDict
from amago_like.nets.policy_dists.base import PolicyOutput
from amago_like.nets.policy_dists.continuous import TanhGaussian
from amago_like.nets.policy_dists.discrete import Multibinary, MultiDiscrete
from amago_like.spaces import action_codec


def forced_dist_type(space: spaces.Space, sum_bits: bool = False) -> dict[str, Any]:
    """Arguments for an actor head. For Discrete and Box, the choice is left to its settings."""
    if isinstance(space, spaces.Discrete | spaces.Box):
        return {}
    return {"continuous_dist_type": _dist_type(space, sum_bits)}


def _dist_type(space: spaces.Space, sum_bits: bool) -> Callable[[int], PolicyOutput]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return functools.partial(Joint, space=space)
    if isinstance(space, spaces.Box):
        return TanhGaussian
    if isinstance(space, spaces.MultiBinary):
        return functools.partial(Multibinary, sum_bits=True) if sum_bits else Multibinary
    return functools.partial(MultiDiscrete, counts=action_codec(space).counts.tolist())  # type: ignore[attr-defined]


class _Parts(D.Distribution):
    def __init__(self, parts: list[D.Distribution]) -> None:
        self.parts = parts
        super().__init__(validate_args=False)


class Joint(PolicyOutput):
    """An independent distribution for each part of the action."""

    is_discrete, actions_differentiable = False, True

    def __init__(self, d_action: int, space: spaces.Dict | spaces.Tuple) -> None:
        super().__init__(d_action)
        parts = action_codec(space).parts  # type: ignore[attr-defined]
        codecs = [codec for codec in parts if codec.size]  # an empty Box leaves nothing to choose
        self._families = [_dist_type(codec.space, sum_bits=True)(codec.size) for codec in codecs]
        for family, codec in zip(self._families, codecs, strict=True):
            family.adapt_to(codec.space)
        self._mask_sizes = [codec.mask_size for codec in codecs]

    @property
    def input_dimension(self) -> int:
        return sum(family.input_dimension for family in self._families)

    def _pairs(self, dist: D.Distribution, *more: Iterable[object]) -> Iterator[tuple[Any, ...]]:
        assert isinstance(dist, _Parts)
        return zip(self._families, dist.parts, *more, strict=True)

    def masked(self, vec: Tensor, legal: Tensor) -> Tensor:
        outputs = vec.split([family.input_dimension for family in self._families], -1)
        parts = zip(self._families, outputs, legal.split(self._mask_sizes, -1), strict=True)
        return torch.cat([f.masked(own, m) if m.shape[-1] else own for f, own, m in parts], -1)

    def forward(self, vec: Tensor, log_dict: LogDict = None) -> D.Distribution:
        outputs = vec.split([family.input_dimension for family in self._families], -1)
        return _Parts([family(own) for family, own in zip(self._families, outputs, strict=True)])

    def sample(self, dist: D.Distribution, count: int) -> Tensor:
        return torch.cat([family.sample(part, count) for family, part in self._pairs(dist)], -1)

    def choose(self, dist: D.Distribution, sample: bool) -> Tensor:
        chosen = [family.choose(part, sample).float() for family, part in self._pairs(dist)]
        return torch.cat(chosen, -1)

    def wide_start(self) -> Tensor:
        return torch.cat([family.wide_start() for family in self._families])

    def stored(self, chosen: Tensor) -> Tensor:
        columns = chosen.split([family.chosen_width for family in self._families], -1)
        pairs = zip(self._families, columns, strict=True)
        return torch.cat([family.stored(own) for family, own in pairs], -1)

    @property
    def chosen_width(self) -> int:
        return sum(family.chosen_width for family in self._families)

    def log_prob(self, dist: D.Distribution, actions: Tensor) -> Tensor:
        columns = actions.split([family.d_action for family in self._families], -1)
        return _total([f.log_prob(part, own) for f, part, own in self._pairs(dist, columns)])

    def entropy(self, dist: D.Distribution) -> Tensor:
        return _total([family.entropy(part) for family, part in self._pairs(dist)])

    def kl(self, dist: D.Distribution, other: D.Distribution) -> Tensor:
        assert isinstance(other, _Parts)
        return _total([f.kl(ours, theirs) for f, ours, theirs in self._pairs(dist, other.parts)])


def _total(terms: list[Tensor]) -> Tensor:
    return torch.stack(terms).sum(0)
