"""How far a run has come, and what is due because of it."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any

from amago_like.engine.distributed.ranks import Ranks
from amago_like.errors import ConfigError

_SECONDS_IN = {"second": 1, "minute": 60, "hour": 3600}


class Stopwatch:
    """Counts the seconds of collecting and training. Start-up and evaluation are kept apart."""

    def __init__(self) -> None:
        self.by_activity: defaultdict[str, float] = defaultdict(float)
        self.counted = 0.0
        self._since: float | None = None

    @property
    def is_running(self) -> bool:
        """Whether the run is within the epochs of `learn`, and not evaluating."""
        return self._since is not None

    @property
    def seconds(self) -> float:
        return self.counted + (0 if self._since is None else time.perf_counter() - self._since)

    @contextmanager
    def running(self, on: bool = True) -> Iterator[None]:
        was_on = self.is_running
        self._switch(on)
        try:
            yield
        finally:
            self._switch(was_on)

    def _switch(self, on: bool) -> None:
        self.counted = self.seconds
        self._since = time.perf_counter() if on else None

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.by_activity[activity] += time.perf_counter() - start

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Count a block as evaluation, with the main clock stopped. Nested blocks count once."""
        before = self.by_activity["evaluation"]
        start = time.perf_counter()
        try:
            with self.running(False):
                yield
        finally:
            self.by_activity["evaluation"] = before + time.perf_counter() - start


@dataclass
class Progress:
    """The counters of a run. All but `graphed_batches` are equal on all ranks.

    Attributes:
        epoch: The one in progress, or the one just finished if `epoch_finished`.
        batches_in_epoch: Above 0 if the run stopped while training; it carries on from there.
        frames: Env steps by env name, over all ranks and actors. Each repeat of an action counts.
        steps_per_env: The clock that exploration anneals by.
        trained_timesteps: Real transitions in all batches so far, over all ranks.
        file_marks, files_counted_until: Which trajectory files are in `frames`; see `Arrivals`.
        has_own_scores: `best_score` is by an override of `evaluate_val`, on a scale of its own.
        longest_episode: The steps of the longest episode that has ended by itself.
        sampling_is_better, actions_compared_at: Whether sampled actions beat greedy ones when the
            evaluator last compared them, and the update at which it did.
        graphed_batches: Those of `batches` that this rank learned from by replaying a CUDA graph.
    """

    epoch: int = 0
    epoch_finished: bool = False
    batches_in_epoch: int = 0
    batches: int = 0
    updates: int = 0
    frames: Counter[str] = field(default_factory=Counter)
    steps_per_env: int = 0
    trained_timesteps: int = 0
    files_counted_until: float = 0.0
    best_score: float = -math.inf
    has_own_scores: bool = False
    file_marks: dict[str, float] | None = None
    longest_episode: int = 0
    sampling_is_better: bool = False
    actions_compared_at: int = 0
    graphed_batches: int = 0

    def __post_init__(self) -> None:
        self.clock = Stopwatch()

    @property
    def next_epoch(self) -> int:
        return self.epoch + self.epoch_finished

    @property
    def position(self) -> tuple[int, ...]:
        """A value that changes whenever there is something new to save."""
        return self.next_epoch, self.batches, self.frames.total()

    def go_to_epoch(self, epoch: int) -> None:
        self.epoch, self.epoch_finished, self.batches_in_epoch = epoch, False, 0

    def begin_epoch(self) -> None:
        if self.epoch_finished:
            self.go_to_epoch(self.epoch + 1)

    @contextmanager
    def as_of(self, earlier: dict[str, Any]) -> Iterator[None]:
        """Go back to a `state_dict` for a block, with the clock stopped. The best score stays."""
        now = self.state_dict()
        self.load_state_dict(earlier | {"best_score": self.best_score})
        try:
            yield
        finally:
            self.load_state_dict(now | {"best_score": self.best_score})

    def state_dict(self) -> dict[str, Any]:
        counters = {counter.name: getattr(self, counter.name) for counter in fields(self)}
        times = {"seconds": self.clock.seconds, "activities": dict(self.clock.by_activity)}
        return counters | times | {"frames": dict(self.frames)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for counter in fields(self):
            setattr(self, counter.name, state.get(counter.name, counter.default))  # some are newer
        self.frames = Counter(self.frames)
        self.clock.by_activity = defaultdict(float, state["activities"])
        self.clock.counted = state["seconds"]
        self.begin_epoch()


class Interval:
    """A number of epochs, or text like "1e6 frames", "500 updates" or "30 minutes".

    None and 0 mean never. It serves as a period (`due`) and as a budget (`share_used`).
    """

    def __init__(self, length: float | str | None, setting: str = "An interval") -> None:
        self._periods_seen = -1
        if not isinstance(length, str):
            self.length, self.unit = length or 0, "epoch"
            return
        number, _, unit = length.strip().partition(" ")
        self.unit = unit.strip().removesuffix("s")
        try:
            self.length = float(number)
        except ValueError:
            self.length = math.nan
        if not self.length > 0 or self.unit not in ("epoch", "frame", "update", *_SECONDS_IN):
            raise ConfigError(
                f"{setting} is {length!r}, but must be like '30 minutes': a number above 0, then "
                "epochs, frames, updates, seconds, minutes or hours."
            )

    def share_used(self, progress: Progress) -> float:
        if self.unit in _SECONDS_IN:
            count = progress.clock.seconds / _SECONDS_IN[self.unit]
        elif self.unit == "frame":
            count = progress.frames.total()
        else:
            count = progress.updates if self.unit == "update" else progress.next_epoch
        return count / self.length if self.length else 0.0

    def due(self, progress: Progress, ranks: Ranks) -> bool:
        """Return True at the first call, and then once in each period."""
        if not self.length:
            return False
        if self.unit == "epoch":
            return progress.epoch % self.length == 0
        periods = int(self.share_used(progress))
        if self.unit in _SECONDS_IN:  # clocks differ between ranks
            periods = ranks.from_main(periods)
        due, self._periods_seen = periods > self._periods_seen, periods
        return due

    def state_dict(self) -> dict[str, Any]:
        return {"period": (self.length, self.unit), "periods_seen": self._periods_seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["period"] == (self.length, self.unit):
            self._periods_seen = state["periods_seen"]
