"""Running means and variances, kept in float32 and equal on all ranks."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from amago_like.nets.layers.calibration import has_peers, inliers, may_have_outliers
from amago_like.nets.layers.packing import MAGIC_PAD_VAL
from amago_like.nets.layers.tracing import can_branch_on
from amago_like.settings import NonNegative, Positive, Rate, Size, configurable

__all__ = ["InputNorm", "PopArtLayer"]


def mean_over_ranks(values: Tensor) -> Tensor:
    """Every rank of a training run must call this at the same point."""
    if not has_peers():
        return values
    values = values / dist.get_world_size()
    dist.all_reduce(values)
    return values


class RunningMoments(nn.Module):
    """Bias-corrected exponential moving averages: `mu` of x, and `nu` of x².

    Attributes:
        unseen: Marks the features that weights from elsewhere lacked. The next batch sets theirs.
    """

    unseen: Tensor | None = None
    averaged_over_ranks, greatest_over_ranks = ("mu", "nu"), ("_t",)
    mu: Tensor
    nu: Tensor
    _t: Tensor

    def __init__(self, initial_nu: Tensor, beta: float, has_prior: bool = True) -> None:
        """Without `has_prior`, the first batch replaces the initial values."""
        super().__init__()
        self.beta = beta
        self.register_buffer("mu", torch.zeros_like(initial_nu))
        self.register_buffer("nu", initial_nu.clone())
        self.register_buffer("_t", torch.tensor(int(has_prior)))

    @torch.no_grad()
    def observe(self, values: Tensor, counts: Tensor | None = None) -> None:
        """Take in (n, *shape) values. `counts` is a bool mask that broadcasts to them."""
        mean, mean_square = _moments_of(values.float(), counts)
        # One bad batch must not spoil the statistics for good.
        if self.unseen is None and can_branch_on(values):  # floats are faster than tensors here
            if math.isfinite(mean_square.sum()):
                share = self.beta / (1 - (1 - self.beta) ** int(self._t.add_(1)))
                self.mu.lerp_(mean, share)
                self.nu.lerp_(mean_square, share)
            return
        usable = mean_square.sum() < math.inf
        rate = self.beta / (1 - (1 - self.beta) ** (self._t + 1).double()).float()
        if self.unseen is not None:
            rate, self.unseen = torch.where(self.unseen.to(rate.device), 1, rate), None
        self._t.add_(usable)
        self.mu.lerp_(torch.where(usable, mean, self.mu), rate)
        self.nu.lerp_(torch.where(usable, mean_square, self.nu), rate)


def _moments_of(values: Tensor, counts: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the mean and the mean square of the values that count, on all ranks."""
    if counts is None:
        total = values.new_full((), len(values))
    else:
        values = torch.where(counts, values, 0.0)
        total = counts.expand_as(values).sum(0, dtype=torch.float32)
    sums, squares = values.sum(0), (values * values).sum(0)
    if has_peers():
        sums, squares, total = mean_over_ranks(torch.stack([sums, squares, total.expand_as(sums)]))
    return sums / total, squares / total


@configurable("nets.utils")
class InputNorm(RunningMoments):
    """Standardises each feature by its running mean and standard deviation.

    Args:
        dim: Number of features, which the encoder passes.
        beta: Step size of the moving averages for each training batch; early steps are larger.
        init_nu: Initial estimate of each feature's second moment.
        skip: Pass inputs through unchanged. `FFTstepEncoder.normalize_inputs` sets it.
        centre_only_below: A feature with at most this standard deviation is centred but not scaled.
        clip: Clamp the outputs to this many standard deviations.
    """

    def __init__(
        self,
        dim: Size,
        beta: Rate = 1e-4,
        init_nu: Positive = 1.0,
        skip: bool = False,
        centre_only_below: NonNegative = 0.01,
        clip: Positive = 1e4,
    ) -> None:
        super().__init__(torch.full((dim,), float(init_nu)), beta)
        self.skip, self.centre_only_below, self.clip = skip, centre_only_below, clip

    @property
    def sigma(self) -> Tensor:
        return torch.addcmul(self.nu + 1e-5, self.mu, self.mu, value=-1).clamp(1e-6, 1e12).sqrt()

    def observe(self, values: Tensor, counts: Tensor | None = None) -> None:
        """Outliers are left out, since one would inflate the variance for the rest of a run."""
        if may_have_outliers(values):
            counts = inliers(values.detach(), counts)
        super().observe(values, counts)

    def update_stats(self, values: Tensor) -> None:
        """From (..., dim) values, leaving out timesteps that are all padding."""
        if not self.skip:
            flat = values.reshape(-1, values.shape[-1])
            self.observe(flat, (flat != MAGIC_PAD_VAL).any(-1, keepdim=True))

    def forward(self, values: Tensor) -> Tensor:
        if self.skip:
            return values
        divisor = torch.threshold(self.sigma, self.centre_only_below, 1.0)
        return ((values - self.mu) / divisor).clamp(-self.clip, self.clip)


