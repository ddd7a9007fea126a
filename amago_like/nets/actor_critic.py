"""The names that AMAGO keeps in this module."""

from amago_like.nets.actors import Actor, BaseActorHead, ResidualActor
from amago_like.nets.critics import BaseCriticHead, NCritics, NCriticsTwoHot
from amago_like.nets.statistics import PopArtLayer

__all__ = [
    "Actor",
    "BaseActorHead",
    "BaseCriticHead",
    "NCritics",
    "NCriticsTwoHot",
    "PopArtLayer",
    "ResidualActor",
]
