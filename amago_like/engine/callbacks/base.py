"""The base class of callbacks."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from amago_like.engine.run.schedule import Interval
from amago_like.system.overrides import overrides

if TYPE_CHECKING:
    from amago_like.experiment import Experiment


class Callback:
    """A callback does periodic work. It is called on every rank, once in each interval.

    The call comes after an epoch, and the other methods are hooks. A callback is checkpointed if it
    has `state_dict` and `load_state_dict`.

    Args:
        every: The interval: epochs, or text such as "500 updates" or "10 minutes". 0 is never.

    Attributes:
        at_end: Also call it when the run has finished, unless it was interrupted.
        reads_checkpoints: Run its `after_checkpoint` after the others', which may add files.
        only_observes: It changes nothing in the run's envs, policy or evaluator but weights, so
            other processes may collect and validate. A subclass that overrides a hook must set it
            again.
    """

    at_end = reads_checkpoints = only_observes = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        declarer = next(parent for parent in cls.__mro__ if "only_observes" in vars(parent))
        if overrides(cls, declarer):
            cls.only_observes = False

    def __init__(self, every: int | str = 1) -> None:
        self.interval = Interval(every, f"{type(self).__name__}.every")

    def prepare(self, experiment: "Experiment") -> None:
        """Check settings and set up. It runs once the envs and the agent exist."""

    def __call__(self, experiment: "Experiment") -> None:
        """Do the periodic work."""

    def on_new_weights(self, experiment: "Experiment") -> None:
        """React to a fresh start, or to weights that were loaded without their training state."""

    def while_training(self, experiment: "Experiment") -> AbstractContextManager[None]:
        """Return a context manager that surrounds each epoch's updates."""
        return nullcontext()

    def after_update(self, experiment: "Experiment") -> None:
        """React to a gradient update."""

    def after_checkpoint(self, experiment: "Experiment", folder: Path) -> None:
        """React to a new checkpoint in `folder`. It is skipped if an error is ending the run."""

    def close(self) -> None:
        """Release resources, as the experiment is closed."""


def by_checkpoint_name(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Name each callback by its class and count, so that adding another class renames none."""
    kinds = [type(callback).__name__ for callback in callbacks]
    numbered = (f"callback {kinds[:index].count(kind)} {kind}" for index, kind in enumerate(kinds))
    return dict(zip(numbered, callbacks, strict=True))
