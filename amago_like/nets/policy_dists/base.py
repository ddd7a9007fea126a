"""The contract of a family of action distributions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
import torch.distributions as D
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor

from amago_like.errors import ConfigError
from amago_like.nets.layers.activations import LogDict
from amago_like.settings import Positive, configurable

__all__ = ["DiscreteLikeContinuous", "PolicyOutput"]

MASKED_LOGIT = -1e9  # finite, so that a step with no legal action stays finite too


class PolicyOutput(ABC):
    """A family of distributions. The methods with bodies suit most of torch's distributions."""

    def __init__(self, d_action: int) -> None:
        self.d_action = d_action
        self._relaxed = DiscreteLikeContinuous()

    @property
    @abstractmethod
    def input_dimension(self) -> int:
        """Outputs that the actor must give for one distribution."""

    @property
    @abstractmethod
    def is_discrete(self) -> bool:
        """Whether it is one categorical, whose `probs` lists every action."""

    @property
    @abstractmethod
    def actions_differentiable(self) -> bool:
        """Whether a critic's gradient can reach the actor, as the online loss needs."""

    @abstractmethod
    def forward(self, vec: Tensor, log_dict: LogDict = None) -> D.Distribution: ...

    def __call__(self, vec: Tensor, log_dict: LogDict = None) -> D.Distribution:
        return self.forward(vec.float(), log_dict=log_dict)

    def adapt_to(self, space: spaces.Space) -> None:  # noqa: B027
        """Take note of the agent's action space. The agent calls this once, before any use."""

    def masked(self, vec: Tensor, legal: Tensor) -> Tensor:
        """The actor's outputs, with no chance left for what the (..., `mask_size`) mask forbids."""
        return vec.masked_fill(legal == 0, MASKED_LOGIT)

    def sample(self, dist: D.Distribution, count: int) -> Tensor:
        """(count, ..., A), with a gradient if `actions_differentiable`."""
        if self.is_discrete:
            return self._relaxed(dist.logits, count)  # type: ignore[attr-defined]
        return dist.rsample((count,)) if self.actions_differentiable else dist.sample((count,))

    def choose(self, dist: D.Distribution, sample: bool) -> Tensor:
        """An action to take, in policy form."""
        if self.is_discrete:
            return pick(dist.probs, sample)  # type: ignore[attr-defined]
        return dist.sample() if sample else dist.mean

    def wide_start(self) -> Tensor:
        """An offset to the actor's outputs, for a high-entropy initial policy."""
        return torch.zeros(self.input_dimension)

    @property
    def chosen_width(self) -> int:
        return 1 if self.is_discrete else self.d_action

    def stored(self, chosen: Tensor) -> Tensor:
        """What `choose` gave, in the form that `log_prob` takes."""
        return one_hots_of(chosen, [self.d_action]) if self.is_discrete else chosen.float()

    def log_prob(self, dist: D.Distribution, actions: Tensor) -> Tensor:
        """(..., 1)"""
        if self.is_discrete:
            return (dist.logits * actions).sum(-1, keepdim=True)  # type: ignore[attr-defined]
        return _per_action(dist, dist.log_prob(actions))

    def entropy(self, dist: D.Distribution) -> Tensor:
        """(..., 1); a one-sample Monte Carlo estimate where there is no closed form."""
        if self.is_discrete:
            return -(dist.probs * dist.logits).sum(-1, keepdim=True)  # type: ignore[attr-defined]
        log_prob = self.log_prob(dist, self.sample(dist, 1).squeeze(0))
        if self.actions_differentiable:
            return -log_prob
        # The same value, with the score-function gradient that a fixed sample calls for.
        return -log_prob.detach() * (1 + log_prob - log_prob.detach())

    def kl(self, dist: D.Distribution, other: D.Distribution) -> Tensor:
        """(..., 1): the closed-form KL(`dist` || `other`)."""
        if hasattr(dist, "logits") and not isinstance(dist, D.Bernoulli):
            return (dist.probs * (dist.logits - other.logits)).sum(-1, keepdim=True)  # type: ignore[attr-defined]
        # The KL divergence is invariant under a bijection applied to both.
        plain = [getattr(d, "base", getattr(d, "base_dist", d)) for d in (dist, other)]
        try:
            return _per_action(dist, D.kl_divergence(*plain))
        except NotImplementedError as error:
            raise ConfigError(f"A {type(self).__name__} policy has no exact KL term.") from error


def _per_action(dist: D.Distribution, values: Tensor) -> Tensor:
    return values.unsqueeze(-1) if dist.event_shape else values.sum(-1, keepdim=True)


def one_hots_of(indices: Tensor, counts: Sequence[int]) -> Tensor:
    parts = zip(indices.split(1, -1), counts, strict=True)
    return torch.cat([i == torch.arange(n, device=i.device) for i, n in parts], -1).float()


def pick(probs: Tensor, sample: bool) -> Tensor:
    # The Gumbel-max trick, in exponential form: `multinomial` without its host-side checks.
    scores = probs / torch.empty_like(probs).exponential_().clamp_(min=1e-20) if sample else probs
    return scores.argmax(-1, keepdim=True)


@configurable("nets.policy_dists")
class DiscreteLikeContinuous:
    """One-hot samples with a straight-through Gumbel-softmax gradient (Jang et al., 2017).

    Args:
        gumbel_softmax_temperature: Temperature of the relaxation; it affects only the gradient.
    """

    def __init__(self, gumbel_softmax_temperature: Positive = 0.5) -> None:
        self.temperature = gumbel_softmax_temperature

    def __call__(self, logits: Tensor, count: int) -> Tensor:
        return F.gumbel_softmax(logits.expand(count, *logits.shape), self.temperature, hard=True)
