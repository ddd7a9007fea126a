"""Imitation of an oracle (Ross et al., 2011), by a masked-diffusion planner or by cloning."""

from amago_like.methods.dagger.cloning import CloningAgent
from amago_like.methods.dagger.collector import Curriculum
from amago_like.methods.dagger.diffusion import MaskedDiffusion
from amago_like.methods.dagger.grids import GridTstepEncoder, MapEncoder
from amago_like.methods.dagger.labelling import DAgger
from amago_like.methods.dagger.planner import DiffusionPlanner

__all__ = [
    "CloningAgent",
    "Curriculum",
    "DAgger",
    "DiffusionPlanner",
    "GridTstepEncoder",
    "MapEncoder",
    "MaskedDiffusion",
]
