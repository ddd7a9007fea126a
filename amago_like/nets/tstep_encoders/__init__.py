"""Timestep encoders: one observation, with the last reward and action, to one vector."""

from amago_like.nets.tstep_encoders.auto import AutoTstepEncoder
from amago_like.nets.tstep_encoders.base import Observations, TstepEncoder, require_key
from amago_like.nets.tstep_encoders.cnn import CNNTstepEncoder
from amago_like.nets.tstep_encoders.ff import FFTstepEncoder, FlatObservations

__all__ = [
    "AutoTstepEncoder",
    "CNNTstepEncoder",
    "FFTstepEncoder",
    "FlatObservations",
    "Observations",
    "TstepEncoder",
    "require_key",
]
