"""The members of `Experiment` that exist for AMAGO's scripts, or under a released name."""

from dataclasses import replace
from typing import Any, Generic, Protocol, TypeVar, cast

from torch import Tensor, nn

from amago_like.agent import BaseAgent
from amago_like.contract import State
from amago_like.engine.acting.worker import RolloutWorker
from amago_like.engine.distributed.exchange import LearnerStatus
from amago_like.engine.run.options import Options
from amago_like.engine.run.role import Backends, Role
from amago_like.engine.run.schedule import Progress
from amago_like.loading import Batch, TrajectoryWriter

__all__: list[str] = []

T = TypeVar("T")


class Exchange(Protocol):
    """The released way to replace the run folder: a weight channel and a sink in one."""

    def open_writer(self, save_trajs_as: str, sole_reader: bool) -> TrajectoryWriter | None: ...
    def publish(self, agent: nn.Module, status: LearnerStatus) -> None: ...
    def has_news(self) -> bool: ...
    def fetch(self, agent: nn.Module) -> LearnerStatus | None: ...


class _ExchangedWeights:
    def __init__(self, exchange: Exchange) -> None:
        self.publish, self.fetch = exchange.publish, exchange.fetch
        self.has_new_weights = exchange.has_news


class _ShortName(Generic[T]):
    """Reads another attribute, unless a subclass has taken this name for its own."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, run: object, _: type) -> T:
        return cast(T, self) if run is None else getattr(run, self._name)


class AmagoAliases(Options):
    """Each passes what it is given on to the part that now holds it."""

    progress: Progress
    rollout_worker: RolloutWorker
    run_backends: Backends
    other_exchange: Exchange | None
    _agent: BaseAgent

    role = _ShortName[Role]("process_role")
    backends = _ShortName[Backends]("run_backends")
    worker = _ShortName[RolloutWorker]("rollout_worker")

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "sample_actions" and value is not None:
            self.sample_actions_train = self.sample_actions_val = value
        elif name == "critic_loss_weight" and value is not None and "_agent" in vars(self):
            vars(self._agent)[name] = value
        elif name == "backends" and isinstance(value, Backends):
            self.run_backends = vars(self).pop(name)
        elif name == "train_envs" and "rollout_worker" in vars(self):
            self.rollout_worker.envs = value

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
        return self.rollout_worker.state if "rollout_worker" in vars(self) else None

    @hidden_state.setter
    def hidden_state(self, state: State) -> None:
        if "rollout_worker" in vars(self):
            self.rollout_worker.state = state

    def edit_actor_mask(self, batch: Batch, actor_loss: Tensor, pad_mask: Tensor) -> Tensor:
        """An override takes the place of the agent's hook of this name."""
        return type(self._agent).edit_actor_mask(self._agent, batch, actor_loss, pad_mask)

    def edit_critic_mask(
        self, batch: Batch, critic_loss: Tensor | None, pad_mask: Tensor
    ) -> Tensor:
        """An override takes the place of the agent's hook of this name."""
        return type(self._agent).edit_critic_mask(self._agent, batch, critic_loss, pad_mask)

    def _adopt_exchange(self, sole_reader: bool) -> None:
        if (exchange := self.other_exchange) is not None:
            sink = exchange.open_writer(self.save_trajs_as, sole_reader) if self.collects else None
            weights = _ExchangedWeights(exchange)
            self.run_backends = replace(self.run_backends, weights=weights, sink=sink)

    def _adopt_agent(self, agent: BaseAgent) -> None:
        """AMAGO 3.1 has a loss weight and two hooks on the experiment, and 3.3 on the agent."""
        self._agent, given = agent, self.critic_loss_weight
        own = getattr(agent, "critic_loss_weight", None)
        self.critic_loss_weight = own if given is None else given
        for hook in ("edit_actor_mask", "edit_critic_mask"):
            if getattr(getattr(self, hook), "__func__", None) is not getattr(AmagoAliases, hook):
                vars(agent)[hook] = getattr(self, hook)
