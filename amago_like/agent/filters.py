"""Weights for filtered behaviour cloning, as functions of the advantage."""

import torch
import torch.nn.functional as F
from torch import Tensor

from amago_like.settings import configurable

__all__ = ["binary_filter", "exp_filter", "leaky_relu_filter", "relative_filter"]


def _clamp(x: Tensor, low: float | None, high: float | None) -> Tensor:
    return x if low is None and high is None else x.clamp(low, high)


@configurable("agent")
def binary_filter(adv: Tensor, threshold: float = 0.0) -> Tensor:
    """Clone only actions that beat the policy, as in CRR (Wang et al., 2020).

    Args:
        threshold: The advantage that an action must exceed.
    """
    return adv > threshold


@configurable("agent")
def exp_filter(
    adv: Tensor,
    beta: float = 1.0,
    clip_adv_low: float | None = None,
    clip_adv_high: float | None = None,
    clip_weights_low: float | None = 1e-7,
    clip_weights_high: float | None = None,
) -> Tensor:
    """exp(beta * adv). The advantage is in scaled returns, divided by 10 for `Agent`.

    Args:
        beta: Inverse temperature, as in advantage-weighted regression.
        clip_adv_low, clip_adv_high: Bounds on the advantage, before the exponential; or None.
        clip_weights_low, clip_weights_high: Bounds on the resulting weight; or None.
    """
    weights = torch.exp(beta * _clamp(adv, clip_adv_low, clip_adv_high))
    return _clamp(weights, clip_weights_low, clip_weights_high)


@configurable("agent")
def relative_filter(adv: Tensor, beta: float = 1.0) -> Tensor:
    """exp(beta * z), where z is the advantage standardised over the batch and held within ±2.

    No weight reaches 0, so a policy that strays to actions which the critics overrate is pulled
    back to the data. With `binary_filter`, it would stop learning there.

    Args:
        beta: Inverse temperature; 0 is plain cloning.
    """
    deviation, mean = torch.std_mean(adv, dim=(0, 1), keepdim=True, correction=0)
    return torch.exp(beta * ((adv - mean) / (deviation + 1e-8)).clamp(-2, 2))


@configurable("agent")
def leaky_relu_filter(
    adv: Tensor,
    beta: float = 2.0,
    tau: float = 0.01,
    neg_slope: float = 0.05,
    target_f0: float = 0.01,
    clip_weights_low: float | None = 1e-7,
    clip_weights_high: float | None = 10.0,
    add_binary: bool = True,
) -> Tensor:
    """Linear above an advantage of `tau`, nearly flat below it, and `target_f0` at 0.

    Args:
        beta: Temperature: above `tau`, the weight rises by 1 / `beta` for each unit of advantage.
        tau: The advantage at which the slope changes.
        neg_slope: The slope below `tau`, as a fraction of the slope above it.
        target_f0: The weight at an advantage of 0.
        clip_weights_low, clip_weights_high: Bounds on that weight; or None.
        add_binary: After clipping, add `binary_filter` of the advantage.
    """
    weights = target_f0 + neg_slope * tau / beta + F.leaky_relu((adv - tau) / beta, neg_slope)
    weights = _clamp(weights, clip_weights_low, clip_weights_high)
    return weights + binary_filter(adv) if add_binary else weights
