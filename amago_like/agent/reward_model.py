"""Measures, all through a run, how much of the reward the latest step leaves unexplained.

What is unexplained is either noise, or lies further in the past. Both call for whole episodes,
short traces and a cautious policy, so the learner need not tell them apart.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from amago_like.agent.discount import FIRST_HORIZON, AdaptiveDiscount
from amago_like.agent.end_penalty import EndPenaltyCap
from amago_like.agent.steps import Steps
from amago_like.nets.ff import MLP
from amago_like.nets.layers.activations import symlog
from amago_like.nets.layers.calibration import max_over_ranks
from amago_like.nets.layers.statistics import RunningMoments

_WIDTH = 64
_UPDATES_TO_FIT, _FADING = 128, 1e-4  # of `past_need`; it fades by this much at each update
_LEAST_VARIANCE = 0.05  # as a share of the mean square, so that a constant reward counts as known
_FULL_NOISE = 0.25  # the error on rewards that are coin tosses between 0 and 1 is about this


class Adaptation(NamedTuple):
    """What the learner takes from the rewards so far.

    Attributes:
        memory_need: From 0 to 1, for the share of the reward's variance that is unexplained.
        noise: From 0 to 1, for the error on a typical step. It is small if rewards are rare.
        stretch: From 1 to 10: the horizon of the policy that acts, as a multiple of the first.
        discounts: (G,), of which the last is that policy's.
        offsets: (G, 1): what the longer horizon adds to an average value, in scaled rewards.
    """

    memory_need: Tensor
    noise: Tensor
    stretch: Tensor
    discounts: Tensor
    offsets: Tensor


class RewardModel(nn.Module):
    """Predicts each reward from one token and the action: with and without knowing of an end.

    Args:
        adapts_discount: If false, the discounts stay as they are given.

    Attributes:
        past_need: The need that very noisy rewards have shown, which fades slowly. A policy that
            has learned to remember can make its rewards predictable, and still need its memory.
        latest_time: The greatest time index that any batch has held.
    """

    pure = fixed_shapes = True
    averaged_over_ranks, greatest_over_ranks = ("past_need",), ("latest_time",)
    past_need: Tensor
    latest_time: Tensor

    def __init__(self, token_dim: int, action_dim: int, adapts_discount: bool = True) -> None:
        super().__init__()
        self.adapts_discount = adapts_discount
        self.net = MLP(token_dim, _WIDTH, 1, 3 * (2 + action_dim), "relu", "layer")
        for parameter in self.net.output.parameters():
            nn.init.zeros_(parameter)
        # These follow the reward and both errors. Until the first batch, nothing is explained.
        self.moments = RunningMoments(torch.ones(3), beta=0.02, has_prior=False)
        self.discount = AdaptiveDiscount()
        self.end_penalty_cap = EndPenaltyCap()
        self.register_buffer("past_need", torch.zeros(()))
        self.register_buffer("latest_time", torch.zeros((), dtype=torch.int64))

    def adaptation(self, gammas: Tensor) -> Adaptation:
        """Return what follows from the rewards so far, for an agent with these (G,) discounts."""
        memory_need, noise = self.need_and_noise()
        stretch, discounts = torch.ones_like(noise), gammas
        if self.adapts_discount:
            stretch = self.discount.horizon / FIRST_HORIZON
            discounts = torch.cat([gammas[:-1], self.discount(noise)[None]])
        first, now = self.discount.mean_returns(torch.stack([gammas, discounts]))
        return Adaptation(memory_need, noise, stretch, discounts, now - first)

    def need_and_noise(self) -> tuple[Tensor, Tensor]:
        """Return the first two fields of `Adaptation`."""
        mean, (square, _, error_knowing_ends) = self.moments.mu[0], self.moments.nu
        noise = self._noise()
        variance = (square - mean.square()).clamp(min=0) + _LEAST_VARIANCE * square + 1e-8
        # A rare crash is a surprise in any task, so an end is taken as known unless it is common.
        unexplained = _ramp(error_knowing_ends / variance, 0.3, 0.6)
        return unexplained.maximum(_ramp(noise, 0.4, 0.8)).maximum(self.past_need), noise

    def _noise(self) -> Tensor:
        return (self.moments.nu[1] / _FULL_NOISE).clamp(max=1)

    def loss(self, steps: Steps, tokens: Tensor, rewards: Tensor) -> Tensor:
        """Return the squared error on (1, T, 1, 1) scaled rewards. It trains no encoder."""
        actions, ends = steps.actions, steps.dones[..., 0]
        action_energy = actions.square().mean(-1, keepdim=True)
        terms = torch.cat([torch.ones_like(action_energy), action_energy, actions], dim=-1)
        weights = self.net(tokens.detach()).float().unflatten(-1, (3, -1))
        blind_to_end, if_ongoing, if_last = (weights * terms.unsqueeze(2)).sum(-1).unbind(-1)
        knowing_end = if_ongoing.lerp(if_last, ends[..., 0])
        targets = symlog(rewards.flatten(1))  # so that a rare crash does not outweigh all else
        errors = torch.cat([blind_to_end, knowing_end]) + self.moments.mu[0] - targets
        if self.training:
            self.moments.observe(torch.cat([targets, errors]).T, steps.acted.view(-1, 1))
            self.discount.observe(steps, rewards)
            self.latest_time.copy_(max_over_ranks(self.latest_time.maximum(steps.times.max())))
            noise, is_fitted = self._noise(), self.discount.updates > _UPDATES_TO_FIT
            shown = _ramp(noise, 0.7, 0.9) * is_fitted
            self.past_need.copy_(shown.maximum(self.past_need - _FADING))
            if self.adapts_discount:
                self.discount.move_horizon(noise, self.latest_time)
        return steps.mean(errors.T[None].square())

    def ends_with_time_limit(self, steps: Steps, memory_need: Tensor) -> Tensor:
        """Return `steps.dones`, with the last step of the longest episodes as a partial end.

        No update ever corrects the value at the time limit. A policy that leans on its memory can
        tell that state apart, and would learn to seek whatever the critics imagine there.
        """
        at_limit = steps.times.view(1, -1, 1, 1) + 1 >= self.latest_time
        return steps.dones.maximum(at_limit * memory_need)


def _ramp(value: Tensor, start: float, stop: float) -> Tensor:
    """Rise from 0 to 1 as `value` goes from `start` to `stop`."""
    return ((value - start) / (stop - start)).clamp(0, 1)
