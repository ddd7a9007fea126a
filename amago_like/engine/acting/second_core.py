"""The rollout worker's back end that collects the next epoch's data while this epoch trains."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

from amago_like.contract import State
from amago_like.engine.acting.collection import train_pool
from amago_like.engine.acting.rollout import PolicyRunner
from amago_like.engine.acting.worker import Interact, RolloutRequest, RolloutResult, RolloutWorker
from amago_like.engine.distributed.exchange import Snapshot
from amago_like.engine.run.setup import RunSetup
from amago_like.envs import EnvPool
from amago_like.errors import ConfigError, RunError, warn
from amago_like.loading import RLDataset
from amago_like.loading.replay.writer import MemoryWriter
from amago_like.system.forks import Fork, Heartbeat, has_spare_core
from amago_like.system.overrides import overrides
from amago_like.system.seeding import borrowed_globals
from amago_like.system.supervisor import picklable_error
from amago_like.trajectory import Trajectory

_LABEL = "The process that collects"
_POLL_SECONDS = 0.1
_RETIRED = (
    "Other envs collect in place of train_envs, an epoch ahead. To reach the training envs, set "
    "Speedups.second_core = False."
)

_OpenSteps = tuple[list[int], dict[int, Trajectory]]  # the arguments of `OpenStore.update_open`
_Job = tuple[RolloutRequest, int, Snapshot]  # with the exploration's step count, and the weights


def why_not_ahead(run: RunSetup, overridden_hooks: Sequence[str]) -> str | None:
    """Return what keeps a run from collecting ahead, if anything does.

    A fork gets new weights and nothing else, so it would miss code that steers the envs or policy.
    """
    if run.has_own_collector:
        return "the run has a collector of its own"
    if overrides(run.data, RLDataset, "while_collecting"):
        return f"{type(run.data).__name__} watches the envs step"
    if run.val_in_train_envs:
        return "the training envs are also used for validation"
    if overridden_hooks:
        return f"`{overridden_hooks[0]}` is overridden"
    for callback in run.callbacks:
        if not callback.only_observes:
            return f"the callback {type(callback).__name__} does not declare `only_observes`"
    return None


class _Output(NamedTuple):
    """All that a rollout produced. After an error, it has what was finished before that."""

    result: RolloutResult | Exception
    trajectories: list[Trajectory]
    open_steps: list[_OpenSteps]


class _Outbox(MemoryWriter):
    """A writer that holds trajectories, and the steps of open episodes, until their epoch comes."""

    def __init__(self, keeps_open_steps: bool) -> None:
        super().__init__()
        self.open_store = self if keeps_open_steps else None
        self._open_steps: list[_OpenSteps] = []

    def update_open(self, closed: list[int], new_steps: dict[int, Trajectory]) -> None:
        self._open_steps.append((closed, new_steps))

    def take_output(self, result: RolloutResult | Exception) -> _Output:
        open_steps, self._open_steps = self._open_steps, []
        return _Output(result, self.take(), open_steps)


class SecondCoreWorker(RolloutWorker):
    """Collects each rollout one epoch before it is needed, in envs of its own.

    They are stepped in a fork if there is a spare core and they work there. Otherwise they are
    stepped in this process, with the same lag, so a seed gives the same run either way. The envs
    that callers pass are closed, and only their writer is used.

    Attributes:
        fork_has_worked: Whether a fork has completed a rollout.
    """

    def __init__(self, runner: PolicyRunner, seed_at: Callable[[int], int], run: RunSetup) -> None:
        super().__init__(runner, seed_at)
        self._run, self.fork_has_worked = run, False
        is_vector_env = run.env_mode == "already_vectorized"  # whose threads would not survive
        self._envs_may_fork = not is_vector_env and run.async_env_mp_context in (None, "fork")
        self._fork: Fork[_Job, _Output] | None = None
        self._own_envs: EnvPool | None = None
        self._has_prefetched = False
        self._output: _Output | None = None

    def describe(self) -> str:
        if self._envs_may_fork and has_spare_core():
            return "a second process collects while this one trains"
        return "collecting and training take turns on one core"

    def prefetch(self, envs: EnvPool, request: RolloutRequest) -> None:
        if self._has_prefetched or not envs.is_as_configured:
            return
        if self._fork is None and self._own_envs is None:
            self._take_over_from(envs)
        self._has_prefetched = True
        steps = self._run.progress.steps_per_env
        if self._fork is None:
            self._output = self._outbox.take_output(self._roll_out(request, steps))
        else:
            self._fork.send((request, steps, Snapshot.of(self._runner.agent)))

    def collect(
        self, envs: EnvPool, request: RolloutRequest, state: State, interact: Interact | None = None
    ) -> RolloutResult:
        """Wait for the prefetched rollout, and store it. A stop of the run ends the wait."""
        if not envs.is_as_configured:  # a script has set them up, and new envs would lose that
            return super().collect(envs, request, state, interact)
        self.prefetch(envs, request)
        with self._run.progress.clock.timing("waiting"):
            while self._output is None and not self._runner.after_step():
                self._poll_fork(envs, request)
        if self._output is None:
            return RolloutResult()
        result, trajectories, open_steps = self._output
        self._output, self._has_prefetched = None, False
        if envs.writer is not None:
            for new_steps in open_steps:
                assert envs.writer.open_store is not None
                envs.writer.open_store.update_open(*new_steps)
            envs.writer.write(trajectories)
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        if self._fork is not None:
            self._fork.close()
        if self._own_envs is not None:
            self._own_envs.close()
        self._fork = self._own_envs = self._output = None
        self._has_prefetched = False

    def _take_over_from(self, envs: EnvPool) -> None:
        envs.retire(_RETIRED)  # first, since an env may hold a port that its copy needs
        keeps_open_steps = envs.writer is not None and envs.writer.open_store is not None
        self._outbox = _Outbox(keeps_open_steps)
        if self._envs_may_fork and has_spare_core():
            self._fork = Fork(_LABEL, self._serve)
        else:
            self._build_envs()

    # These two run in the fork, or else here. Envs may draw from the global generators, so those
    # are seeded alike in either process.

    def _build_envs(self) -> EnvPool:
        run = self._run
        with borrowed_globals(run.seed_for("env globals", run.start_number, -1)):
            self._own_envs = train_pool(run, run.seed_for("envs", run.start_number), self._outbox)
        self._state: State = None
        return self._own_envs

    def _roll_out(self, request: RolloutRequest, steps: int) -> RolloutResult | Exception:
        run, envs = self._run, self._own_envs
        assert envs is not None
        try:
            with borrowed_globals(run.seed_for("env globals", run.start_number, steps)):
                envs.set_exploration_steps(steps)
                result = super().collect(envs, request, self._state)
        except Exception as error:  # noqa: BLE001  (`collect` saves the rest, and then raises it)
            return error
        self._state = result.state
        return dataclasses.replace(result, state=None)

    @contextmanager
    def _serve(self, heartbeat: Heartbeat) -> Iterator[Callable[[_Job], _Output]]:
        """Build the envs in the fork, and yield the function that runs a job in them."""

        def after_step() -> bool:
            heartbeat()
            return False  # the run's limits are for the parent to enforce

        def run_job(job: _Job) -> _Output:
            request, steps, weights = job
            weights.load_into(self._runner.agent)
            result = self._roll_out(request, steps)
            if isinstance(result, Exception):
                result = picklable_error(result, _LABEL, RunError)
            else:
                result.seconds = {}  # the parent did not spend them
            return self._outbox.take_output(result)

        self._runner.after_step = after_step
        with closing(self._build_envs()):
            yield run_job

    def _poll_fork(self, envs: EnvPool, request: RolloutRequest) -> None:
        """Wait briefly for the fork's output. If its first rollout fails, collect here instead."""
        assert self._fork is not None
        try:
            self._output = output = self._fork.reply(_POLL_SECONDS)
        except (ConfigError, RunError) as error:
            if self.fork_has_worked:
                raise
            return self._replace_fork(envs, request, str(error))
        if self.fork_has_worked:
            return
        if output is None and self._fork.is_silent:
            self._replace_fork(envs, request, f"{_LABEL} gave nothing for a minute.")
        elif output is not None and isinstance(output.result, Exception):
            self._replace_fork(envs, request, str(output.result))
        else:
            self.fork_has_worked = output is not None

    def _replace_fork(self, envs: EnvPool, request: RolloutRequest, problem: str) -> None:
        """Collect in this process. Libraries with threads, such as JAX, do not survive a fork."""
        self.close()
        self._envs_may_fork = False
        self.prefetch(envs, request)
        assert self._output is not None
        if not isinstance(self._output.result, Exception):  # or the fork was not to blame
            warn(
                f"{problem.strip()}\nThe env does not work in a fork, so this process collects. "
                "To have it do so from the start, set Speedups.second_core = False."
            )
