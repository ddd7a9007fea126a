"""Lambda-returns, and the running scale that makes advantages independent of the reward's."""

import torch
from torch import Tensor, nn

from amago_like.nets.layers.statistics import mean_over_ranks


def lambda_returns(
    rewards: Tensor, discounts: Tensor, values: Tensor, lambdas: Tensor | float
) -> Tensor:
    """Return the (T, ...) TD(lambda) returns of T transitions.

    Every input is (T, ...), and describes the state that a transition arrives at. A lambda of 0
    ends the sum there with that state's value, as the last one always does.
    """
    bootstrapped = rewards + discounts * (1 - lambdas) * values
    carried = discounts * lambdas
    returns = [values[-1]]
    for own, share in zip(bootstrapped.unbind()[::-1], carried.unbind()[::-1], strict=True):
        returns.append(torch.addcmul(own, share, returns[-1]))
    return torch.stack(returns[:0:-1])


class ReturnScale(nn.Module):
    """Tracks the gap between the returns' 5th and 95th percentiles, averaged over the ranks.

    The scale is never below 1, so that noise is not magnified.
    """

    averaged_over_ranks = ("percentiles",)
    percentiles: Tensor
    _levels: Tensor

    def __init__(self, rate: float = 0.01) -> None:
        super().__init__()
        self.rate = rate
        self.register_buffer("percentiles", torch.zeros(2))
        self.register_buffer("_levels", torch.tensor([0.05, 0.95]), persistent=False)

    def update(self, returns: Tensor) -> Tensor:
        """Update the percentiles and return the new scale. Every rank must call it."""
        found = mean_over_ranks(returns.flatten().nanquantile(self._levels))
        self.percentiles.lerp_(torch.where(found.isfinite(), found, self.percentiles), self.rate)
        return (self.percentiles[1] - self.percentiles[0]).clamp(min=1)
