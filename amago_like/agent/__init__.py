"""The agent contract, and AMAGO's actor-critics."""

from amago_like.agent.actor_critic import Agent, Multigammas
from amago_like.agent.base import BaseAgent
from amago_like.agent.filters import binary_filter, exp_filter, leaky_relu_filter
from amago_like.agent.multitask import MultiTaskAgent

__all__ = [
    "Agent",
    "BaseAgent",
    "MultiTaskAgent",
    "Multigammas",
    "binary_filter",
    "exp_filter",
    "leaky_relu_filter",
]
