"""When a run may hand work to a fork, and the fork that validates."""

import functools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from amago_like.engine.acting.evaluation import Evaluator
from amago_like.engine.acting.pools import ActingHost
from amago_like.engine.distributed.exchange import LearnerStatus, Snapshot
from amago_like.engine.logging.reporting import Console
from amago_like.engine.run.stopping import Stopper
from amago_like.forks import Fork, has_spare_core
from amago_like.seeding import seed_globals

__all__: list[str] = []

ProgressState = dict[str, Any]
_NICENESS = 10  # collecting comes first, since training waits for it


def may_fork(run: ActingHost) -> bool:
    """A vector env has threads of its own. Who asks for "spawn" knows that forks do not work."""
    wanted = run.env_mode != "already_vectorized" and run.async_env_mp_context in (None, "fork")
    return wanted and has_spare_core()


def go_quiet(run: ActingHost) -> None:
    """In a fork: the terminal and the run's limits are the parent's business."""
    run.console, run.stopper = Console(False), Stopper(run.progress, run.ranks)


class Validation(NamedTuple):
    """Of `weights`, which the run had at `progress`. The times are wall seconds."""

    weights: Snapshot
    progress: ProgressState
    metrics: dict[str, float]
    seconds: float
    expected_final_seconds: float


class _Request(NamedTuple):
    weights: Snapshot
    epoch: int


class _Result(NamedTuple):
    metrics: dict[str, float]
    seconds: float
    expected_final_seconds: float


class BackgroundValidator:
    """Validates in a fork while training goes on. It rests for as long as it has worked."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._run = evaluator.experiment
        self._fork = Fork("The process that validates", functools.partial(_serving, evaluator))
        self._pending: tuple[Snapshot, ProgressState] | None = None
        self._began_at = self._rests_until = 0.0

    @property
    def is_free(self) -> bool:
        return self._pending is None and time.monotonic() >= self._rests_until

    def begin(self) -> None:
        run = self._run
        weights = Snapshot.of(run.policy, LearnerStatus(run.progress.updates))
        self._fork.ask(_Request(weights, run.progress.epoch))
        self._pending, self._began_at = (weights, run.progress.state_dict()), time.monotonic()

    def finished(self) -> Validation | None:
        """It never waits."""
        if self._pending is None or (result := self._fork.answer()) is None:
            return None
        (weights, progress), self._pending = self._pending, None
        validation = Validation(weights, progress, *result)
        self._rests_until = self._began_at + 2 * validation.seconds
        return validation

    def close(self) -> None:
        self._fork.close()


@contextmanager
def _serving(evaluator: Evaluator) -> Iterator[Callable[[_Request], _Result]]:
    run = evaluator.experiment
    go_quiet(run)
    os.nice(_NICENESS)
    seed_globals(run.seed_for("val globals"))
    vars(run).pop("val_envs", None)  # those belong to the parent

    def validate(request: _Request) -> _Result:
        start = time.monotonic()
        request.weights.load_into(run.policy)
        run.progress.epoch, run.progress.updates = request.epoch, request.weights.status.updates
        metrics = evaluator.validate()
        return _Result(metrics, time.monotonic() - start, evaluator.expected_final_seconds)

    with closing(run.val_envs):
        yield validate
