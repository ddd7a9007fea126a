"""Loads and exports a trained policy, which acts without the trainer."""

from amago_like.policy.policy import Policy, export_policy, load_policy

__all__ = ["Policy", "export_policy", "load_policy"]
