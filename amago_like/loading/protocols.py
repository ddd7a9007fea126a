"""What a dataset's hooks may read of the `Experiment`, which this layer cannot import.

A method's own dataset that needs more casts its argument to `Experiment`.
"""

from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

import torch

from amago_like.loading.batch import PaddedSampling

T = TypeVar("T")


class RankGroup(Protocol):
    """The data-parallel ranks. All must make the same calls in the same order."""

    rank: int
    count: int
    is_main: bool

    def gather(self, value: T) -> list[T]: ...
    def from_main(self, value: T) -> T: ...


class RunSettings(Protocol):
    """What is known before the envs and the agent exist."""

    max_seq_len: int
    padded_sampling: PaddedSampling
    batch_size: int | None
    train_batches_per_epoch: int
    dloader_workers: int
    has_dset_edit_rights: bool
    action_repeat: int

    @property
    def ranks(self) -> RankGroup: ...
    @property
    def run_seed(self) -> int: ...
    @property
    def collects(self) -> bool: ...
    @property
    def learns(self) -> bool: ...


class RunState(Protocol):
    """A run that has started."""

    @property
    def ranks(self) -> RankGroup: ...
    @property
    def epoch(self) -> int: ...
    @property
    def weights_version(self) -> int: ...
    @property
    def policy(self) -> torch.nn.Module: ...
    @property
    def DEVICE(self) -> torch.device: ...
    def caster(self) -> AbstractContextManager[object]: ...


def window_memory(agent: torch.nn.Module) -> tuple[int, int]:
    """What an agent asks of windows: timesteps of burn-in, and the width of a stored state."""
    return getattr(agent, "window_memory", (0, 0))
