"""From an actor's raw outputs to action distributions. Actions are in stored form, (..., A)."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import Tensor

from amago_like.errors import ConfigError
from amago_like.nets.activations import LogDict
from amago_like.settings import Fraction, Positive, Size, configurable

__all__ = [
    "GMM",
    "Beta",
    "Discrete",
    "DiscreteLikeContinuous",
    "MultiDiscrete",
    "Multibinary",
    "PolicyOutput",
    "TanhGaussian",
]

MASKED_LOGIT = -1e9  # finite, so that a step with no legal action stays finite too
# (raw output, lower bound, upper bound) to a positive value
StdActivation = Callable[..., Tensor]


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

    def sample(self, dist: D.Distribution, count: int) -> Tensor:
        """(count, ..., A), with a gradient if `actions_differentiable`."""
        if self.is_discrete:
            return self._relaxed(dist.logits, count)  # type: ignore[attr-defined]
        return dist.rsample((count,)) if self.actions_differentiable else dist.sample((count,))

    def choose(self, dist: D.Distribution, sample: bool) -> Tensor:
        """An action to take, in policy form."""
        if self.is_discrete:
            return _pick(dist.probs, sample)  # type: ignore[attr-defined]
        return dist.sample() if sample else dist.mean

    def wide_start(self) -> Tensor:
        """An offset to the actor's outputs, for a first policy that tries all kinds of action."""
        return torch.zeros(self.input_dimension)

    @property
    def chosen_width(self) -> int:
        return 1 if self.is_discrete else self.d_action

    def stored(self, chosen: Tensor) -> Tensor:
        """What `choose` gave, in the form that `log_prob` takes."""
        return _one_hots(chosen, [self.d_action]) if self.is_discrete else chosen.float()

    def log_prob(self, dist: D.Distribution, actions: Tensor) -> Tensor:
        """(..., 1)"""
        if self.is_discrete:
            return (dist.logits * actions).sum(-1, keepdim=True)  # type: ignore[attr-defined]
        return _per_action(dist, dist.log_prob(actions))

    def entropy(self, dist: D.Distribution) -> Tensor:
        """(..., 1); an estimate from one sample where there is no formula."""
        if self.is_discrete:
            return -(dist.probs * dist.logits).sum(-1, keepdim=True)  # type: ignore[attr-defined]
        log_prob = self.log_prob(dist, self.sample(dist, 1).squeeze(0))
        if self.actions_differentiable:
            return -log_prob
        # The same value, with the score-function gradient that a fixed sample calls for.
        return -log_prob.detach() * (1 + log_prob - log_prob.detach())

    def kl(self, dist: D.Distribution, other: D.Distribution) -> Tensor:
        """(..., 1): the exact divergence of `dist` from `other`."""
        if isinstance(dist, D.Categorical | _Categoricals):
            return (dist.probs * (dist.logits - other.logits)).sum(-1, keepdim=True)  # type: ignore[attr-defined]
        # Squashing or stretching both alike changes nothing.
        plain = [getattr(d, "base", getattr(d, "base_dist", d)) for d in (dist, other)]
        try:
            return _per_action(dist, D.kl_divergence(*plain))
        except NotImplementedError as error:
            raise ConfigError(f"A {type(self).__name__} policy has no exact KL term.") from error


def _per_action(dist: D.Distribution, values: Tensor) -> Tensor:
    return values.unsqueeze(-1) if dist.event_shape else values.sum(-1, keepdim=True)


def _one_hots(indices: Tensor, counts: Sequence[int]) -> Tensor:
    parts = zip(indices.split(1, -1), counts, strict=True)
    return torch.cat([i == torch.arange(n, device=i.device) for i, n in parts], -1).float()


def _pick(probs: Tensor, sample: bool) -> Tensor:
    # The exponential race draws what multinomial would, without its host-side checks.
    scores = probs / torch.empty_like(probs).exponential_().clamp_(min=1e-20) if sample else probs
    return scores.argmax(-1, keepdim=True)


@configurable("nets.policy_dists")
class DiscreteLikeContinuous:
    """One-hot samples with a straight-through Gumbel-softmax gradient (Jang et al., 2017)."""

    def __init__(self, gumbel_softmax_temperature: Positive = 0.5) -> None:
        self.temperature = gumbel_softmax_temperature

    def __call__(self, logits: Tensor, count: int) -> Tensor:
        return F.gumbel_softmax(logits.expand(count, *logits.shape), self.temperature, hard=True)


