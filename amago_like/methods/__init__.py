"""Learning methods other than the default. Importing this package registers them with gin."""

from amago_like.methods import dagger, dreamer, fitted_q, ppo, video

__all__ = ["dagger", "dreamer", "fitted_q", "ppo", "video"]
