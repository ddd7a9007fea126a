"""Two-hot encoding: a number as weights on the two bins around it (Hafner et al., 2023)."""

import torch
from torch import Tensor


def two_hot(values: Tensor, bins: Tensor) -> tuple[Tensor, Tensor]:
    """Encode (..., k) values over ascending `bins`. Those out of range go to the end bins.

    Returns the (..., 2k) indices of the lower bins and then the upper ones, and the (..., k)
    weights of the upper ones.
    """
    upper = torch.bucketize(values.contiguous(), bins).clamp(1, len(bins) - 1)
    lower = upper - 1
    weight = ((values - bins[lower]) / (bins[upper] - bins[lower])).clamp(0, 1)
    return torch.cat([lower, upper], -1), weight
