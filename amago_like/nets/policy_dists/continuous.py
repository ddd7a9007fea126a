"""Distributions over actions in [-1, 1]."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import Tensor

from amago_like.errors import ConfigError
from amago_like.nets.layers.activations import LogDict
from amago_like.nets.policy_dists.base import PolicyOutput
from amago_like.settings import Positive, Size, configurable

__all__ = ["GMM", "Beta", "TanhGaussian"]

# (raw output, lower bound, upper bound) to a positive value
StdActivation = Callable[..., Tensor]


def tanh_bounded_log(raw: Tensor, low: float, high: float) -> Tensor:
    """SAC's log-std squashing: a tanh maps `raw` to between log(`low`) and log(`high`)."""
    return (math.log(low) + math.log(high / low) / 2 * (raw.tanh() + 1)).exp()


def softplus_above(raw: Tensor, low: float, high: float | None) -> Tensor:
    value = F.softplus(raw) + low
    return value if high is None else value.clamp(max=high)


def _tanh_log_jacobian(u: Tensor) -> Tensor:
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
        log_det = _tanh_log_jacobian(u)
        return self.base.log_prob(u) - (log_det.sum(-1) if self.event_shape else log_det)


class _Continuous(PolicyOutput):
    """Distributions on [-1, 1].

    Args:
        clip_actions_on_log_prob: Actions are clamped to this range for a finite log-probability.
    """

    is_discrete = False

    def __init__(self, d_action: int, clip_actions_on_log_prob: Sequence[float]) -> None:
        super().__init__(d_action)
        low, high = self.clip = (clip_actions_on_log_prob[0], clip_actions_on_log_prob[-1])
        if not -1 < low < high < 1:
            raise ConfigError(f"clip_actions_on_log_prob {self.clip} must lie inside (-1, 1).")


@configurable("nets.policy_dists")
class TanhGaussian(_Continuous):
    """A tanh-squashed diagonal Gaussian, as in SAC (Haarnoja et al., 2018).

    Args:
        std_low, std_high: Bounds on the standard deviation before the tanh.
        std_activation: Maps (raw output, lower bound, upper bound) to the standard deviation.
    """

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
        """With the default bounds, a standard deviation of 0.6."""
        return torch.tensor([0.0, 0.3]).repeat_interleave(self.d_action)

    def entropy(self, dist: _Squashed) -> Tensor:  # type: ignore[override]
        return (dist.base.entropy() + _tanh_log_jacobian(dist.base.rsample())).sum(-1, keepdim=True)


@configurable("nets.policy_dists")
class GMM(_Continuous):
    """A tanh-squashed Gaussian mixture, for cloning multimodal behaviour.

    Args:
        std_low, std_high: Bounds on the standard deviation before the tanh.
        std_activation: Maps (raw output, lower bound, upper bound) to the standard deviation.
        gmm_modes: Number of mixture components.
    """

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


class _RescaledBeta(D.TransformedDistribution):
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
    """A Beta distribution rescaled to [-1, 1] (Chou et al., 2017).

    Args:
        alpha_low, alpha_high, beta_low, beta_high: Bounds on the two concentration parameters, with
            None for no upper bound. Above 1, the density is unimodal.
        std_activation: Maps (raw output, lower bound, upper bound) to a concentration.
    """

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
        return _RescaledBeta(D.Beta(alpha, beta, validate_args=False), self.clip)

    def entropy(self, dist: _RescaledBeta) -> Tensor:  # type: ignore[override]
        return (dist.base_dist.entropy() + math.log(2)).sum(-1, keepdim=True)
