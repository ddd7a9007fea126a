"""Networks, in plain PyTorch: they need no Accelerator and no parsed gin file."""

from amago_like.nets import (
    actor_critic,
    ff,
    policy_dists,
    traj_encoders,
    transformer,
    tstep_encoders,
    utils,
)
from amago_like.nets.traj_encoders import TrajEncoder
from amago_like.nets.tstep_encoders import TstepEncoder

__all__ = [
    "TrajEncoder",
    "TstepEncoder",
    "actor_critic",
    "ff",
    "policy_dists",
    "traj_encoders",
    "transformer",
    "tstep_encoders",
    "utils",
]
