"""Distributions over Discrete, MultiDiscrete and MultiBinary actions."""

from collections.abc import Sequence

import torch
import torch.distributions as D
from torch import Tensor

from amago_like.nets.layers.activations import LogDict, short_softmax
from amago_like.nets.policy_dists.base import (
    MASKED_LOGIT,
    PolicyOutput,
    one_hots_of,
    pick,
)
from amago_like.settings import Fraction, Size, configurable

__all__ = ["Discrete", "MultiDiscrete", "Multibinary"]


class _Categorical(D.Categorical):
    """Takes probabilities and their logarithms as they are, without normalising again."""

    def __init__(self, probs: Tensor, logits: Tensor) -> None:
        self.probs, self.logits = probs, logits
        self._param, self._num_events = probs, probs.shape[-1]
        D.Distribution.__init__(self, probs.shape[:-1], validate_args=False)


@configurable("nets.policy_dists")
class Discrete(PolicyOutput):
    """A categorical whose probabilities are clamped and renormalised.

    The clamp keeps log-probabilities bounded, but a clamped entry gets no gradient.

    Args:
        clip_prob_low, clip_prob_high: Bounds on each action's probability, before renormalising. A
            lower bound at or above the uniform probability is replaced by a tenth of that.
    """

    is_discrete = actions_differentiable = True

    def __init__(
        self, d_action: Size, clip_prob_low: Fraction = 0.001, clip_prob_high: Fraction = 0.99
    ) -> None:
        super().__init__(d_action)
        self.clip_prob_low, self.clip_prob_high = clip_prob_low, clip_prob_high
        if clip_prob_low >= min(clip_prob_high, 1 / d_action) and d_action > 1:
            # Every entry of a near-uniform policy would be clamped, so it could never learn.
            self.clip_prob_low = min(clip_prob_high, 1 / d_action) / 10

    @property
    def input_dimension(self) -> int:
        return self.d_action

    def forward(self, vec: Tensor, log_dict: LogDict = None) -> D.Distribution:
        logits = short_softmax(vec, log=True)
        probs = logits.exp()
        if self.clip_prob_low > 0 or self.clip_prob_high < 1:
            probs = probs.clamp(max(self.clip_prob_low, 1e-30), self.clip_prob_high)
            probs = probs * (logits > MASKED_LOGIT / 2)  # the clamp must not revive those
            probs = probs / probs.sum(-1, keepdim=True)
            logits = probs.clamp(min=1e-30).log()
        return _Categorical(probs, logits)


class _Categoricals(D.Distribution):
    """Independent categoricals, side by side on the last axis."""

    def __init__(self, logits: Tensor) -> None:
        self.logits, self.probs = logits, logits.exp()
        super().__init__(logits.shape[:-1], logits.shape[-1:], validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.logits * value).sum(-1)


class MultiDiscrete(PolicyOutput):
    """Independent categoricals, with a straight-through gradient."""

    is_discrete, actions_differentiable = False, True

    def __init__(self, d_action: int, counts: Sequence[int]) -> None:
        super().__init__(d_action)
        self.counts = list(counts)

    @property
    def input_dimension(self) -> int:
        return self.d_action

    def forward(self, vec: Tensor, log_dict: LogDict = None) -> D.Distribution:
        return _Categoricals(torch.cat([p.log_softmax(-1) for p in vec.split(self.counts, -1)], -1))

    def sample(self, dist: _Categoricals, count: int) -> Tensor:  # type: ignore[override]
        probs = dist.probs.expand(count, *dist.probs.shape)
        parts = probs.detach().split(self.counts, -1)
        one_hots = [torch.zeros_like(part).scatter_(-1, pick(part, True), 1) for part in parts]
        return torch.cat(one_hots, -1) + (probs - probs.detach())

    def choose(self, dist: _Categoricals, sample: bool) -> Tensor:  # type: ignore[override]
        return torch.cat([pick(part, sample) for part in dist.probs.split(self.counts, -1)], -1)

    @property
    def chosen_width(self) -> int:
        return len(self.counts)

    def stored(self, chosen: Tensor) -> Tensor:
        return one_hots_of(chosen, self.counts)

    def entropy(self, dist: _Categoricals) -> Tensor:  # type: ignore[override]
        return -dist.log_prob(dist.probs).unsqueeze(-1)


@configurable("nets.policy_dists")
class Multibinary(PolicyOutput):
    """Independent Bernoulli distributions, with a straight-through gradient.

    Args:
        sum_bits: Sum log-probabilities and entropies over the bits, in place of averaging them.
    """

    is_discrete, actions_differentiable = False, True

    def __init__(self, d_action: Size, sum_bits: bool = False) -> None:
        super().__init__(d_action)
        self._over_bits = torch.sum if sum_bits else torch.mean

    @property
    def input_dimension(self) -> int:
        return self.d_action

    def masked(self, vec: Tensor, legal: Tensor) -> Tensor:
        vec = vec.masked_fill(legal[..., ::2] == 0, -MASKED_LOGIT)
        return vec.masked_fill(legal[..., 1::2] == 0, MASKED_LOGIT)

    def forward(self, vec: Tensor, log_dict: LogDict = None) -> D.Distribution:
        return D.Bernoulli(logits=vec, validate_args=False)

    def sample(self, dist: D.Distribution, count: int) -> Tensor:
        return dist.sample((count,)) + (dist.mean - dist.mean.detach())

    def choose(self, dist: D.Distribution, sample: bool) -> Tensor:
        return (dist.sample() if sample else dist.mean > 0.5).long()

    def log_prob(self, dist: D.Distribution, actions: Tensor) -> Tensor:
        return self._over_bits(dist.log_prob(actions), -1, keepdim=True)

    def entropy(self, dist: D.Distribution) -> Tensor:
        return self._over_bits(dist.entropy(), -1, keepdim=True)
