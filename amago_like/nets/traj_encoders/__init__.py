"""Trajectory encoders: causal sequence models that give the agent its memory."""

from amago_like.nets.traj_encoders.base import TrajEncoder
from amago_like.nets.traj_encoders.ff import FFTrajEncoder, IdentityTrajEncoder
from amago_like.nets.traj_encoders.mamba import MambaTrajEncoder
from amago_like.nets.traj_encoders.rnn import GRUTrajEncoder, LSTMTrajEncoder, MinGRUTrajEncoder
from amago_like.nets.traj_encoders.transformer import TformerTrajEncoder

__all__ = [
    "FFTrajEncoder",
    "GRUTrajEncoder",
    "IdentityTrajEncoder",
    "LSTMTrajEncoder",
    "MambaTrajEncoder",
    "MinGRUTrajEncoder",
    "TformerTrajEncoder",
    "TrajEncoder",
]
