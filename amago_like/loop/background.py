"""Validates in a fork, while the main process goes on training."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from amago_like.engine.acting.evaluation import Evaluator
from amago_like.engine.acting.second_core import SecondCoreWorker
from amago_like.engine.distributed.exchange import Snapshot
from amago_like.engine.logging.reporting import Console
from amago_like.engine.run.stopping import Stopper
from amago_like.system.forks import Fork, Heartbeat
from amago_like.system.overrides import overrides
from amago_like.system.seeding import seed_globals

if TYPE_CHECKING:
    from amago_like.experiment import Experiment

Parts = dict[str, dict[str, Any]]  # the states in a checkpoint, apart from the agent's
_Request = tuple[Snapshot, dict[str, Any]]  # the weights, and the state of `Progress`
_NICENESS = 10  # collecting comes first, since training waits for it


class Validation(NamedTuple):
    """A validation's metrics and wall time, and what it changed in `Evaluator` and `Progress`."""

    metrics: dict[str, float]
    seconds: float
    episode_scores: dict[str, list[float]]
    expected_final_seconds: float
    sampling_is_better: bool
    actions_compared_at: int


class BackgroundValidator:
    """Runs one validation at a time, and then rests for as long as that took.

    Attributes:
        weights, parts: The state of the run when the latest validation began.
    """

    def __init__(self, run: "Experiment") -> None:
        self._run = run
        self._is_busy = False
        self._began_at = self._rests_until = 0.0
        self._fork = Fork("The process that validates", self._serve)

    @staticmethod
    def suits(run: "Experiment") -> bool:
        """Return whether the run's envs work in a fork, and no code of the user's validates."""
        worker, evaluator = run.rollout_worker, run.evaluator
        if not (isinstance(worker, SecondCoreWorker) and worker.fork_has_worked and run.validates):
            return False
        is_built_in = not (overrides(evaluator, Evaluator) or run.overridden("evaluate_val"))
        may_skip_some = evaluator.max_time_share is not None  # those that fall due while it is busy
        return is_built_in and may_skip_some and run.held_out_data is None and run.ranks.count == 1

    @property
    def is_free(self) -> bool:
        return not self._is_busy and time.monotonic() >= self._rests_until

    @property
    def is_stuck(self) -> bool:
        return self._is_busy and self._fork.is_silent

    def begin(self, parts: Parts) -> None:
        self.weights, self.parts = Snapshot.of(self._run.policy), parts
        self._fork.send((self.weights, parts["progress"]))
        self._is_busy, self._began_at = True, time.monotonic()

    def poll(self) -> Validation | None:
        """Return the validation if it has just finished. This never waits."""
        validation = self._fork.reply() if self._is_busy else None
        if validation is not None:
            self._is_busy, self._rests_until = False, self._began_at + 2 * validation.seconds
        return validation

    def close(self) -> None:
        self._fork.close()

    @contextmanager
    def _serve(self, heartbeat: Heartbeat) -> Iterator[Callable[[_Request], Validation]]:
        """Set up the fork's copy of the run. The terminal, limits and envs stay the parent's."""
        run = self._run
        run.console, run.stopper = Console(False), Stopper(run.progress, run.ranks)
        run.console.tick = heartbeat  # type: ignore[method-assign]
        vars(run).pop("val_envs", None)
        os.nice(_NICENESS)
        seed_globals(run.seed_for("val globals"))
        with closing(run.val_envs):
            yield self._validate

    def _validate(self, request: _Request) -> Validation:
        evaluator, progress, start = self._run.evaluator, self._run.progress, time.monotonic()
        weights, counters = request
        weights.load_into(self._run.policy)
        progress.load_state_dict(counters)
        metrics = evaluator.validate()
        return Validation(
            metrics,
            time.monotonic() - start,
            evaluator.episode_scores,
            evaluator.expected_final_seconds,
            progress.sampling_is_better,
            progress.actions_compared_at,
        )
