"""Timestep encoders: one observation, with the last reward and action, to one vector."""

from amago_like.nets.tstep_auto import AutoTstepEncoder
from amago_like.nets.tstep_base import Observations, TstepEncoder, is_ours, require_key
from amago_like.nets.tstep_cnn import CNNTstepEncoder
from amago_like.nets.tstep_ff import FFTstepEncoder, FlatObservations

__all__ = [
    "AutoTstepEncoder",
    "CNNTstepEncoder",
    "FFTstepEncoder",
    "FlatObservations",
    "Observations",
    "TstepEncoder",
    "is_ours",
    "require_key",
]