class RewardScale(RunningMoments):
    """Divides rewards by their root mean square, which it tracks while training."""

    def __init__(self) -> None:
        super().__init__(torch.zeros(()), beta=1e-4)

    def forward(self, rewards: Tensor, counts: Tensor) -> Tensor:
        if self.training:
            self.observe(rewards.flatten(), counts.flatten())
        return rewards * torch.threshold(self.nu, 0.0, 1.0).rsqrt()


class ValueScale(RunningMoments):
    """Value normalisation by running return statistics, without PopArt's output correction."""

    def __init__(self) -> None:
        super().__init__(torch.zeros(()), beta=1e-5, has_prior=False)

    @property
    def sigma(self) -> Tensor:
        return (self.nu - self.mu.square()).clamp(min=0.01).sqrt()

    def normalize(self, returns: Tensor) -> Tensor:
        return (returns - self.mu) / self.sigma

    def restore(self, values: Tensor) -> Tensor:
        return torch.addcmul(self.mu, values, self.sigma)


@configurable("nets.actor_critic")
class PopArtLayer(RunningMoments):
    """PopArt normalisation of each discount's value targets (Hessel et al., 2019).

    PopArt corrects the output layer so that predictions are preserved when the statistics move.
    The corrections cancel exactly: a raw output x always means sqrt(`init_nu`) * x in return units.
    That closed form is used here, so target critics can share this layer. Shapes end in (G, 1).

    Args:
        gammas: G, the number of discount factors.
        beta: Step size of the targets' moving averages for each batch; early steps are larger.
        init_nu: Initial second moment of the targets: one for all discounts, or one for each.
        enabled: False leaves values unscaled. `Agent.popart` sets it.
        min_sigma: Lower bound on the targets' standard deviation, in return units.
    """

    output_scale: Tensor

    def __init__(
        self,
        gammas: Size,
        beta: Rate = 5e-4,
        init_nu: Positive | Sequence[Positive] = 100.0,
        enabled: bool = True,
        min_sigma: Positive = 0.01,
    ) -> None:
        nu = torch.tensor(init_nu if enabled else 1.0, dtype=torch.float32).reshape(-1, 1)
        super().__init__(nu.expand(gammas, 1).contiguous(), beta)
        self.enabled, self.min_sigma = enabled, min_sigma if enabled else 1.0
        self.register_buffer("output_scale", self.nu.sqrt())

    @property
    def sigma(self) -> Tensor:
        return (self.nu - self.mu.square()).clamp(self.min_sigma**2, 1e8).sqrt()

    def update_stats(self, values: Tensor, mask: Tensor) -> None:
        if self.enabled:
            mask = mask.bool().expand_as(values).reshape(-1, *self.mu.shape)
            self.observe(values.reshape(-1, *self.mu.shape), mask)

    def normalize_values(self, values: Tensor) -> Tensor:
        return (values - self.mu) / self.sigma

    def forward(self, raw: Tensor, normalized: bool = True) -> Tensor:
        returns = raw.float() * self.output_scale
        return self.normalize_values(returns) if normalized else returns
