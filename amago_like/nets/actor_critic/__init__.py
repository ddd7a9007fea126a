"""The names that AMAGO keeps in this module."""

from amago_like.nets.actor_critic.actors import Actor, BaseActorHead, ResidualActor
from amago_like.nets.actor_critic.critics import BaseCriticHead, NCritics, NCriticsTwoHot
from amago_like.nets.layers.statistics import PopArtLayer

__all__ = [
    "Actor",
    "BaseActorHead",
    "BaseCriticHead",
    "NCritics",
    "NCriticsTwoHot",
    "PopArtLayer",
    "ResidualActor",
]
