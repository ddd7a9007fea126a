"""Networks, in plain PyTorch: they need no Accelerator and no parsed gin file."""

from amago_like.nets import (
    actor_critic,
    cnn,
    contract,
    ff,
    goal_embedders,
    policy_dists,
    traj_encoders,
    transformer,
    tstep_encoders,
    utils,
)
from amago_like.nets.contract import check_traj_encoder
from amago_like.nets.traj_encoders import TrajEncoder
from amago_like.nets.tstep_encoders import TstepEncoder

__all__ = [
    "TrajEncoder",
    "TstepEncoder",
    "actor_critic",
    "check_traj_encoder",
    "cnn",
    "contract",
    "ff",
    "goal_embedders",
    "policy_dists",
    "traj_encoders",
    "transformer",
    "tstep_encoders",
    "utils",
]
