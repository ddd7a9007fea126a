"""Trajectories one way and weights the other, between processes that share a run folder."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Protocol

from torch import nn

from amago_like.engine.checkpoints.weights import load_weights, read_weights, write_weights
from amago_like.errors import FormatError, warn
from amago_like.files import NewerFormatError
from amago_like.loading import RLDataset, TrajectoryWriter

__all__: list[str] = []


@dataclass(frozen=True)
class LearnerStatus:
    """Travels in the same file as the weights, so the two always match.

    Attributes:
        updates: The version of the weights.
        frames: Steps that the agents took; a repeated action counts once.
        counted_until: Files named with a later time are not in `frames` yet.
        waiting: The learner needs more data before it can go on.
    """

    updates: int = 0
    frames: int = 0
    trained_timesteps: int = 0
    counted_until: float = 0.0
    waiting: bool = False
    finished: bool = False


class Exchange(Protocol):
    def open_writer(self, save_trajs_as: str, sole_reader: bool) -> TrajectoryWriter | None:
        """Where this process's trajectories go."""

    def publish(self, agent: nn.Module, status: LearnerStatus) -> None: ...

    def has_news(self) -> bool:
        """Whether `fetch` would give something that it has not given before."""

    def fetch(self, agent: nn.Module) -> LearnerStatus | None:
        """Load the newest weights into `agent`. None, with a warning, if there are none."""


class DiskExchange:
    def __init__(self, weights_path: Path, dataset: RLDataset) -> None:
        self._path, self._dataset = weights_path, dataset
        self._fetched: tuple[int, ...] | None = None

    def open_writer(self, save_trajs_as: str, sole_reader: bool) -> TrajectoryWriter | None:
        return self._dataset.open_writer(save_trajs_as, sole_reader)

    def publish(self, agent: nn.Module, status: LearnerStatus) -> None:
        write_weights(self._path, agent, **asdict(status))

    def _signature(self) -> tuple[int, ...]:
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return ()
        return status.st_ino, status.st_mtime_ns, status.st_size

    def has_news(self) -> bool:
        return self._signature() != self._fetched

    def fetch(self, agent: nn.Module) -> LearnerStatus | None:
        self._fetched = self._signature()
        try:
            state, facts = read_weights(self._path)
        except NewerFormatError:
            raise
        except FileNotFoundError:
            warn(f"There are no weights at {self._path} yet. Keeping the current ones.")
            return None
        except (FormatError, OSError) as error:
            warn(f"Cannot read the latest weights, so the current ones are kept: {error}")
            return None
        load_weights(agent, state, self._path)
        known = {field.name for field in fields(LearnerStatus)}
        return LearnerStatus(**{name: value for name, value in facts.items() if name in known})
