"""The members of `Experiment` that exist for AMAGO's scripts, or under a released name."""

from typing import Any

from torch import Tensor

from amago_like.agent import BaseAgent
from amago_like.contract import State
from amago_like.engine.acting.worker import RolloutWorker
from amago_like.engine.run.options import Options
from amago_like.engine.run.schedule import Progress
from amago_like.loading import Batch

__all__: list[str] = []


class AmagoAliases(Options):
    """Each passes what it is given on to the part that now holds it."""

    progress: Progress
    worker: RolloutWorker
    _agent: BaseAgent

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "sample_actions" and value is not None:
            self.sample_actions_train = self.sample_actions_val = value
        elif name == "critic_loss_weight" and value is not None and "_agent" in vars(self):
            vars(self._agent)[name] = value
        elif name == "train_envs" and "worker" in vars(self):
            self.worker.envs = value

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
        """The recurrent state in the training envs. None is a fresh one."""
        return self.worker.state if "worker" in vars(self) else None

    @hidden_state.setter
    def hidden_state(self, state: State) -> None:
        if "worker" in vars(self):
            self.worker.state = state

    def edit_actor_mask(self, batch: Batch, actor_loss: Tensor, pad_mask: Tensor) -> Tensor:
        """An override takes the place of the agent's hook of this name."""
        return type(self._agent).edit_actor_mask(self._agent, batch, actor_loss, pad_mask)

    def edit_critic_mask(
        self, batch: Batch, critic_loss: Tensor | None, pad_mask: Tensor
    ) -> Tensor:
        """An override takes the place of the agent's hook of this name."""
        return type(self._agent).edit_critic_mask(self._agent, batch, critic_loss, pad_mask)

    def _adopt_agent(self, agent: BaseAgent) -> None:
        """AMAGO 3.1 has a loss weight and two hooks on the experiment, and 3.3 on the agent."""
        self._agent, given = agent, self.critic_loss_weight
        own = getattr(agent, "critic_loss_weight", None)
        self.critic_loss_weight = own if given is None else given
        for hook in ("edit_actor_mask", "edit_critic_mask"):
            if getattr(getattr(self, hook), "__func__", None) is not getattr(AmagoAliases, hook):
                vars(agent)[hook] = getattr(self, hook)
