"""Measures, all through a run, how much of the reward the latest step leaves unexplained.

What is unexplained is either noise, or lies further in the past. Both call for whole episodes,
short traces and a cautious policy, so the learner need not tell them apart.
"""

import torch
from torch import Tensor, nn

from amago_like.agent.discount import AdaptiveDiscount
from amago_like.agent.steps import Steps
from amago_like.nets.ff import MLP
from amago_like.nets.layers.activations import symlog
from amago_like.nets.layers.calibration import max_over_ranks
from amago_like.nets.layers.statistics import RunningMoments

_WIDTH = 64
_LEAST_VARIANCE = 0.05  # as a share of the mean square, so that a constant reward counts as known
_FULL_NOISE = 0.25  # the error on rewards that are coin tosses between 0 and 1 is about this


class RewardModel(nn.Module):
    """Predicts each reward from one token and the action: with and without knowing of an end.

    Args:
        adapts_discount: If false, `stretch` stays at 1.

    Attributes:
        latest_time: The greatest time index that any batch has held.
    """

    pure = fixed_shapes = True
    greatest_over_ranks = ("latest_time",)
    latest_time: Tensor

    def __init__(self, token_dim: int, action_dim: int, adapts_discount: bool = True) -> None:
        super().__init__()
        self.adapts_discount = adapts_discount
        self.net = MLP(token_dim, _WIDTH, 1, 3 * (2 + action_dim), "relu", "layer")
        for parameter in self.net.output.parameters():
            nn.init.zeros_(parameter)
        self.moments = RunningMoments(torch.zeros(3), beta=0.02)  # of the reward and both errors
        self.discount = AdaptiveDiscount()
        self.register_buffer("latest_time", torch.zeros((), dtype=torch.int64))

    @property
    def memory_need(self) -> Tensor:
        """A number from 0 to 1 for the share of the reward's variance that is unexplained.

        A rare crash is a surprise in any task, so an end is taken as known unless it is common.
        """
        mean, (square, _, error) = self.moments.mu[0], self.moments.nu
        variance = (square - mean.square()).clamp(min=0) + _LEAST_VARIANCE * square + 1e-8
        return _ramp(error / variance, 0.3, 0.6).maximum(_ramp(self.noise, 0.4, 0.8))

    @property
    def noise(self) -> Tensor:
        """A number from 0 to 1 for the error of a typical step. It is small if rewards are rare."""
        return _ramp(self.moments.nu[1], 0.0, _FULL_NOISE)

    @property
    def stretch(self) -> Tensor:
        """The horizon that suits these rewards, as a multiple of the first: from 1 to 10."""
        if not self.adapts_discount:
            return torch.ones_like(self.noise)
        return self.discount.stretch(self.noise, self.latest_time)

    def discounts(self, gammas: Tensor) -> Tensor:
        """Return the (G,) `gammas`, with the last replaced by the one that suits these rewards."""
        if not self.adapts_discount:
            return gammas
        return torch.cat([gammas[:-1], self.discount.gamma(self.noise, self.stretch)[None]])

    def loss(self, steps: Steps, tokens: Tensor, rewards: Tensor) -> Tensor:
        """Return the squared error on (1, T, 1, 1) scaled rewards. It trains no encoder."""
        actions, ends = steps.actions, steps.dones[..., 0]
        effort = actions.square().mean(-1, keepdim=True)
        terms = torch.cat([torch.ones_like(effort), effort, actions], dim=-1)
        weights = self.net(tokens.detach()).float().unflatten(-1, (3, -1))
        before, if_ongoing, if_last = (weights * terms.unsqueeze(2)).sum(-1).unbind(-1)
        after = if_ongoing.lerp(if_last, ends[..., 0])
        targets = symlog(rewards.flatten(1))  # so that a rare crash does not outweigh all else
        errors = torch.cat([before, after]) + self.moments.mu[0] - targets
        if self.training:
            self.moments.observe(torch.cat([targets, errors]).T, steps.acted.view(-1, 1))
            self.discount.observe(steps, rewards)
            self.latest_time.copy_(max_over_ranks(self.latest_time.maximum(steps.times.max())))
        return steps.mean(errors.T[None].square())

    def ends_with_time_limit(self, steps: Steps) -> Tensor:
        """Return `steps.dones`, with the last step of the longest episodes as a partial end.

        No update ever corrects the value at the time limit. A policy that leans on its memory can
        tell that state apart, and would learn to seek whatever the critics imagine there.
        """
        at_limit = steps.times.view(1, -1, 1, 1) + 1 >= self.latest_time
        return steps.dones.maximum(at_limit * self.memory_need)


def _ramp(value: Tensor, start: float, stop: float) -> Tensor:
    """Rise from 0 to 1 as `value` goes from `start` to `stop`."""
    return ((value - start) / (stop - start)).clamp(0, 1)
