"""How much of a run's wall time goes to evaluation."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from amago_like.engine.acting.evaluation import Evaluator
from amago_like.engine.run.stopping import Stopper

# Of the budget, what validations are scheduled by. The rest is for the final evaluation, and for a
# validation that takes longer than the last, as it does when a policy learns to stay alive.
_FOR_VALIDATIONS = 0.7
_NEAR_THE_TARGET = 0.5  # replaces `max_time_share` while training episodes come near the target
_LEAST_GAP = 0.15  # of the time so far, between the validations that this allows
_FOR_A_CONFIRMATION = 0.1  # of the time so far, since a few episodes would miss rare failures
_CHEAP = 0.02  # of the time so far
_FOR_TRIALS = 0.03  # of a time limit
_MOST_RESERVED = 0.5  # of a time limit, so that a run always trains


class EvaluationBudget:
    """Holds validation to a share of the time, and keeps time for the final evaluation.

    Evaluation has no effect on training, so a seed still gives the same weights at each update.
    """

    def __init__(self, evaluator: Evaluator, stopper: Stopper) -> None:
        self._evaluator, self._stopper, self._share = evaluator, stopper, evaluator.max_time_share
        self._spent = self._validation_seconds = self._last_validated_at = 0.0
        self._is_near_target = self._has_timed_validation = False
        self._reserve()

    def _spare_seconds(self, part: float = 1.0) -> float:
        if self._share is None:
            return math.inf
        elapsed = self._stopper.elapsed
        share = self._share
        if self._is_near_target and self._last_validated_at < (1 - _LEAST_GAP) * elapsed:
            share = max(share, _NEAR_THE_TARGET)
        share *= part
        return (share * elapsed - self._spent) / (1 - share)

    def note_training(self, episode_seconds: float, is_near_target: bool) -> None:
        """Take in what the training episodes say. Their time stands in for a first validation's."""
        self._is_near_target = is_near_target
        if not self._has_timed_validation:
            self._validation_seconds = episode_seconds
            self._reserve()

    def allows_validation(self, updates: int) -> bool:
        """Return whether there is time to validate. None is spent on an untrained policy."""
        affordable = self._spare_seconds(_FOR_VALIDATIONS) >= self._validation_seconds
        return self._share is None or (updates > 0 and affordable)

    @contextmanager
    def validation(self) -> Iterator[None]:
        """Time a validation. If it overruns it is abandoned, and the next needs twice the time."""
        start, allowed = time.monotonic(), self._spare_seconds()
        with self._stopper.at_most(allowed):
            yield
        seconds = time.monotonic() - start
        self._spent += seconds
        self._last_validated_at, self._has_timed_validation = self._stopper.elapsed, True
        self._validation_seconds = seconds * (2 if seconds > allowed else 1)
        self._reserve()

    def note_background_validation(self, seconds: float) -> None:
        """Note how long a fork's validation took. It is not charged to the budget."""
        self._validation_seconds, self._has_timed_validation = seconds, True
        self._reserve()

    @contextmanager
    def confirmation(self) -> Iterator[None]:
        """Limit the time for confirming a target. It may borrow from later validations."""
        affordable = max(self._spare_seconds(), _FOR_A_CONFIRMATION * self._stopper.elapsed)
        with self._starting_episodes_for(min(affordable, self._seconds_left())):
            yield

    def is_cheap(self, seconds: float) -> bool:
        """Return whether an evaluation of this length is a small share of the run so far."""
        return self._share is not None and seconds < _CHEAP * self._stopper.elapsed

    @contextmanager
    def until_time_is_up(self) -> Iterator[None]:
        """Play all the episodes that are asked for, unless the run's time limit comes first."""
        with self._starting_episodes_for(self._seconds_left()):
            yield

    def _seconds_left(self) -> float:
        if self._share is None:
            return math.inf
        return self._stopper.max_seconds - self._stopper.elapsed

    @contextmanager
    def _starting_episodes_for(self, seconds: float) -> Iterator[None]:
        """Each env plays one episode, and more only while they are expected to end in time."""
        start = time.monotonic()
        with self._evaluator.starting_episodes_for(seconds - self._validation_seconds):
            yield
        self._spent += time.monotonic() - start
        self._reserve()

    def _reserve(self) -> None:
        limit, expected = self._stopper.max_seconds, self._evaluator.expected_final_seconds
        if self._share is not None:
            spare = max(self._share * limit - self._spent, self._validation_seconds)
            expected = min(expected or spare, spare)
        if self._evaluator.end_with_best:
            # The trials that choose the policy play an episode in each env, and more if cheap.
            several_rounds = min(2 * self._evaluator.expected_final_seconds, _FOR_TRIALS * limit)
            expected += 2 * self._validation_seconds + several_rounds
        self._stopper.reserve(min(expected, _MOST_RESERVED * limit) if limit < math.inf else 0.0)
