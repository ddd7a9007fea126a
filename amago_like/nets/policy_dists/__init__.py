"""From an actor's raw outputs to action distributions. Actions are in stored form, (..., A)."""

from amago_like.nets.policy_dists.base import DiscreteLikeContinuous, PolicyOutput
from amago_like.nets.policy_dists.continuous import (
    GMM,
    Beta,
    TanhGaussian,
    softplus_above,
    tanh_bounded_log,
)
from amago_like.nets.policy_dists.discrete import Discrete, Multibinary, MultiDiscrete

__all__ = [
    "GMM",
    "Beta",
    "Discrete",
    "DiscreteLikeContinuous",
    "MultiDiscrete",
    "Multibinary",
    "PolicyOutput",
    "TanhGaussian",
    "softplus_above",
    "tanh_bounded_log",
]
