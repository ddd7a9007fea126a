"""Chooses the discount from the run's own data.

A short horizon learns fastest, but it prefers a quick gain to surviving, and hovering to landing.
"""

import torch
from torch import Tensor, nn

from amago_like.agent.steps import Steps
from amago_like.nets.layers.statistics import RunningMoments

FIRST_HORIZON, _LONGEST_HORIZON = 100, 1000  # steps, each 1 / (1 - gamma)
_UPDATES_PER_STEP = 16  # of horizon that is gained


class AdaptiveDiscount(nn.Module):
    """Starts at 0.99, and may reach 0.999 in a task whose rewards are dense and predictable.

    The horizon grows with the updates, up to the longest episode. Where surviving pays, an end cuts
    a return off as the discount does, so the rate of ends is taken off the discount's own share.
    Rare rewards keep 0.99, since the discount is then all that makes a shorter path better.
    """

    pure = fixed_shapes = True
    greatest_over_ranks = ("updates",)
    updates: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.rates = RunningMoments(torch.zeros(3), beta=0.005)  # of rewards, gains and ends
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    def observe(self, steps: Steps) -> None:
        events = torch.cat([steps.rewards != 0, steps.rewards > 0, steps.dones], dim=-1)
        self.rates.observe(events.view(-1, 3), steps.acted.view(-1, 1))
        self.updates.add_(1)

    def forward(self, noise: Tensor, longest_episode: Tensor) -> Tensor:
        """Return the discount. `noise` runs from 0 for predictable rewards to 1."""
        reward_rate, gain_rate, end_rate = self.rates.mu
        trust = reward_rate * (1 - noise)
        grown = FIRST_HORIZON + trust * self.updates / _UPDATES_PER_STEP
        horizon = grown.minimum(longest_episode.clamp(min=FIRST_HORIZON))
        # Squared, so that only a task in which nearly every step pays loses its discount.
        ends = (gain_rate * (1 - noise)).square() * end_rate
        return 1 - (1 / horizon - ends).clamp(min=1 / _LONGEST_HORIZON)
