"""The actor-critic of the recipe `auto`, whose losses need no tuning to a task's scales."""

from typing import Any

from amago_like.agent.actor_critic import Agent
from amago_like.settings import configurable, gin_state
from amago_like.settings.gin_state import takes_settings_of

__all__ = ["AutoAgent"]

_DEFAULTS: dict[str, Any] = {
    "n_step": None,
    "td_lambda": 0.8,
    "list_actions": True,
    "greedy_temperature": 0.1,
    "target_entropy": -0.5,
    "direct_path": True,
    "use_target_actor": False,
}


@configurable("agent")
class AutoAgent(Agent):
    """`Agent` with other defaults: Q(λ) targets, a greedy actor and a direct path to the heads.

    It takes every setting of `Agent`, which may be bound on either class.
    """

    pure = fixed_shapes = True

    @takes_settings_of(Agent)
    def __init__(self, *args: Any, **settings: Any) -> None:
        bound = gin_state.bound(Agent)
        defaults = {name: value for name, value in _DEFAULTS.items() if name not in bound}
        super().__init__(*args, **defaults | settings)
        # Its stored weights hold this whether or not it is tuned.
        self.register_buffer("log_temperature", self.log_temperature)

    def init_actor_critic(self) -> None:
        super().init_actor_critic()
        if self.table is not None:
            # Its stored optimizers, which go by position, have the actor before the critics.
            self._modules["critics"] = self._modules.pop("critics")
