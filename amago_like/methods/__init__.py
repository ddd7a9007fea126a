"""Learning methods other than the default. Importing this package registers them with gin."""

from amago_like.methods import dreamer, ppo

__all__ = ["dreamer", "ppo"]
