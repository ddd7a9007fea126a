"""Replay whose windows start from the RSSM's stored deterministic state."""

import numpy as np

from amago_like.errors import ConfigError
from amago_like.hindsight import NoOpRelabeler
from amago_like.loading import Batch, BatchSize, DiskTrajDataset
from amago_like.loading.formats.shard import Shard
from amago_like.methods.dreamer.size import DreamerSize
from amago_like.settings import configurable
from amago_like.system.files import PathLike


@configurable("methods.dreamer")
class LatentReplay(DiskTrajDataset):
    """A `DiskTrajDataset`, with its settings, that stores the deterministic state h_t of each step.

    The stochastic state z_t is not stored: a window's first one is inferred again.
    """

    def __init__(self, dset_root: PathLike, dset_name: str) -> None:
        super().__init__(dset_root, dset_name)
        if type(self.relabeler) is not NoOpRelabeler:
            raise ConfigError("Dreamer takes no relabeler: its stored memories would not match.")
        self.table_folder = self._keep_states(DreamerSize().memory).folder

    def sample_batch(self, size: BatchSize, seed: int) -> Batch:
        return self._gather_batch(size, seed)

    def memories_of(self, shard: Shard) -> np.ndarray:
        """Return a shard's (rows, memory) states. They are zero if none of this size was kept."""
        assert self._store.memory.states is not None
        return self._store.memory.states.of(shard)
