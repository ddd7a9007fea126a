"""How weights get from a learner to rollout workers: through a file, or in memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from amago_like.engine.checkpoints.weights import load_weights, read_weights, write_weights
from amago_like.errors import FormatError, warn
from amago_like.system.devices import on_host
from amago_like.system.files import PASSING_ERRORS, NewerFormatError


@dataclass(frozen=True)
class LearnerStatus:
    """What a learner tells its actors. It travels with the weights, so the two always match.

    Attributes:
        updates: The version of the weights.
        frames: Steps that the agents took; a repeated action counts once.
        waiting: The learner needs more data before it can go on.
        file_marks: For each writer, the time in the name of its last file that is in `frames`.
            It is None if the learner counts no files.
    """

    updates: int = 0
    frames: int = 0
    trained_timesteps: int = 0
    waiting: bool = False
    finished: bool = False
    file_marks: dict[str, float] | None = None


class Snapshot(NamedTuple):
    """A copy of an agent's weights as arrays, which Ray shares on a node without copying."""

    arrays: dict[str, np.ndarray]
    status: LearnerStatus

    @classmethod
    def of(cls, agent: nn.Module, status: LearnerStatus = LearnerStatus()) -> "Snapshot":
        state = on_host(agent.state_dict()).items()
        return cls({name: value.numpy().copy() for name, value in state}, status)

    def load_into(self, agent: nn.Module) -> None:
        agent.load_state_dict({name: torch.tensor(array) for name, array in self.arrays.items()})

    @contextmanager
    def swapped_into(self, agent: nn.Module) -> Iterator[None]:
        """Give the agent these weights for a block, and then its own again."""
        own = Snapshot.of(agent)
        self.load_into(agent)
        try:
            yield
        finally:
            own.load_into(agent)


class DiskWeights:
    """Passes weights through one file. A missing or unreadable file gives a warning."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fetched: tuple[int, ...] | None = None

    def publish(self, agent: nn.Module, status: LearnerStatus) -> None:
        write_weights(self._path, agent, **asdict(status))

    def _signature(self) -> tuple[int, ...]:
        try:  # opening it makes NFS ask the server, where `stat` would answer from its cache
            with open(self._path, "rb") as file:
                status = os.fstat(file.fileno())
        except OSError:  # `fetch` says why
            return ()
        return status.st_ino, status.st_mtime_ns, status.st_size

    def has_new_weights(self) -> bool:
        """Return whether `fetch` would give something that it has not given before."""
        return self._signature() != self._fetched

    def fetch(self, agent: nn.Module) -> LearnerStatus | None:
        """Load the newest weights into `agent`, and return their status, if there are any."""
        self._fetched = self._signature()
        try:
            state, facts = read_weights(self._path)
        except NewerFormatError:
            raise
        except FileNotFoundError:
            warn(f"There are no weights at {self._path} yet. Keeping the current ones.")
            return None
        except (FormatError, OSError) as error:
            if getattr(error, "errno", None) in PASSING_ERRORS:
                self._fetched = None
            warn(f"Cannot read the latest weights, so the current ones are kept: {error}")
            return None
        load_weights(agent, state, self._path)
        known = {field.name for field in fields(LearnerStatus)}
        return LearnerStatus(**{name: value for name, value in facts.items() if name in known})
