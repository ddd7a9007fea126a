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
_END_SCALE = 5.0  # so that this one input is heard among a token's many
_LEAST_VARIANCE = 0.05  # as a share of the mean square, so that a constant reward counts as known
_FULL_NOISE = 0.25  # the error on rewards that are coin tosses between 0 and 1 is about this


class RewardModel(nn.Module):
    """Predicts each reward from one token, the action, and whether the episode then ends.

    Attributes:
        latest_time: The greatest time index that any batch has held.
    """

    pure = fixed_shapes = True
    greatest_over_ranks = ("latest_time",)
    latest_time: Tensor

    def __init__(self, token_dim: int, action_dim: int) -> None:
        super().__init__()
        self.net = MLP(token_dim + 1, _WIDTH, 1, 3 + action_dim, "relu", "layer")
        for parameter in self.net.output.parameters():
            nn.init.zeros_(parameter)
        self.moments = RunningMoments(torch.zeros(2), beta=0.02)  # of the reward, and of the error
        self.discount = AdaptiveDiscount()
        self.register_buffer("latest_time", torch.zeros((), dtype=torch.int64))

    @property
    def memory_need(self) -> Tensor:
        """A number that rises from 0 to 1 as 15% to 65% of the reward's variance is unexplained."""
        mean, (square, error) = self.moments.mu[0], self.moments.nu
        variance = (square - mean.square()).clamp(min=0) + _LEAST_VARIANCE * square + 1e-8
        return (2 * error / variance - 0.3).clamp(0, 1)

    @property
    def noise(self) -> Tensor:
        """A number from 0 to 1 for the error of a typical step. It is small if rewards are rare."""
        return (self.moments.nu[1] / _FULL_NOISE).clamp(max=1)

    @property
    def gamma(self) -> Tensor:
        """The discount that suits these rewards."""
        return self.discount(self.noise, self.latest_time)

    def loss(self, steps: Steps, tokens: Tensor, rewards: Tensor) -> Tensor:
        """Return the squared error on (1, T, 1, 1) scaled rewards. It trains no encoder."""
        actions, ends = steps.actions, steps.dones[..., 0]
        weights = self.net(torch.cat([tokens.detach(), _END_SCALE * ends], dim=-1)).float()
        effort = actions.square().mean(-1, keepdim=True)
        terms = torch.cat([torch.ones_like(effort), effort, ends, actions], dim=-1)
        targets = symlog(rewards.flatten(1))  # so that a rare crash does not outweigh all else
        errors = (weights * terms).sum(-1) + self.moments.mu[0] - targets
        if self.training:
            self.moments.observe(torch.cat([targets, errors]).T, steps.acted.view(-1, 1))
            self.discount.observe(steps)
            self.latest_time.copy_(max_over_ranks(self.latest_time.maximum(steps.times.max())))
        return steps.mean(errors.square())

    def ends_with_time_limit(self, steps: Steps) -> Tensor:
        """Return `steps.dones`, with the last step of the longest episodes as a partial end.

        No update ever corrects the value at the time limit. A policy that leans on its memory can
        tell that state apart, and would learn to seek whatever the critics imagine there.
        """
        at_limit = steps.times.view(1, -1, 1, 1) + 1 >= self.latest_time
        return steps.dones.maximum(at_limit * self.memory_need)
