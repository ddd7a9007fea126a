"""Collects the next epoch's data while this epoch trains."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from amago_like.engine.acting.collection import Collector, CollectorHost, train_pool
from amago_like.engine.acting.pools import pooled_metrics
from amago_like.engine.acting.second_core import go_quiet, may_fork
from amago_like.engine.acting.worker import RolloutWorker
from amago_like.engine.distributed.exchange import LearnerStatus, Snapshot
from amago_like.envs.vector.histories import Histories
from amago_like.envs.vector.tally import StepSummary
from amago_like.errors import ConfigError, RunError, warn
from amago_like.forks import Fork, Pulse, portable
from amago_like.loading.replay.writer import MemoryWriter
from amago_like.system.seeding import borrowed_globals, seed_globals
from amago_like.trajectory import Trajectory

__all__: list[str] = []

_NAME = "The process that collects"
_POLL_SECONDS = 0.1
_RETIRED = (
    "Other envs collect in place of train_envs, an epoch ahead. To reach the training envs, set "
    "Speedups.second_core = False."
)

NewSteps = tuple[list[int], dict[int, Trajectory]]


class _Order(NamedTuple):
    """`weights` is None where the agent has them already."""

    weights: Snapshot | None
    version: int
    timesteps: int
    sample: bool
    exploration_steps: int
    reset: bool


@dataclass
class _Delivery:
    """One collection. After a `fault`, it holds what was finished before it."""

    trajectories: list[Trajectory] = field(default_factory=list)
    open_steps: list[NewSteps] = field(default_factory=list)
    histories: Histories = field(default_factory=lambda: ([], []))
    frames: Counter[str] = field(default_factory=Counter)
    steps: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    summary: StepSummary = field(default_factory=lambda: StepSummary({}, []))
    fault: Exception | None = None


class _OpenSteps(list[NewSteps]):
    def update_open(self, closed: list[int], new_steps: dict[int, Trajectory]) -> None:
        self.append((closed, new_steps))


class _Station:
    """Has envs of its own, and fills orders with them, in whichever process it is built."""

    def __init__(self, run: CollectorHost, wants_open_steps: bool) -> None:
        self._sink, self._open = MemoryWriter(), _OpenSteps()
        self._sink.open_store = self._open if wants_open_steps else None
        envs = train_pool(run, run.seed_for("envs", run.start_number), self._sink)
        main = run.rollout_worker
        self._worker = RolloutWorker(envs, main.runner, main.weights, main.seed_at)
        self.close = envs.close

    def fill(self, order: _Order) -> _Delivery:
        worker, envs, delivery = self._worker, self._worker.envs, _Delivery()
        frames, steps = envs.frames_by_env_name(), envs.steps
        try:
            if order.weights is not None:
                order.weights.load_into(worker.runner.agent)
            if order.reset or not steps:
                worker.reset()
            envs.set_exploration_steps(order.exploration_steps)
            rollout = worker.collect(order.timesteps, order.sample, order.version)
            delivery.histories, delivery.seconds = rollout
        except Exception as error:  # noqa: BLE001  (it is raised once the rest has been saved)
            delivery.fault = error
        envs.save_finished_trajs()
        delivery.trajectories, delivery.open_steps = self._sink.take(), list(self._open)
        delivery.frames, delivery.steps = envs.frames_by_env_name() - frames, envs.steps - steps
        delivery.summary = envs.tally.take()
        self._open.clear()
        return delivery


class AheadCollector(Collector):
    """Each epoch trains on data whose weights are one epoch older than with `Collector`.

    With a spare core, a fork collects. Without one, this process does the same work in turn, so a
    seed gives the same run. The run's own `train_envs` only show the spaces, and never step.

    Attributes:
        fork_has_worked: The envs have been stepped in a fork.
    """

    def __init__(self, experiment: CollectorHost) -> None:
        super().__init__(experiment)
        self._fork: Fork[_Order, _Delivery] | None = None
        self._station: _Station | None = None
        self._ordered: _Order | None = None
        self._delivery: _Delivery | None = None
        self._summary, self.fork_has_worked = StepSummary({}, []), False

    def collect(self) -> dict[str, float]:
        run = self.experiment
        if self._fork is None and self._station is None:
            self._open(may_fork(run))
        if self._ordered is None:
            self._order(run.progress.epoch)
        with run.progress.clock.timing("waiting"):
            delivery = self._await()
        if run.ranks.any(delivery is None) or delivery is None:  # the run is stopping
            return {}
        self._ordered = self._delivery = None
        self._store(delivery)
        self._summary = delivery.summary
        self.add_frames(
            Counter({name: n * run.action_repeat for name, n in delivery.frames.items()}),
            delivery.steps,
        )
        self._order(run.progress.epoch + 1)
        return pooled_metrics(run, delivery.histories)

    def _take_steps(self) -> StepSummary:
        summary, self._summary = self._summary, StepSummary({}, [])
        return summary

    def close(self) -> None:
        for part in (self._fork, self._station):
            if part is not None:
                part.close()
        self._fork = self._station = self._ordered = self._delivery = None

    def _open(self, forks: bool) -> None:
        self.experiment.train_envs.retire(_RETIRED)  # first, since an env may hold a port
        if forks:
            self._fork = Fork(_NAME, self._serving)
        else:
            with borrowed_globals(self._seed_of_globals(-1)):
                self._station = self._new_station()

    def _seed_of_globals(self, steps: int) -> int:
        """For envs that draw from numpy's or Python's own generator."""
        return self.experiment.seed_for("env globals", self.experiment.start_number, steps)

    def _new_station(self) -> _Station:
        writer = self.experiment.train_envs.writer
        return _Station(self.experiment, writer is not None and writer.open_store is not None)

    @contextmanager
    def _serving(self, pulse: Pulse) -> Iterator[Callable[[_Order], _Delivery]]:
        go_quiet(self.experiment, pulse)
        seed_globals(self._seed_of_globals(-1))
        with closing(self._new_station()) as station:

            def fill(order: _Order) -> _Delivery:
                seed_globals(self._seed_of_globals(order.exploration_steps))
                delivery = station.fill(order)
                return replace(delivery, fault=delivery.fault and portable(delivery.fault, _NAME))

            yield fill

    def _order(self, epoch: int) -> None:
        run, period = self.experiment, self.experiment.force_reset_train_envs_every
        self._ordered = _Order(
            Snapshot.of(run.policy, LearnerStatus()) if self._fork else None,
            run.weights_version,
            run.train_timesteps_per_epoch,
            run.sample_actions_train,
            run.progress.steps_per_env,
            reset=bool(period and epoch % period == 0),
        )
        if self._fork is not None:
            self._fork.ask(self._ordered)
        elif self._station is not None:
            seed = self._seed_of_globals(run.progress.steps_per_env)
            with borrowed_globals(seed):
                self._delivery = self._station.fill(self._ordered)
            for activity, seconds in self._delivery.seconds.items():
                run.progress.clock.by_activity[activity] += seconds

    def _await(self) -> _Delivery | None:
        run = self.experiment
        while self._delivery is None and self._fork and not run.stopper.stop_requested:
            if self.fork_has_worked:
                self._delivery = self._fork.answer(_POLL_SECONDS)
            elif fate := self._try_fork(self._fork):
                self._do_without_fork(fate)
            run.console.tick()
        return self._delivery

    def _try_fork(self, fork: Fork[_Order, _Delivery]) -> str | None:
        """Poll for its first delivery. Returns what has gone wrong, if anything has."""
        try:
            delivery = fork.answer(_POLL_SECONDS)
        except (ConfigError, RunError) as error:
            return str(error)
        if delivery is None:
            return f"{_NAME} gave nothing for a minute." if fork.is_silent else None
        if delivery.fault is not None:
            return str(delivery.fault)
        self._delivery, self.fork_has_worked = delivery, True
        return None

    def _do_without_fork(self, fate: str) -> None:
        """A library that keeps threads, as JAX and some renderers do, does not survive a fork."""
        self.close()
        self._open(forks=False)
        self._order(self.experiment.progress.epoch)
        if self._delivery and self._delivery.fault is None:  # or the fork was not to blame
            warn(
                f"{fate.strip()}\nThe env does not work in a fork, so this process collects. "
                "To have it do so from the start, set Speedups.second_core = False."
            )

    def _store(self, delivery: _Delivery) -> None:
        if (writer := self.experiment.train_envs.writer) is not None:
            for new_steps in delivery.open_steps:
                assert writer.open_store is not None
                writer.open_store.update_open(*new_steps)
            writer.write(delivery.trajectories)
        if delivery.fault is not None:
            raise delivery.fault


def describe_second_core(collector: Collector, why_not: str | None) -> list[str]:
    """For the start-up summary."""
    if not isinstance(collector, AheadCollector):
        return [f"no second process collects, since {why_not}"] if why_not else []
    if may_fork(collector.experiment):
        return ["a second process collects while this one trains"]
    return ["collecting and training take turns on one core"]
