"""The agent of AMAGO-2 (Grigsby et al., 2024), whose losses ignore the scale of rewards."""

from typing import Any

from torch import Tensor

from amago_like.agent.actor_critic import Agent
from amago_like.errors import ConfigError
from amago_like.nets.actor_critic.critics import NCriticsTwoHot
from amago_like.registry import register_agent
from amago_like.settings import configurable
from amago_like.settings.gin_state import takes_settings_of

__all__ = ["MultiTaskAgent"]

_DEFAULTS: dict[str, Any] = {
    "online_coeff": 0.0,
    "offline_coeff": 1.0,
    "num_actions_for_value_in_actor_loss": 3,
    "critic_type": NCriticsTwoHot,
}


@register_agent("multitask")
@configurable("agent")
class MultiTaskAgent(Agent):
    """Two-hot distributional critics, and an actor that learns by filtered behaviour cloning.

    It takes `Agent`'s settings. One that is bound on `Agent` holds here too, except for the four
    above, which are what sets this agent apart and so must be bound on this class.
    """

    critics: NCriticsTwoHot
    pure = fixed_shapes = True
    _expects_bins = True

    @takes_settings_of(Agent)
    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **_DEFAULTS | settings)
        if self.reward_multiplier is None and self.critics.has_own_bounds:
            raise ConfigError(
                "Return bounds are in rewards times the multiplier, which is being worked out "
                "from the data. Set Agent.reward_multiplier to a number."
            )

    def _values(self, output: Tensor) -> Tensor:
        return self.critics.bin_dist_to_raw_vals(output)

    def _in_returns(self, values: Tensor) -> Tensor:
        return values

    def _critic_loss(self, output: Tensor, targets: Tensor) -> Tensor:
        labels = self.critics.raw_vals_to_labels(targets)
        return -(labels * output.log_softmax(-1)).sum(-1, keepdim=True)
