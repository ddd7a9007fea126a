"""The agent of AMAGO-2 (Grigsby et al., 2024), whose losses ignore the scale of rewards."""

from typing import Any

from torch import Tensor

from amago_like.agent.actor_critic import Agent
from amago_like.nets.critics import NCriticsTwoHot
from amago_like.registry import register_agent
from amago_like.settings import configurable
from amago_like.settings.gin_state import bound, takes_settings_of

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
    """Critics classify the return into bins, and the actor learns by filtered cloning.

    It takes `Agent`'s settings. One that is bound on `Agent` holds here too, unless it is also
    bound on this class.
    """

    critics: NCriticsTwoHot
    _expects_bins = True

    @takes_settings_of(Agent)
    def __init__(self, *args: Any, **settings: Any) -> None:
        defaults = {name: value for name, value in _DEFAULTS.items() if name not in bound(Agent)}
        super().__init__(*args, **defaults | settings)

    def _values(self, output: Tensor) -> Tensor:
        return self.critics.bin_dist_to_raw_vals(output)

    def _in_returns(self, values: Tensor) -> Tensor:
        return values

    def _critic_loss(self, output: Tensor, targets: Tensor) -> Tensor:
        labels = self.critics.raw_vals_to_labels(targets)
        return -(labels * output.log_softmax(-1)).sum(-1, keepdim=True)
