"""What one process does in a run, and how it is connected to the others."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

from amago_like.engine.distributed.exchange import WeightChannel
from amago_like.engine.logging.tracking import Tracker
from amago_like.loading import TrajectoryWriter

if TYPE_CHECKING:
    from amago_like.engine.acting.collection import Collector, CollectorHost

__all__: list[str] = []


class Role(Enum):
    """It follows from the options. Each data-parallel rank has the same one.

    | Role | Collects | Weights | Run folder |
    |---|---|---|---|
    | trainer | yes | its own | owns it |
    | learner | no: it has actors, or offline data | its own | owns it |
    | actor | yes | follows a learner's | adds trajectories and a log of its own |
    | evaluator | no | follows a learner's | adds a log of its own |
    """

    TRAINER, LEARNER, ACTOR, EVALUATOR = "trainer", "learner", "actor", "evaluator"

    @classmethod
    def of(cls, collects: bool, follows: bool) -> "Role":
        if follows:
            return cls.ACTOR if collects else cls.EVALUATOR
        return cls.TRAINER if collects else cls.LEARNER

    @property
    def collects(self) -> bool:
        return self in (Role.TRAINER, Role.ACTOR)

    @property
    def follows(self) -> bool:
        """Another process owns the weights and the run folder."""
        return self in (Role.ACTOR, Role.EVALUATOR)


@dataclass(frozen=True)
class Backends:
    """What stands in for the run folder, as on Ray. Set it before `start`.

    Attributes:
        weights: Carries weights from a learner to those who follow it.
        sink: Takes this process's trajectories.
        tracker: Takes its metrics.
        collector: Builds the collector, for a learner whose rollout workers are elsewhere.
        supervise: Is called whenever a learner looks for new data, to replace dead actors.
    """

    weights: WeightChannel | None = None
    sink: TrajectoryWriter | None = None
    tracker: Tracker | None = None
    collector: "Callable[[CollectorHost], Collector] | None" = None
    supervise: Callable[[], None] = lambda: None
