"""Behaviour cloning of an oracle, with the ordinary sequence agent."""

from typing import Any

from amago_like.agent import Agent
from amago_like.methods.dagger.collector import DAggerCollector
from amago_like.methods.dagger.replay import LabelledReplay
from amago_like.registry import register_agent
from amago_like.settings import configurable
from amago_like.settings.gin_state import takes_settings_of


@register_agent("cloning")
@configurable("methods.dagger")
class CloningAgent(Agent):
    """An `Agent`, with its settings and weights, trained only by cloning the oracle."""

    pure = fixed_shapes = True
    dataset_type = LabelledReplay
    collector_type = DAggerCollector

    @takes_settings_of(Agent)
    def __init__(self, *args: Any, **parts: Any) -> None:
        parts |= {"online_coeff": 0, "offline_coeff": 1, "entropy_coeff": 0, "fake_filter": True}
        super().__init__(*args, **parts)
