"""Saving and restoring weights, training state and settings."""

__all__: list[str] = []