class _Categorical(D.Categorical):
    """Takes probabilities and their logarithms as they are, without normalising again."""

    def __init__(self, probs: Tensor, logits: Tensor) -> None:
        self.probs, self.logits = probs, logits
        self._param, self._num_events = probs, probs.shape[-1]
        D.Distribution.__init__(self, probs.shape[:-1], validate_args=False)


@configurable("nets.policy_dists")
class Discrete(PolicyOutput):
    """A softmax whose probabilities are clamped and renormalised.

    The clamp keeps log-probabilities bounded, but a clamped entry gets no gradient.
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
        logits = vec.log_softmax(-1)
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
    """A categorical for each part. Samples pass their gradient straight to the probabilities."""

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
        one_hots = [torch.zeros_like(part).scatter_(-1, _pick(part, True), 1) for part in parts]
        return torch.cat(one_hots, -1) + (probs - probs.detach())

    def choose(self, dist: _Categoricals, sample: bool) -> Tensor:  # type: ignore[override]
        return torch.cat([_pick(part, sample) for part in dist.probs.split(self.counts, -1)], -1)

    @property
    def chosen_width(self) -> int:
        return len(self.counts)

    def stored(self, chosen: Tensor) -> Tensor:
        return _one_hots(chosen, self.counts)

    def entropy(self, dist: _Categoricals) -> Tensor:  # type: ignore[override]
        return -dist.log_prob(dist.probs).unsqueeze(-1)


@configurable("nets.policy_dists")
class Multibinary(PolicyOutput):
    """Independent bits, with a straight-through gradient.

    Log-probabilities and entropies are means over the bits, unless `sum_bits`.
    """

    is_discrete, actions_differentiable = False, True

    def __init__(self, d_action: Size, sum_bits: bool = False) -> None:
        super().__init__(d_action)
        self._over_bits = torch.sum if sum_bits else torch.mean

    @property
    def input_dimension(self) -> int:
        return self.d_action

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


def tanh_bounded_log(raw: Tensor, low: float, high: float) -> Tensor:
    """A value whose logarithm moves smoothly between those of the bounds."""
    return (math.log(low) + math.log(high / low) / 2 * (raw.tanh() + 1)).exp()


def softplus_above(raw: Tensor, low: float, high: float | None) -> Tensor:
    value = F.softplus(raw) + low
    return value if high is None else value.clamp(max=high)


def _log_tanh_slope(u: Tensor) -> Tensor:
    """ln(1 - tanh(u)²), in a form that stays finite for large u."""
    return 2 * (math.log(2) - u - F.softplus(-2 * u))


class _Squashed(D.Distribution):
    """The tanh of `base`. Its `mean` is the tanh of the base's mean."""

    def __init__(self, base: D.Distribution, clip: tuple[float, float]) -> None:
        self.base, self.clip, self.has_rsample = base, clip, base.has_rsample
        super().__init__(base.batch_shape, base.event_shape, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.base.mean.tanh()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base.rsample(torch.Size(sample_shape)).tanh()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        draw = self.base.rsample if self.has_rsample else self.base.sample
        return draw(torch.Size(sample_shape)).detach().tanh()

    def log_prob(self, value: Tensor) -> Tensor:
        u = value.clamp(*self.clip).atanh()
        slope = _log_tanh_slope(u)
        return self.base.log_prob(u) - (slope.sum(-1) if self.event_shape else slope)


class _Continuous(PolicyOutput):
    """Log-probabilities are taken just inside [-1, 1], where they are finite."""

    is_discrete = False

    def __init__(self, d_action: int, clip_actions_on_log_prob: Sequence[float]) -> None:
        super().__init__(d_action)
        low, high = self.clip = (clip_actions_on_log_prob[0], clip_actions_on_log_prob[-1])
        if not -1 < low < high < 1:
            raise ConfigError(f"clip_actions_on_log_prob {self.clip} must lie inside (-1, 1).")


@configurable("nets.policy_dists")
class TanhGaussian(_Continuous):
    actions_differentiable = True

    def __init__(
        self,
        d_action: Size,
        std_low: Positive = math.exp(-5),
        std_high: Positive = math.exp(2),
        std_activation: StdActivation = tanh_bounded_log,
        clip_actions_on_log_prob: Sequence[float] = (-0.99, 0.99),
    ) -> None:
        super().__init__(d_action, clip_actions_on_log_prob)
        self.std_low, self.std_high, self.std_activation = std_low, std_high, std_activation

    @property
    def input_dimension(self) -> int:
        return 2 * self.d_action

    def forward(self, vec: Tensor, log_dict: LogDict = None) -> D.Distribution:
        mean, raw_std = (half.contiguous() for half in vec.chunk(2, dim=-1))
        std = self.std_activation(raw_std, self.std_low, self.std_high)
        return _Squashed(D.Normal(mean, std, validate_args=False), self.clip)

    def wide_start(self) -> Tensor:
        """With the default bounds, a deviation of 0.6."""
        return torch.tensor([0.0, 0.3]).repeat_interleave(self.d_action)

    def entropy(self, dist: _Squashed) -> Tensor:  # type: ignore[override]
        return (dist.base.entropy() + _log_tanh_slope(dist.base.rsample())).sum(-1, keepdim=True)


@configurable("nets.policy_dists")
class GMM(_Continuous):
    """A tanh-squashed mixture of Gaussians, for cloning behaviour that has several modes."""

    actions_differentiable = False

    def __init__(
        self,
        d_action: Size,
        gmm_modes: Size = 5,
        std_low: Positive = 1e-4,
        std_high: Positive | None = None,
        std_activation: StdActivation = softplus_above,
        clip_actions_on_log_prob: Sequence[float] = (-0.99, 0.99),
    ) -> None:
        super().__init__(d_action, clip_actions_on_log_prob)
        self.gmm_modes = gmm_modes
        self.std_low, self.std_high, self.std_activation = std_low, std_high, std_activation

    @property
    def input_dimension(self) -> int:
        return self.gmm_modes * (2 * self.d_action + 1)

    def forward(self, vec: Tensor, log_dict: LogDict = None) -> D.Distribution:
        by_mode = vec.unflatten(-1, (self.gmm_modes, -1))
        mean, raw_std, logits = by_mode.split([self.d_action, self.d_action, 1], dim=-1)
        std = self.std_activation(raw_std, self.std_low, self.std_high)
        modes = D.Independent(D.Normal(mean, std, validate_args=False), 1, validate_args=False)
        weights = D.Categorical(logits=logits.squeeze(-1), validate_args=False)
        return _Squashed(D.MixtureSameFamily(weights, modes, validate_args=False), self.clip)


class _StretchedBeta(D.TransformedDistribution):
    """A Beta distribution on [-1, 1]."""

    def __init__(self, base: D.Beta, clip: tuple[float, float]) -> None:
        super().__init__(base, D.AffineTransform(-1.0, 2.0), validate_args=False)
        self.clip = clip

    @property
    def mean(self) -> Tensor:
        return 2 * self.base_dist.mean - 1

    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(value.clamp(*self.clip))


@configurable("nets.policy_dists")
class Beta(_Continuous):
    """Both concentrations stay above 1, so the density has a single mode (Chou et al., 2017)."""

    actions_differentiable = True

    def __init__(
        self,
        d_action: Size,
        alpha_low: Positive = 1.0001,
        alpha_high: Positive | None = None,
        beta_low: Positive = 1.0001,
        beta_high: Positive | None = None,
        std_activation: StdActivation = softplus_above,
        clip_actions_on_log_prob: Sequence[float] = (-0.99, 0.99),
    ) -> None:
        super().__init__(d_action, clip_actions_on_log_prob)
        self.alpha_bounds, self.beta_bounds = (alpha_low, alpha_high), (beta_low, beta_high)
        self.std_activation = std_activation

    @property
    def input_dimension(self) -> int:
        return 2 * self.d_action

    def forward(self, vec: Tensor, log_dict: LogDict = None) -> D.Distribution:
        raw_alpha, raw_beta = vec.chunk(2, dim=-1)
        alpha = self.std_activation(raw_alpha, *self.alpha_bounds)
        beta = self.std_activation(raw_beta, *self.beta_bounds)
        return _StretchedBeta(D.Beta(alpha, beta, validate_args=False), self.clip)

    def entropy(self, dist: _StretchedBeta) -> Tensor:  # type: ignore[override]
        return (dist.base_dist.entropy() + math.log(2)).sum(-1, keepdim=True)
