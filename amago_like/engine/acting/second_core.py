"""When a run may hand work to a fork, and the fork that validates."""

import functools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from amago_like.engine.acting.evaluation import Evaluator
from amago_like.engine.acting.pools import ActingHost
from amago_like.engine.callbacks.base import CallbackHost
from amago_like.engine.distributed.exchange import LearnerStatus, Snapshot
from amago_like.engine.logging.reporting import Console
from amago_like.engine.run.stopping import Stopper
from amago_like.forks import Fork, Pulse, has_spare_core
from amago_like.loading import RLDataset
from amago_like.nets.capabilities import overrides
from amago_like.system.seeding import seed_globals

__all__: list[str] = []

Parts = dict[str, dict[str, Any]]
_ACTING_HOOKS = ("interact", "collect_new_training_data", "init_envs")
_NICENESS = 10  # collecting comes first, since training waits for it


def may_fork(run: ActingHost) -> bool:
    """A vector env has threads of its own. Who asks for "spawn" knows that forks do not work."""
    wanted = run.env_mode != "already_vectorized" and run.async_env_mp_context in (None, "fork")
    return wanted and has_spare_core()


def why_not_ahead(run: CallbackHost, base: type) -> str | None:
    """Forks get new weights and nothing else, so code that steers the envs or the policy is lost.

    `base` has the hooks that a subclass may override.
    """
    if type(run.data).while_collecting is not RLDataset.while_collecting:
        return f"{type(run.data).__name__} watches the envs step"
    if hooks := [name for name in _ACTING_HOOKS if not _is_inherited(run, base, name)]:
        return f"`{hooks[0]}` is overridden"
    steering = [type(one).__name__ for one in run.callbacks if not one.only_observes]
    return f"the callback {steering[0]} does not declare `only_observes`" if steering else None


def may_fork_validation(run: CallbackHost, base: type) -> bool:
    """Without `max_time_share`, each validation that is due must take place."""
    kind: type = type(run.evaluator)
    plain = not overrides(kind, Evaluator) and run.held_out_data is None
    paced = run.evaluator.max_time_share is not None
    return plain and paced and run.ranks.count == 1 and _is_inherited(run, base, "evaluate_val")


def _is_inherited(run: object, base: type, name: str) -> bool:
    return getattr(getattr(run, name), "__func__", None) is getattr(base, name)


def go_quiet(run: ActingHost, pulse: Pulse) -> None:
    """In a fork: the terminal and the run's limits are the parent's business."""
    run.console, run.stopper = Console(False), Stopper(run.progress, run.ranks)
    run.console.tick = pulse  # type: ignore[method-assign]


class Validation(NamedTuple):
    """Of `weights`, which the run had with these checkpoint `parts`. Times are wall seconds."""

    weights: Snapshot
    parts: Parts
    metrics: dict[str, float]
    episode_scores: dict[str, list[float]]
    seconds: float
    expected_final_seconds: float
    choice_of_actions: tuple[bool, int]


class _Request(NamedTuple):
    weights: Snapshot
    epoch: int
    longest_episode: int
    frames: Counter[str]


class _Result(NamedTuple):
    metrics: dict[str, float]
    episode_scores: dict[str, list[float]]
    seconds: float
    expected_final_seconds: float
    choice_of_actions: tuple[bool, int]


class BackgroundValidator:
    """Validates in a fork while training goes on. It rests for as long as it has worked."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._run = evaluator.experiment
        self._fork = Fork("The process that validates", functools.partial(_serving, evaluator))
        self._pending: tuple[Snapshot, Parts] | None = None
        self._began_at = self._rests_until = 0.0

    @property
    def is_free(self) -> bool:
        return self._pending is None and time.monotonic() >= self._rests_until

    @property
    def is_stuck(self) -> bool:
        return self._pending is not None and self._fork.is_silent

    def begin(self, parts: Parts) -> None:
        run = self._run
        weights = Snapshot.of(run.policy, LearnerStatus(run.progress.updates))
        progress = run.progress
        self._fork.ask(_Request(weights, progress.epoch, progress.longest_episode, progress.frames))
        self._pending, self._began_at = (weights, parts), time.monotonic()

    def finished(self) -> Validation | None:
        """It never waits."""
        if self._pending is None or (result := self._fork.answer()) is None:
            return None
        (weights, parts), self._pending = self._pending, None
        validation = Validation(weights, parts, *result)
        self._rests_until = self._began_at + 2 * validation.seconds
        return validation

    def close(self) -> None:
        self._fork.close()


@contextmanager
def _serving(evaluator: Evaluator, pulse: Pulse) -> Iterator[Callable[[_Request], _Result]]:
    run = evaluator.experiment
    go_quiet(run, pulse)
    os.nice(_NICENESS)
    seed_globals(run.seed_for("val globals"))
    vars(run).pop("val_envs", None)  # those belong to the parent

    def validate(request: _Request) -> _Result:
        start = time.monotonic()
        request.weights.load_into(run.policy)
        run.progress.epoch, run.progress.updates = request.epoch, request.weights.status.updates
        run.progress.longest_episode, run.progress.frames = request.longest_episode, request.frames
        metrics = evaluator.validate()
        times = time.monotonic() - start, evaluator.expected_final_seconds
        choice = run.progress.sampling_is_better, run.progress.actions_compared_at
        return _Result(metrics, evaluator.episode_scores, *times, choice)

    with closing(run.val_envs):
        yield validate
