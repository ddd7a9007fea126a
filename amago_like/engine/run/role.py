"""What one process does in a run, and how it is connected to the others."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from torch import nn

from amago_like.engine.acting.collection import Collector
from amago_like.engine.distributed.exchange import LearnerStatus
from amago_like.loading import TrajectoryWriter


class Role(Enum):
    """A process's role follows from its options. All data-parallel ranks have the same one.

    | Role | Collects | Weights | Run folder |
    |---|---|---|---|
    | trainer | yes | its own | owns it |
    | learner | no: it has actors, or offline data | its own | owns it |
    | actor | yes | follows a learner's | adds trajectories and a log of its own |
    | evaluator | no | follows a learner's | adds a log of its own |
    """

    TRAINER, LEARNER, ACTOR, EVALUATOR = "trainer", "learner", "actor", "evaluator"

    @property
    def collects(self) -> bool:
        return self in (Role.TRAINER, Role.ACTOR)

    @property
    def follows(self) -> bool:
        """Whether another process owns the weights and the run folder."""
        return self in (Role.ACTOR, Role.EVALUATOR)


@dataclass(frozen=True)
class Backends:
    """Replacements for the run folder as the link to other processes. Set them before `start`.

    Attributes:
        fetch_weights: Loads the learner's weights into an agent, and returns their status.
        sink: Takes this process's trajectories.
        collector: Builds the collector, for a learner whose rollout workers are elsewhere.
        supervise: Is called whenever a learner looks for new data, to replace dead actors.
    """

    fetch_weights: Callable[[nn.Module], LearnerStatus] | None = None
    sink: TrajectoryWriter | None = None
    collector: Callable[[], Collector] | None = None
    supervise: Callable[[], None] = lambda: None
