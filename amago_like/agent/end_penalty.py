"""Keeps an untrained agent from settling for safety."""

import torch
from torch import Tensor, nn

from amago_like.agent.steps import Steps
from amago_like.nets.layers.statistics import RunningMoments

_FIRST_CAP = 20  # in typical rewards of the other steps
_UPDATES_AT_FIRST_CAP, _UPDATES_TO_DOUBLE = 1024, 512
_MOST_DOUBLINGS = 64  # which keeps the cap finite


class EndPenaltyCap(nn.Module):
    """Caps the penalty for ending an episode, early in a run whose rewards vary at every step.

    At first every attempt ends in a crash, whose penalty drowns out the rewards that lead the way,
    so the agent learns to keep still. The cap keeps doubling, until the true rewards decide.
    """

    pure = fixed_shapes = True
    greatest_over_ranks = ("updates",)
    updates: Tensor

    def __init__(self) -> None:
        super().__init__()
        # These follow the size of a reward, and whether it differs from the one before.
        self.moments = RunningMoments(torch.zeros(2), beta=0.005, has_prior=False)
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    def forward(self, steps: Steps) -> Tensor:
        """Return the batch's (1, T, 1, 1) rewards, with the cap applied."""
        rewards, is_end = steps.rewards, steps.dones > 0
        if self.training:
            columns = torch.cat([rewards.abs(), rewards != steps.previous_rewards], dim=-1)
            self.moments.observe(columns.view(-1, 2), (steps.acted & ~is_end).view(-1, 1))
            self.updates.add_(1)
        typical, varying_share = self.moments.mu
        doublings = (self.updates - _UPDATES_AT_FIRST_CAP) / _UPDATES_TO_DOUBLE
        cap = _FIRST_CAP * typical * doublings.clamp(0, _MOST_DOUBLINGS).exp2()
        # Where the other rewards are rare or constant, the penalty is what there is to learn from.
        is_capped = is_end & (varying_share > 0.9)
        return torch.where(is_capped, rewards.maximum(-cap), rewards)
