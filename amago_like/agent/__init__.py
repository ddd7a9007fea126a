"""The agent contract, and AMAGO's actor-critics."""

from amago_like.agent.actor_critic import Agent, Multigammas
from amago_like.agent.auto import AutoAgent
from amago_like.agent.base import BaseAgent
from amago_like.agent.explorer import Explorer
from amago_like.agent.filters import binary_filter, exp_filter, leaky_relu_filter, relative_filter
from amago_like.agent.multitask import MultiTaskAgent
from amago_like.contract import ActOutput, LossOutput, StepInput

__all__ = [
    "ActOutput",
    "Agent",
    "AutoAgent",
    "BaseAgent",
    "Explorer",
    "LossOutput",
    "MultiTaskAgent",
    "Multigammas",
    "StepInput",
    "binary_filter",
    "exp_filter",
    "leaky_relu_filter",
    "relative_filter",
]
