"""Distributions over actions in [-1, 1]."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.distributions as D
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor

from amago_like.errors import ConfigError
from amago_like.nets.layers.activations import LogDict
from amago_like.nets.policy_dists.base import PolicyOutput
from amago_like.settings import Positive, Size, configurable
from amago_like.spaces.ranges import UNBOUNDED_NOISE_SCALE, PolicyBox

__all__ = ["GMM", "Beta", "TanhGaussian"]

# (raw output, lower bound, upper bound) to a positive value
StdActivation = Callable[..., Tensor]

# For unbounded actions, before the tanh. A step of 0.25 there multiplies an amount by 7.
_MEAN_SCALE = UNBOUNDED_NOISE_SCALE / 4  # so that an actor does not outrun its critics
_LARGEST_STD = 0.07  # so that no entropy bonus spreads amounts over orders of magnitude
_ENTROPY_UNITS = 3 / UNBOUNDED_NOISE_SCALE
_CONCENTRATION = _LARGEST_STD**-2 / 2  # makes a Beta about as narrow
# An action nearer to its single bound than 0.005 is cloned as that. The bound itself is so far
# down the logarithmic scale that it would outweigh every other amount.
_NEAR_BOUND = math.tanh(0.75)


def tanh_bounded_log(raw: Tensor, low: float, high: float) -> Tensor:
    """SAC's log-std squashing: a tanh maps `raw` to between log(`low`) and log(`high`)."""
    return (math.log(low) + math.log(high / low) / 2 * (raw.tanh() + 1)).exp()


def softplus_above(raw: Tensor, low: float, high: float | None) -> Tensor:
    value = F.softplus(raw) + low
    return value if high is None else value.clamp(max=high)


def _tanh_log_jacobian(u: Tensor) -> Tensor:
    """ln(1 - tanh(u)²), in a form that stays finite for large u."""
    return 2 * (math.log(2) - u - F.softplus(-2 * u))


class _Normal(D.Normal):
    """Samples without `torch.normal`, which waits for a GPU in order to check the deviations."""

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.rsample(torch.Size(sample_shape)).detach()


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
    _open_ends: Tensor | None = None

    def __init__(self, d_action: int, clip_actions_on_log_prob: Sequence[float]) -> None:
        super().__init__(d_action)
        low, high = self.clip = (clip_actions_on_log_prob[0], clip_actions_on_log_prob[-1])
        if not -1 < low < high < 1:
            raise ConfigError(f"clip_actions_on_log_prob {self.clip} must lie inside (-1, 1).")

    def adapt_to(self, space: spaces.Space) -> None:
        if isinstance(space, PolicyBox):
            self._open_ends = torch.tensor(space.open_ends)

    def _open_ends_on(self, device: torch.device) -> Tensor:
        """Return (2, A) marks of the actions that have no lower bound, and no upper one."""
        assert self._open_ends is not None
        if self._open_ends.device != device:
            self._open_ends = self._open_ends.to(device)
        return self._open_ends

    def _narrowed(self, values: Tensor, narrow: Tensor) -> Tensor:
        """Return `narrow` for the actions that are unbounded, and `values` for the others."""
        return torch.where(self._open_ends_on(values.device).any(0), narrow, values)

    def log_prob(self, dist: D.Distribution, actions: Tensor) -> Tensor:
        if self._open_ends is not None:
            below, above = self._open_ends_on(actions.device)
            actions = torch.where(above & ~below, actions.clamp(min=-_NEAR_BOUND), actions)
            actions = torch.where(below & ~above, actions.clamp(max=_NEAR_BOUND), actions)
        return super().log_prob(dist, actions)

    def _summed(self, entropies: Tensor, drawn: Tensor) -> Tensor:
        """Add up (..., A) entropies, with unbounded actions measured as the critics read them.

        One entropy target then suits every action, and it keeps a policy from sinking towards a
        single bound, through ever smaller amounts that make no difference.
        """
        if self._open_ends is not None:
            below, above = self._open_ends_on(drawn.device)
            logits = 2 * drawn / UNBOUNDED_NOISE_SCALE
            slopes = above * logits.sigmoid() + below * (-logits).sigmoid()
            stretch = (_ENTROPY_UNITS * slopes).clamp(min=1e-6).log()
            entropies = self._narrowed(entropies, entropies + stretch)
        return entropies.sum(-1, keepdim=True)

    def _normal(self, mean: Tensor, std: Tensor) -> D.Normal:
        """Return the Gaussian before the tanh, with smaller steps where actions are unbounded."""
        if self._open_ends is not None:
            mean = self._narrowed(mean, _MEAN_SCALE * mean)
            share = (UNBOUNDED_NOISE_SCALE * std / _LARGEST_STD).tanh()
            std = self._narrowed(std, _LARGEST_STD * share)
        return _Normal(mean, std, validate_args=False)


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
        return _Squashed(self._normal(mean, std), self.clip)

    def wide_start(self) -> Tensor:
        """With the default bounds, a standard deviation of 0.6."""
        return torch.tensor([0.0, 0.3]).repeat_interleave(self.d_action)

    def entropy(self, dist: _Squashed) -> Tensor:  # type: ignore[override]
        drawn = dist.base.rsample()
        return self._summed(dist.base.entropy() + _tanh_log_jacobian(drawn), drawn)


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
        modes = D.Independent(self._normal(mean, std), 1, validate_args=False)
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
        if self._open_ends is not None:
            alpha = self._narrowed(alpha, alpha * _CONCENTRATION)
            beta = self._narrowed(beta, beta * _CONCENTRATION)
        return _RescaledBeta(D.Beta(alpha, beta, validate_args=False), self.clip)

    def entropy(self, dist: _RescaledBeta) -> Tensor:  # type: ignore[override]
        return self._summed(dist.base_dist.entropy() + math.log(2), dist.mean)
