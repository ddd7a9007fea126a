"""Chooses the discount from the run's own data.

A short horizon learns fastest, but it prefers a quick gain to surviving, or to a slow gait.
"""

import torch
from torch import Tensor, nn

from amago_like.agent.steps import Steps
from amago_like.nets.layers.statistics import RunningMoments

FIRST_HORIZON, _LONGEST_HORIZON = 100, 1000  # steps, each 1 / (1 - gamma)
_GROWTH, _SHRINKAGE = 1.0, 0.1  # the most steps that an update adds to the horizon, or takes off it
_PATIENCE = 512  # updates that the first horizon gets to show a gain
_FIRST_UPDATES = 64  # whose rewards stand for an untrained policy's
_CLEAR_GAIN = 0.3  # in standard deviations of the reward
_END_WEIGHT = 2  # so that surviving comes first until episodes are a few horizons long


class AdaptiveDiscount(nn.Module):
    """Starts at 0.99, and may reach 0.999 in a task whose rewards vary at every step.

    After a while at 0.99, the horizon grows as long as the policy earns little more than it did
    untrained, and shrinks slowly once it earns clearly more. Where surviving pays, the rate of ends
    is subtracted from 1 - γ, since ends already discount. Rare or constant rewards hardly move it:
    they offer no quick gain to resist, and the discount is all that makes a shorter path better.
    """

    pure = fixed_shapes = True
    averaged_over_ranks, greatest_over_ranks = ("first_reward", "horizon"), ("updates",)
    first_reward: Tensor
    horizon: Tensor
    updates: Tensor

    def __init__(self) -> None:
        super().__init__()
        # These follow the columns that `observe` lists.
        self.moments = RunningMoments(torch.zeros(5), beta=0.005, has_prior=False)
        self.register_buffer("first_reward", torch.zeros(()))
        self.register_buffer("horizon", torch.tensor(float(FIRST_HORIZON)))
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    def observe(self, steps: Steps, scaled_rewards: Tensor) -> None:
        rewards = steps.rewards
        varies = rewards != steps.previous_rewards
        columns = [rewards, scaled_rewards, varies, rewards > 0, steps.dones]
        self.moments.observe(torch.cat(columns, dim=-1).view(-1, 5), steps.acted.view(-1, 1))
        self.first_reward.lerp_(self.moments.mu[0], (self.updates < _FIRST_UPDATES).float())
        self.updates.add_(1)

    def move_horizon(self, noise: Tensor, longest_episode: Tensor) -> None:
        """Take one update's step. `noise` runs from 0 for predictable rewards to 1."""
        reward = self.moments.mu[0]
        deviation = (self.moments.nu[0] - reward.square()).clamp(min=1e-30).sqrt()
        gain = (reward - self.first_reward) / (_CLEAR_GAIN * deviation)
        wanted = (_GROWTH * (1 - gain)).clamp(-_SHRINKAGE, _GROWTH)
        step = wanted * self._trust(noise) * (self.updates >= _PATIENCE)
        moved = (self.horizon + step).minimum(longest_episode)
        self.horizon.copy_(moved.clamp(FIRST_HORIZON, _LONGEST_HORIZON))

    def _trust(self, noise: Tensor) -> Tensor:
        """Return a number from 0 to 1 that is high if nearly all rewards vary, and predictably."""
        varying_share = self.moments.mu[2]
        return (varying_share * (1 - noise)).square()

    def forward(self, noise: Tensor) -> Tensor:
        """Return the discount."""
        *_, paying_share, end_rate = self.moments.mu
        ends = _END_WEIGHT * self._trust(noise) * paying_share.square() * end_rate
        return 1 - (1 / self.horizon - ends).clamp(min=1 / _LONGEST_HORIZON)

    def mean_returns(self, gammas: Tensor) -> Tensor:
        """Return the (..., 1) value of an average step, in scaled rewards, for each discount."""
        _, scaled_reward, _, _, end_rate = self.moments.mu
        stop_rate = (1 - gammas * (1 - end_rate)).clamp(min=1 / _LONGEST_HORIZON)
        return (scaled_reward / stop_rate)[..., None]
