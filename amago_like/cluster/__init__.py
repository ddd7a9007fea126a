"""Training on a Ray cluster. Ray itself is imported only when a run starts."""

from amago_like.cluster.driver import train_on_ray
from amago_like.cluster.layout import RayCluster

__all__ = ["RayCluster", "train_on_ray"]
