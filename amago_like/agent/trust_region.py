"""Keeps an actor's unbounded actions among the amounts that its critics have seen."""

import numpy as np
import torch
from torch import Tensor, nn

from amago_like.spaces.ranges import UNBOUNDED_NOISE_SCALE


class TrustRegion(nn.Module):
    """A penalty on actions beyond the least and the greatest of those in the batch.

    A critic that has only seen that more is better says so of any amount. An actor would follow it
    through many orders of magnitude before the next episodes could correct it. With the penalty,
    the range grows only as fast as exploration widens it.

    Args:
        unbounded: Marks the entries of a stored action that have no bound to stop them.
    """

    pure = fixed_shapes = True
    unbounded: Tensor

    def __init__(self, unbounded: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("unbounded", torch.tensor(unbounded), persistent=False)

    def forward(self, proposed: Tensor, taken: Tensor) -> Tensor:
        """Map (1, T, G, A) proposed actions and (1, T, A) stored ones to (1, T, G, 1) penalties."""
        inside = proposed.clamp(taken.amin((0, 1)), taken.amax((0, 1)))
        excess = (proposed - inside.detach()) * self.unbounded / UNBOUNDED_NOISE_SCALE
        return excess.square().sum(-1, keepdim=True)
