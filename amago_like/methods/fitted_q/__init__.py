"""Off-policy evaluation: it estimates a policy's return from another policy's logs."""

from amago_like.methods.fitted_q.agent import FittedQ

__all__ = ["FittedQ"]
