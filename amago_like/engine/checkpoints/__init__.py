"""Saving and restoring weights, training state and settings."""
