"""Chooses the discount from the run's own data.

A short horizon learns fastest, but it prefers a quick gain to surviving, or to a slow gait.
"""

import torch
from torch import Tensor, nn

from amago_like.agent.steps import Steps
from amago_like.nets.layers.statistics import RunningMoments

FIRST_HORIZON, _LONGEST_HORIZON = 100, 1000  # steps, each 1 / (1 - gamma)
_UPDATES_PER_STEP = 2  # of horizon that is gained
_FIRST_UPDATES = 64  # whose rewards stand for an untrained policy's
_END_WEIGHT = 2  # so that surviving comes first until episodes are a few horizons long
_CLEAR_GAIN = 0.5  # in standard deviations of the reward


class AdaptiveDiscount(nn.Module):
    """Starts at 0.99, and may reach 0.999 in a task whose rewards vary at every step.

    The horizon grows for as long as the policy earns little more than it did untrained. Where
    surviving pays, an end cuts a return off as the discount does, so the rate of ends is taken off
    the discount's own share. Rare or constant rewards keep 0.99: they offer no quick gain to
    resist, and the discount is all that makes a shorter path better.
    """

    pure = fixed_shapes = True
    averaged_over_ranks, greatest_over_ranks = ("first_reward",), ("updates",)
    first_reward: Tensor
    updates: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.moments = RunningMoments(torch.zeros(5), beta=0.005)  # of the columns in `observe`
        self.register_buffer("first_reward", torch.zeros(()))
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    def observe(self, steps: Steps, scaled_rewards: Tensor) -> None:
        rewards = steps.rewards
        varies = rewards != steps.packing.pack(steps.batch.rl2s[..., 0]).view_as(rewards)
        columns = torch.cat([rewards, scaled_rewards, varies, rewards > 0, steps.dones], dim=-1)
        self.moments.observe(columns.view(-1, 5), steps.acted.view(-1, 1))
        self.first_reward.lerp_(self.moments.mu[0], (self.updates < _FIRST_UPDATES).float())
        self.updates.add_(1)

    def forward(self, noise: Tensor, longest_episode: Tensor) -> tuple[Tensor, Tensor]:
        """Return the horizon as a multiple of the first, and the discount.

        `noise` runs from 0 for predictable rewards to 1.
        """
        reward, _, varying_share, paying_share, end_rate = self.moments.mu
        deviation = (self.moments.nu[0] - reward.square()).clamp(min=1e-30).sqrt()
        gain = ((reward - self.first_reward) / (_CLEAR_GAIN * deviation)).clamp(0, 1)
        # Shares are squared, so that only those near 1 have much effect.
        trust = (varying_share * (1 - noise)).square()
        grown = FIRST_HORIZON + trust * (1 - gain) * self.updates / _UPDATES_PER_STEP
        horizon = grown.minimum(longest_episode.clamp(FIRST_HORIZON, _LONGEST_HORIZON))
        ends = _END_WEIGHT * trust * paying_share.square() * end_rate
        return horizon / FIRST_HORIZON, 1 - (1 / horizon - ends).clamp(min=1 / _LONGEST_HORIZON)

    def mean_returns(self, gammas: Tensor) -> Tensor:
        """Return the (..., 1) value of an average step, in scaled rewards, for each discount."""
        _, scaled_reward, _, _, end_rate = self.moments.mu
        stop_rate = (1 - gammas * (1 - end_rate)).clamp(min=1 / _LONGEST_HORIZON)
        return (scaled_reward / stop_rate)[..., None]
