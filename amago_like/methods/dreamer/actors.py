"""Dreamer's action distributions. Actions are (..., A) in stored form.

Their methods take the actor's (..., `width`) outputs, and `legal`: a (..., `mask_size`) mask or
None. `choose` returns a sample, or else the mode.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from amago_like.methods.dreamer.layers import UNIMIX, draw_one_hot, unimix
from amago_like.nets.policy_dists.base import MASKED_LOGIT, pick
from amago_like.spaces.actions import ActionCodec, JoinedActions, action_codec
from amago_like.spaces.ranges import UNBOUNDED_NOISE_SCALE


class Categoricals:
    """One categorical for each part of a Discrete or MultiDiscrete."""

    def __init__(self, counts: list[int]) -> None:
        self._counts, self.width = counts, sum(counts)

    def _parts(self, outputs: Tensor, legal: Tensor | None) -> list[Tensor]:
        parts = outputs.split(self._counts, -1)
        if legal is None:
            return [unimix(part) for part in parts]
        return list(map(_unimix_of_legal, parts, legal.split(self._counts, -1)))

    def choose(self, outputs: Tensor, legal: Tensor | None = None, sample: bool = True) -> Tensor:
        parts = self._parts(outputs, legal)
        if sample and legal is None:
            return torch.cat([draw_one_hot(part) for part in parts], -1)
        # That cumulative sum can round to below 1, which would give an illegal action a chance.
        return torch.cat([torch.zeros_like(p).scatter_(-1, pick(p, sample), 1) for p in parts], -1)

    def log_prob_and_entropy(
        self, outputs: Tensor, actions: Tensor, legal: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        probabilities = torch.cat(self._parts(outputs, legal), -1)
        logs = (probabilities if legal is None else probabilities.clamp(min=1e-30)).log()
        return (actions * logs).sum(-1), -(probabilities * logs).sum(-1)

    def to_policy_form(self, actions: Tensor) -> Tensor:
        return torch.stack([part.argmax(-1) for part in actions.split(self._counts, -1)], -1)


def _unimix_of_legal(logits: Tensor, legal: Tensor) -> Tensor:
    """Return `unimix` over the legal actions. Where none is legal, all are equally likely."""
    both = torch.stack([logits.float(), torch.zeros_like(logits, dtype=torch.float32)])
    own, uniform = both.masked_fill(legal == 0, MASKED_LOGIT).softmax(-1)
    return (1 - UNIMIX) * own + UNIMIX * uniform


class Bernoullis(Categoricals):
    """One categorical of two classes for each bit of a MultiBinary."""

    def choose(self, outputs: Tensor, legal: Tensor | None = None, sample: bool = True) -> Tensor:
        return super().choose(outputs, legal, sample)[..., 1::2]

    def log_prob_and_entropy(
        self, outputs: Tensor, actions: Tensor, legal: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        one_hots = torch.stack([1 - actions, actions], -1).flatten(-2)
        return super().log_prob_and_entropy(outputs, one_hots, legal)

    def to_policy_form(self, actions: Tensor) -> Tensor:
        return actions.long()


class BoundedNormal:
    """A Gaussian with a tanh-squashed mean. Samples are clipped only on their way to the env."""

    def __init__(self, dimensions: int, unbounded: np.ndarray | None = None) -> None:
        self.width = 2 * dimensions
        self._scales = None
        if unbounded is not None and unbounded.any():  # unbounded dimensions get less noise
            self._scales = torch.where(torch.tensor(unbounded), UNBOUNDED_NOISE_SCALE / 2, 1.0)

    def _moments(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        raw_mean, raw_std = outputs.float().chunk(2, -1)
        std = 0.1 + 0.9 * (raw_std + 2).sigmoid()
        if self._scales is None:
            return raw_mean.tanh(), std
        if self._scales.device != outputs.device:
            self._scales = self._scales.to(outputs.device)
        return (self._scales * raw_mean).tanh(), self._scales * std

    def choose(self, outputs: Tensor, legal: Tensor | None = None, sample: bool = True) -> Tensor:
        mean, std = self._moments(outputs)
        return mean + std * torch.randn_like(mean) if sample else mean

    def log_prob_and_entropy(
        self, outputs: Tensor, actions: Tensor, legal: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        mean, std = self._moments(outputs)
        log_scale = std.log() + 0.5 * math.log(2 * math.pi)
        distance = ((actions - mean) / std).square() / 2
        return -(distance + log_scale).sum(-1), (log_scale + 0.5).sum(-1)

    def to_policy_form(self, actions: Tensor) -> Tensor:
        return actions.clamp(-1, 1)


class Independent:
    """One distribution for each part of a Dict or Tuple."""

    def __init__(self, codecs: list[ActionCodec]) -> None:
        self._parts = [action_distribution(codec.space) for codec in codecs]
        self._sizes, self._mask_sizes = [c.size for c in codecs], [c.mask_size for c in codecs]
        self.width: int = sum(part.width for part in self._parts)

    def _each(self, outputs: Tensor, legal: Tensor | None) -> Iterator[tuple[Any, Tensor, Any]]:
        """Yield each part's distribution, with its share of the outputs and of the mask."""
        masks = [None] * len(self._parts) if legal is None else legal.split(self._mask_sizes, -1)
        own = outputs.split([part.width for part in self._parts], -1)
        return zip(self._parts, own, masks, strict=True)

    def choose(self, outputs: Tensor, legal: Tensor | None = None, sample: bool = True) -> Tensor:
        parts = self._each(outputs, legal)
        return torch.cat([part.choose(own, mask, sample) for part, own, mask in parts], -1)

    def log_prob_and_entropy(
        self, outputs: Tensor, actions: Tensor, legal: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        pairs = zip(self._each(outputs, legal), actions.split(self._sizes, -1), strict=True)
        terms = [part.log_prob_and_entropy(own, taken, mask) for (part, own, mask), taken in pairs]
        log_probs, entropies = (torch.stack(one).sum(0) for one in zip(*terms, strict=True))
        return log_probs, entropies

    def to_policy_form(self, actions: Tensor) -> Tensor:
        pairs = zip(self._parts, actions.split(self._sizes, -1), strict=True)
        return torch.cat([part.to_policy_form(own).float() for part, own in pairs], -1)


def action_distribution(space: spaces.Space) -> Categoricals | BoundedNormal | Independent:
    codec = action_codec(space)
    if isinstance(space, spaces.Discrete):
        return Categoricals([int(space.n)])
    if isinstance(space, spaces.MultiDiscrete):
        return Categoricals(space.nvec.reshape(-1).tolist())
    if isinstance(codec, JoinedActions):
        return Independent(codec.parts)
    if codec.mask_size:
        return Bernoullis([2] * codec.size)
    return BoundedNormal(codec.size, codec.unbounded)
