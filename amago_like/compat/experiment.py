"""The settings and hooks that AMAGO 3.1 has on `Experiment`, and that 3.3 has elsewhere."""

from typing import Any

from torch import Tensor, nn

from amago_like.system.overrides import overrides


class AmagoAttributes:
    """A mixin of `Experiment` that passes each of them on."""

    policy: nn.Module
    critic_loss_weight: float | None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "sample_actions" and value is not None:
            vars(self).update(sample_actions_train=value, sample_actions_val=value)
        elif name == "critic_loss_weight" and value is not None and "policy" in vars(self):
            vars(self.policy)[name] = value

    def _pass_amago_settings_to_agent(self) -> None:
        given, own = self.critic_loss_weight, getattr(self.policy, "critic_loss_weight", None)
        self.critic_loss_weight = own if given is None else given
        for hook in overrides(self, AmagoAttributes, "edit_actor_mask", "edit_critic_mask"):
            vars(self.policy)[hook] = getattr(self, hook)

    def edit_actor_mask(self, batch: object, actor_loss: Tensor, pad_mask: Tensor) -> Tensor:
        """An override takes the place of the agent's hook of this name."""
        agent_type: Any = type(self.policy)
        return agent_type.edit_actor_mask(self.policy, batch, actor_loss, pad_mask)

    def edit_critic_mask(
        self, batch: object, critic_loss: Tensor | None, pad_mask: Tensor
    ) -> Tensor:
        """An override takes the place of the agent's hook of this name."""
        agent_type: Any = type(self.policy)
        return agent_type.edit_critic_mask(self.policy, batch, critic_loss, pad_mask)
