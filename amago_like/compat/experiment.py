"""The attributes and hooks of AMAGO's `Experiment` that other parts hold here."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from amago_like.contract import State
from amago_like.system.overrides import overrides

if TYPE_CHECKING:
    from amago_like.agent import BaseAgent
    from amago_like.engine.acting.worker import RolloutWorker
    from amago_like.engine.run.schedule import Progress
    from amago_like.loading import Batch


class AmagoAttributes:
    """A mixin of `Experiment` that passes each of them on to the part that holds it."""

    progress: "Progress"
    rollout_worker: "RolloutWorker"
    policy: "BaseAgent"
    critic_loss_weight: float | None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "sample_actions" and value is not None:
            vars(self).update(sample_actions_train=value, sample_actions_val=value)
        elif name == "critic_loss_weight" and value is not None and "policy" in vars(self):
            vars(self.policy)[name] = value
        elif name == "train_envs" and "rollout_worker" in vars(self):
            self.rollout_worker.use_envs(value)

    @property
    def epoch(self) -> int:
        return self.progress.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.progress.go_to_epoch(epoch)

    @property
    def grad_update_counter(self) -> int:
        return self.progress.updates

    @grad_update_counter.setter
    def grad_update_counter(self, updates: int) -> None:
        self.progress.updates = updates

    @property
    def hidden_state(self) -> State:
        """The recurrent state in the training envs. None stands for a fresh one."""
        return self.rollout_worker.state if "rollout_worker" in vars(self) else None

    @hidden_state.setter
    def hidden_state(self, state: State) -> None:
        if "rollout_worker" in vars(self):
            self.rollout_worker.state = state

    def edit_actor_mask(self, batch: "Batch", actor_loss: Tensor, pad_mask: Tensor) -> Tensor:
        """An override takes the place of the agent's hook of this name."""
        return type(self.policy).edit_actor_mask(self.policy, batch, actor_loss, pad_mask)

    def edit_critic_mask(
        self, batch: "Batch", critic_loss: Tensor | None, pad_mask: Tensor
    ) -> Tensor:
        """An override takes the place of the agent's hook of this name."""
        return type(self.policy).edit_critic_mask(self.policy, batch, critic_loss, pad_mask)

    def _pass_amago_settings_to_agent(self) -> None:
        """AMAGO 3.1 has a loss weight and two hooks on the experiment, and 3.3 on the agent."""
        given, own = self.critic_loss_weight, getattr(self.policy, "critic_loss_weight", None)
        self.critic_loss_weight = own if given is None else given
        for hook in overrides(self, AmagoAttributes, "edit_actor_mask", "edit_critic_mask"):
            vars(self.policy)[hook] = getattr(self, hook)
