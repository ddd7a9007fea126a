"""Replay whose windows start from the model's memory at that step, not from nothing."""

import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from amago_like.errors import ConfigError, warn
from amago_like.files import PathLike, atomic_write, check_version
from amago_like.hindsight import NoOpRelabeler
from amago_like.loading import Batch, DiskTrajDataset
from amago_like.loading.batch import Window, cut_window, gather_windows
from amago_like.loading.datasets.base import BatchSize
from amago_like.loading.formats.shard import EXTRAS, Shard
from amago_like.methods.dreamer.size import DreamerSize
from amago_like.settings import configurable

__all__ = ["LatentReplay"]

MEMORY = "memory"
FORMAT_VERSION = 1
_VERSION_KEY = "amago_like_latents"
_SUFFIX = ".latents"


@dataclass
class LatentBatch(Batch):
    """Windows with the model's memory.

    Attributes:
        start_memories: (B, memory) at each window's first timestep.
        new_memories: (n, memory) of all real timesteps. The agent sets it, for storing.
    """

    start_memories: Tensor = field(kw_only=True)
    new_memories: Tensor | None = None

    def _apply(self, function: Callable[[Tensor], Tensor]) -> Batch:
        self.start_memories = function(self.start_memories)
        return super()._apply(function)


@configurable("methods.dreamer")
class LatentReplay(DiskTrajDataset):
    """A `DiskTrajDataset`, with its settings, and a table of the memory at each timestep.

    The table begins as what was recorded while acting, and each update rewrites the rows that it
    trained on. Latents are not stored: a window's first one is inferred again.
    """

    def __init__(self, dset_root: PathLike, dset_name: str) -> None:
        super().__init__(dset_root, dset_name)
        if type(self.relabeler) is not NoOpRelabeler:
            raise ConfigError("Dreamer takes no relabeler: its stored memories would not match.")
        self.table_folder = Path(self.fifo_path).with_name("latents")
        self._width = DreamerSize().memory
        self._in_training: tuple[LatentBatch, list[np.ndarray]] | None = None

    def configure_from_experiment(self, experiment: Any) -> None:
        if experiment.dloader_workers:
            raise ConfigError(
                "Dreamer writes to its replay after each update, which loader workers would not "
                "see. Set Experiment.dloader_workers = 0."
            )
        super().configure_from_experiment(experiment)

    def sample_batch(self, size: BatchSize, seed: int) -> Batch:
        self._write_back()
        uniform = random.Random(seed).random

        def cut(shard: Shard, index: int) -> tuple[Window, np.ndarray]:
            window = cut_window(shard, index, self.max_seq_len, self.padded_sampling, uniform())
            entry = shard.entries[index]
            row = entry.first_row + window.start_time - entry.start_time
            return window, self.memories_of(shard)[row : row + window.length + 1]

        drawn = size.fill(lambda: self._read_any(uniform, cut), lambda pair: pair[0].length)
        windows, rows = zip(*drawn, strict=True)
        assert self.store.layout is not None
        starts = torch.from_numpy(np.stack([own[0] for own in rows]))
        batch = LatentBatch(
            **vars(gather_windows(windows, self.store.layout)), start_memories=starts
        )
        self._in_training = batch, list(rows)
        return batch

    def apply_updates(self, batch: Batch, updates: dict[str, Tensor]) -> None:
        if isinstance(batch, LatentBatch):
            batch.new_memories = updates[MEMORY]

    def on_end_of_training(self, experiment: Any) -> None:
        self._write_back()

    def _write_back(self) -> None:
        """Put off until now, so that a GPU is not waited for in the middle of an update."""
        pending, self._in_training = self._in_training, None
        if pending is None or (new := pending[0].new_memories) is None:
            return
        memories, rows = new.half().cpu().numpy(), pending[1]
        if np.isfinite(memories).all():
            ends = np.cumsum([len(own) for own in rows])
            for own, fresh in zip(rows, np.split(memories, ends[:-1]), strict=True):
                own[1:] = fresh[1:]  # row 0 was only read, and another window may have renewed it

    # The table

    def memories_of(self, shard: Shard) -> np.ndarray:
        """(rows, memory) float16. Zeros for data that no agent of this size recorded."""
        if MEMORY not in shard.derived:
            table = np.zeros((shard.row_count, self._width), np.float16)
            if shard.layout.get(EXTRAS + MEMORY, [None])[0] == (self._width,):
                table[:] = shard.rows(0, shard.row_count)[EXTRAS + MEMORY]
            if shard.path is not None and self._table_path(shard.path).exists():
                self._load_into(table, shard.file_row, self._table_path(shard.path))
            shard.derived[MEMORY] = table
        return shard.derived[MEMORY]

    def _table_path(self, trajectories: Path) -> Path:
        return self.table_folder / f"{trajectories.name}{_SUFFIX}"

    def _load_into(self, table: np.ndarray, file_row: int, path: Path) -> None:
        """Each saved part is named by the row of the trajectory file that it starts at."""
        try:
            with safe_open(path, "np") as file:
                check_version(path, int((file.metadata() or {})[_VERSION_KEY]), FORMAT_VERSION)
                for name in file.keys():  # noqa: SIM118
                    if 0 <= (start := int(name) - file_row) < len(table):
                        part = file.get_tensor(name)[: len(table) - start]
                        table[start : start + len(part)] = part
        except ConfigError:
            raise
        except (SafetensorError, OSError, KeyError, ValueError) as error:
            warn(f"Cannot use {path} ({error}). Those memories will be worked out again.")

    def on_checkpoint(self) -> None:
        shards = [*self.store.fifo.shards, *self.store.protected.shards]
        parts: defaultdict[Path, dict[str, np.ndarray]] = defaultdict(dict)
        for shard in shards:
            if shard.path is not None:
                parts[self._table_path(shard.path)][str(shard.file_row)] = self.memories_of(shard)
        for path, tables in parts.items():
            with atomic_write(path) as file:
                file.write(safetensors.numpy.save(tables, {_VERSION_KEY: str(FORMAT_VERSION)}))
        self._remove_tables(but=set(parts))

    def _remove_tables(self, but: set[Path]) -> None:
        for path in set(self.table_folder.glob(f"*{_SUFFIX}")) - but:
            path.unlink(missing_ok=True)

    def delete(self, delete_protected: bool = False) -> None:
        super().delete(delete_protected)
        self._remove_tables(but=set())
