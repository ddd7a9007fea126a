"""Compares the returns that the critic predicted for recent episodes with the real ones."""

from collections.abc import Sequence

import numpy as np
import torch

from amago_like.agent import BaseAgent
from amago_like.engine.graphs.recording import keeping_generators
from amago_like.envs.vector.tally import Opening
from amago_like.hindsight import FrozenTraj
from amago_like.loading import RLData, RLData_pad_collate

PREDICTED, REAL, DISCOUNT = "Predicted Return", "Discounted Return", "Discount"


@torch.no_grad()
def predicted_and_real(
    agent: BaseAgent, openings: Sequence[Opening], device: torch.device
) -> dict[str, float]:
    """Return both mean discounted returns, in reward units. An agent with no critic has none."""
    if not agent.is_pure:  # an extra pass might change what a user's module keeps
        return {}
    firsts = [RLData.from_frozen(FrozenTraj.copy_of(one.first)) for one in openings]
    with keeping_generators(device):
        found = agent.eval().first_values(RLData_pad_collate(firsts).to(device))
    if found is None:
        return {}
    values, gamma = found
    real = [one.rewards @ gamma ** np.arange(len(one.rewards)) for one in openings]
    return {PREDICTED: float(values.mean()), REAL: float(np.mean(real)), DISCOUNT: gamma}
