"""The rollout worker's back end that collects the next epoch's data while this epoch trains."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

from amago_like.engine.acting.worker import (
    Interact,
    RolloutRequest,
    RolloutResult,
    RolloutWorker,
    Surroundings,
)
from amago_like.engine.distributed.exchange import Snapshot
from amago_like.engine.run.schedule import Progress
from amago_like.envs import EnvPool
from amago_like.envs.vector.tally import StepSummary
from amago_like.errors import ConfigError, RunError, warn
from amago_like.loading import RLDataset, TrajectoryWriter
from amago_like.loading.replay.writer import MemoryWriter
from amago_like.system.forks import Fork, Heartbeat, has_spare_core
from amago_like.system.overrides import overrides
from amago_like.system.seeding import borrowed_globals
from amago_like.system.supervisor import picklable_error
from amago_like.trajectory import Trajectory

if TYPE_CHECKING:
    from amago_like.experiment import Experiment

_LABEL = "The process that collects"
_POLL_SECONDS = 0.1
_RETIRED = (
    "Other envs collect in place of train_envs, an epoch ahead. To reach the training envs, set "
    "Speedups.second_core = False."
)

_OpenSteps = tuple[list[int], dict[int, Trajectory]]  # the arguments of `OpenStore.update_open`
_Job = tuple[RolloutRequest, Snapshot, int]  # with the weights, and the exploration's step count


def why_not_ahead(run: "Experiment") -> str | None:
    """Return what keeps a run from collecting ahead, if anything does.

    A fork gets new weights and nothing else, so it would miss code that steers the envs or policy.
    """
    if run.has_own_collector:
        return "the run has a collector of its own"
    if overrides(run.data, RLDataset, "while_collecting"):
        return f"{type(run.data).__name__} watches the envs step"
    if run.val_in_train_envs:
        return "the training envs are also used for validation"
    if hooks := run.overridden("interact", "collect_new_training_data", "init_envs"):
        return f"`{hooks[0]}` is overridden"
    if steering := [one for one in run.callbacks if not one.only_observes]:
        return f"the callback {type(steering[0]).__name__} does not declare `only_observes`"
    return None


class _Output(NamedTuple):
    """All that a rollout produced. After an error, it has what was finished before that."""

    result: RolloutResult | Exception
    trajectories: list[Trajectory]
    open_steps: list[_OpenSteps]
    step_counts: tuple[Counter[str], int]
    step_summary: StepSummary


class _Outbox(MemoryWriter):
    """A sink that holds trajectories, and the steps of open episodes, until their epoch comes."""

    def __init__(self, keeps_open_steps: bool) -> None:
        super().__init__()
        self.open_store = self if keeps_open_steps else None
        self._open_steps: list[_OpenSteps] = []

    def update_open(self, closed: list[int], new_steps: dict[int, Trajectory]) -> None:
        self._open_steps.append((closed, new_steps))

    def take_output(self, worker: RolloutWorker, result: RolloutResult | Exception) -> _Output:
        open_steps, self._open_steps = self._open_steps, []
        counts, summary = worker.take_step_counts(), worker.take_step_summary()
        return _Output(result, self.take(), open_steps, counts, summary)


class SecondCoreWorker(RolloutWorker):
    """Has another `RolloutWorker` collect each rollout one epoch before it is needed.

    That worker runs in a fork if there is a spare core and the envs work there. Otherwise it runs
    in this process, with the same lag, so a seed gives the same run either way.

    Args:
        plain: The worker to stand in for. Its envs are closed, and only their sink is used.
        make_envs: Builds the other worker's envs, given their sink.
        global_seed_at: Maps a step count to a seed for envs that draw from global generators.

    Attributes:
        fork_has_worked: Whether a fork has completed a rollout.
    """

    def __init__(
        self,
        plain: RolloutWorker,
        progress: Progress,
        make_envs: Callable[[TrajectoryWriter], EnvPool],
        global_seed_at: Callable[[int], int],
        envs_may_fork: bool,
    ) -> None:
        super().__init__(plain.envs, plain.runner, plain.weights, plain.seed_at)
        self._progress, self._make_envs, self._global_seed_at = progress, make_envs, global_seed_at
        self._envs_may_fork, self.fork_has_worked = envs_may_fork, False
        self._fork: Fork[_Job, _Output] | None = None
        self._local: RolloutWorker | None = None
        self._has_prefetched = False
        self._output: _Output | None = None
        self._step_counts, self._step_summary = (Counter[str](), 0), StepSummary({}, [])

    def describe(self) -> str:
        if self._envs_may_fork and has_spare_core():
            return "a second process collects while this one trains"
        return "collecting and training take turns on one core"

    def prefetch(self, request: RolloutRequest) -> None:
        if self._has_prefetched:
            return
        if self._fork is None and self._local is None:
            self._start()
        self._has_prefetched, steps = True, self._progress.steps_per_env
        if self._fork is not None:
            self._fork.send((request, Snapshot.of(self.runner.agent), steps))
            return
        assert self._local is not None
        try:
            with self._at_step(self._local, steps):
                result = self._local.collect(request)
        except Exception as error:  # noqa: BLE001  (`collect` raises it, as it does a fork's)
            self._output = self._outbox.take_output(self._local, error)
        else:
            assert result is not None
            self._output = self._outbox.take_output(self._local, result)

    def collect(
        self,
        request: RolloutRequest,
        interact: Interact | None = None,
        surroundings: Surroundings = nullcontext,
    ) -> RolloutResult | None:
        """Wait for the prefetched rollout, and store it. The hooks are not used."""
        self.prefetch(request)
        with self._progress.clock.timing("waiting"):
            while self._output is None and not self.runner.after_step():
                self._poll_fork(request)
        if self._output is None:
            return None
        output, self._output, self._has_prefetched = self._output, None, False
        self._store(output)
        if isinstance(output.result, Exception):
            raise output.result
        # The time that a fork spends is not this process's.
        return output.result._replace(seconds={}) if self._fork else output.result

    def take_step_counts(self) -> tuple[Counter[str], int]:
        counts, self._step_counts = self._step_counts, (Counter(), 0)
        return counts

    def take_step_summary(self) -> StepSummary:
        summary, self._step_summary = self._step_summary, StepSummary({}, [])
        return summary

    def close(self) -> None:
        if self._fork is not None:
            self._fork.close()
        if self._local is not None:
            self._local.envs.close()
        self._fork = self._local = self._output = None
        self._has_prefetched = False

    def _start(self) -> None:
        self.envs.retire(_RETIRED)  # first, since an env may hold a port that its copy needs
        sink = self.envs.writer
        self._outbox = _Outbox(keeps_open_steps=sink is not None and sink.open_store is not None)
        if self._envs_may_fork and has_spare_core():
            self._fork = Fork(_LABEL, self._serve)
        else:
            self._local = self._new_worker()

    def _new_worker(self) -> RolloutWorker:
        with borrowed_globals(self._global_seed_at(-1)):
            envs = self._make_envs(self._outbox)
        return RolloutWorker(envs, self.runner, self.weights, self.seed_at)

    @contextmanager
    def _at_step(self, worker: RolloutWorker, steps: int) -> Iterator[None]:
        """Set the exploration schedule and the global generators, alike in either process."""
        with borrowed_globals(self._global_seed_at(steps)):
            worker.envs.set_exploration_steps(steps)
            yield

    @contextmanager
    def _serve(self, heartbeat: Heartbeat) -> Iterator[Callable[[_Job], _Output]]:
        """Build the worker in the fork, and yield the function that runs a job on it."""

        def after_step() -> bool:
            heartbeat()
            return False  # the run's limits are for the parent to enforce

        self.runner.after_step = after_step
        worker = self._new_worker()

        def run_job(job: _Job) -> _Output:
            request, weights, steps = job
            weights.load_into(self.runner.agent)
            try:
                with self._at_step(worker, steps):
                    result = worker.collect(request)
            except Exception as error:  # noqa: BLE001  (the parent saves the rest, and raises it)
                return self._outbox.take_output(worker, picklable_error(error, _LABEL, RunError))
            assert result is not None
            return self._outbox.take_output(worker, result)

        with closing(worker.envs):
            yield run_job

    def _poll_fork(self, request: RolloutRequest) -> None:
        """Wait briefly for the fork's output. If its first rollout fails, collect here instead."""
        assert self._fork is not None
        try:
            self._output = output = self._fork.reply(_POLL_SECONDS)
        except (ConfigError, RunError) as error:
            if self.fork_has_worked:
                raise
            return self._replace_fork(request, str(error))
        if self.fork_has_worked:
            return
        if output is None and self._fork.is_silent:
            self._replace_fork(request, f"{_LABEL} gave nothing for a minute.")
        elif output is not None and isinstance(output.result, Exception):
            self._replace_fork(request, str(output.result))
        else:
            self.fork_has_worked = output is not None

    def _replace_fork(self, request: RolloutRequest, problem: str) -> None:
        """Collect in this process. Libraries with threads, such as JAX, do not survive a fork."""
        self.close()
        self._envs_may_fork = False
        self.prefetch(request)
        assert self._output is not None
        if not isinstance(self._output.result, Exception):  # or the fork was not to blame
            warn(
                f"{problem.strip()}\nThe env does not work in a fork, so this process collects. "
                "To have it do so from the start, set Speedups.second_core = False."
            )

    def _store(self, output: _Output) -> None:
        self._step_counts, self._step_summary = output.step_counts, output.step_summary
        sink = self.envs.writer
        if sink is None:
            return
        for new_steps in output.open_steps:
            assert sink.open_store is not None
            sink.open_store.update_open(*new_steps)
        sink.write(output.trajectories)
