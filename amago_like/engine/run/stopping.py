"""When one call of `learn` is over."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from amago_like.engine.distributed.ranks import Ranks
from amago_like.engine.run.schedule import Interval, Progress
from amago_like.system.processes import StopRequest

# In rising order of precedence, for when ranks differ.
_REASONS = (None, "epochs", "budget", "steps_per_run", "max_minutes", "SIGINT", "SIGTERM")


class Limits(NamedTuple):
    """The limits of one call of `learn`, which are `Experiment`'s attributes of these names."""

    epochs: float = math.inf
    budget: str | None = None
    max_minutes: float | None = None
    steps_per_run: int | None = None
    started_at: float | None = None


class Stopper:
    """Decides, for all ranks at once, when to stop. Outside `enforcing` there are no limits.

    Attributes:
        request: A signal that this process has received.
        reason: `stopped_by` in summary.json, once the ranks have agreed to stop.
    """

    def __init__(self, progress: Progress, ranks: Ranks) -> None:
        self._progress, self._ranks = progress, ranks
        self.request = StopRequest()
        self._begin(Limits())

    def _begin(self, limits: Limits) -> None:
        self._epochs, self._budget = limits.epochs, Interval(limits.budget)
        self._first_update = self._progress.updates
        self._max_updates = limits.steps_per_run or math.inf
        self._started_at = limits.started_at or time.monotonic()
        self.max_seconds = self._training_seconds = 60 * (limits.max_minutes or math.inf)
        self._deadline_holds, self._block_ends_at = True, math.inf
        self.reason: str | None = None

    @contextmanager
    def enforcing(self, limits: Limits) -> Iterator[None]:
        """Apply limits in a block. A signal that ends it is raised after it, to stop a script."""
        self._begin(limits)
        try:
            with self.request.listening():
                yield
            if self.interrupted:
                raise KeyboardInterrupt if self.reason == "SIGINT" else SystemExit(143)
        finally:
            self.request.signal = None
            self._begin(Limits())

    @property
    def elapsed(self) -> float:
        """Wall seconds since the command, or else `learn`, began."""
        return time.monotonic() - self._started_at

    def reserve(self, seconds: float) -> None:
        """Stop training this long before the time limit."""
        self._training_seconds = self.max_seconds - seconds

    def _shares_used(self) -> dict[str, float]:
        return {
            "epochs": self._progress.next_epoch / self._epochs if self._epochs else 1.0,
            "budget": self._budget.share_used(self._progress),
            "steps_per_run": (self._progress.updates - self._first_update) / self._max_updates,
            "max_minutes": self.elapsed / self._training_seconds,
        }

    @property
    def share_done(self) -> float:
        return min(1.0, max(self._shares_used().values()))

    @property
    def stop_requested(self) -> bool:
        """Whether this rank has had a signal or is out of time, so that a rollout should end."""
        late = self.elapsed > min(self._training_seconds, self._block_ends_at)
        return bool(self.request) or (late and self._deadline_holds)

    @contextmanager
    def at_most(self, seconds: float) -> Iterator[None]:
        """End the block's rollouts after this long. The run goes on."""
        self._block_ends_at = self.elapsed + seconds
        try:
            yield
        finally:
            self._block_ends_at = math.inf

    @contextmanager
    def ignoring_deadline(self) -> Iterator[None]:
        """Let only a signal cut the block's rollouts short, as the final evaluation needs."""
        self._deadline_holds = False
        try:
            yield
        finally:
            self._deadline_holds = True

    @property
    def interrupted(self) -> bool:
        return self.reason in ("SIGINT", "SIGTERM")

    @property
    def paused(self) -> bool:
        """Whether the run has stopped in a way that expects a resume."""
        return self.interrupted or self.reason == "steps_per_run"

    @property
    def finished(self) -> bool:
        """Whether the run has come to its end, though `should_stop` may not have been asked yet."""
        used = self._shares_used()
        if self.reason is None:
            return max(used["epochs"], used["budget"]) >= 1
        return not self.paused

    def stop(self, reason: str) -> None:
        """Stop the run, for a reason that all ranks have already agreed on."""
        self.reason = reason

    def _agree(self, mine: str | None) -> str | None:
        mine = self.request.signal.name if self.request.signal else mine
        return _REASONS[self._ranks.max(_REASONS.index(mine))]

    def should_stop(self, mid_epoch: bool = False) -> bool:
        """Return whether a limit or a signal ends the run. All ranks must ask at the same point.

        In `mid_epoch`, a budget of frames does not, so that collected frames are trained on.
        """
        if self.reason is None:
            used = self._shares_used()
            if mid_epoch and self._budget.unit == "frame":
                del used["budget"]
            self.reason = self._agree(next((k for k, share in used.items() if share >= 1), None))
        return self.reason is not None

    def should_stop_seldom_asking(self) -> bool:
        """Like `should_stop`, but ranks confer only at every 16th update, or at a limit of them."""
        used = self._shares_used()
        budget_is_up = self._budget.unit == "update" and used["budget"] >= 1
        at_limit = budget_is_up or used["steps_per_run"] >= 1
        asks = self._ranks.count == 1 or at_limit or self._progress.updates % 16 == 0
        return asks and self.should_stop(mid_epoch=True)

    def notice_late_signal(self) -> None:
        """Record a signal that came after the run had ended for another reason."""
        self.reason = self._agree(None) or self.reason
