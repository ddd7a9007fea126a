"""The names that AMAGO keeps in this module."""

from amago_like.engine.learning.optimizers import AdamWRel
from amago_like.envs.vector.pool import call_async_env
from amago_like.errors import AmagoWarning

__all__ = ["AdamWRel", "AmagoWarning", "call_async_env"]
