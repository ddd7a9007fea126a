"""The default dataset: a replay buffer on disk."""

import random
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces

from amago_like.errors import ConfigError, FormatError, RunError
from amago_like.files import PathLike, require_writable
from amago_like.hindsight import FrozenTraj, NoOpRelabeler
from amago_like.loading.batch import Batch, RLData, Window, cut_window, gather_windows
from amago_like.loading.datasets.base import BatchSize, RLDataset
from amago_like.loading.formats import MAX_FILE_BYTES, get_path_to_trajs, reading
from amago_like.loading.formats.shard import OBS, RL2S, Shard
from amago_like.loading.protocols import RunState
from amago_like.loading.replay.store import TrajectoryStore
from amago_like.loading.replay.writer import FILES_PER_BUFFER, TrajectoryWriter
from amago_like.settings import Count, Size, configurable

__all__ = ["DiskTrajDataset"]

T = TypeVar("T")


@configurable("loading")
class DiskTrajDataset(RLDataset):
    """Samples uniformly from `<dset_root>/<dset_name>/buffer/fifo` and `.../protected`.

    Args:
        dset_max_size: Trajectories kept in `fifo`; the oldest go first. `protected` is never
            evicted from.
        dset_min_size: Training starts once there are more trajectories than this.
        relabeler: Rewrites each sampled trajectory before a window is cut from it.
        dset_max_bytes: A further limit on `fifo`, counting uncompressed bytes.
        cache_bytes: This much is held in memory; the rest is read from disk as it is sampled.
        max_file_bytes: A file that is, or unpacks to, more than this is skipped unread.
        weight_by_length: Pick a trajectory in proportion to how many windows long it is (at
            least one), so that the steps of long episodes are not sampled less than others.
    """

    def __init__(
        self,
        dset_root: PathLike,
        dset_name: str,
        dset_max_size: Size = 20_000,
        dset_min_size: Count = 1,
        relabeler: Callable[[FrozenTraj], FrozenTraj] | None = None,
        dset_max_bytes: Size | None = None,
        cache_bytes: Count = 2 << 30,
        max_file_bytes: Size = MAX_FILE_BYTES,
        weight_by_length: bool = False,
    ) -> None:
        super().__init__(dset_name)
        self.dset_root = dset_root
        self.dset_max_size, self.dset_min_size = dset_max_size, dset_min_size
        self.dset_max_bytes, self.weight_by_length = dset_max_bytes, weight_by_length
        if isinstance(relabeler, type):
            raise ConfigError(
                f"DiskTrajDataset.relabeler takes an instance: @{relabeler.__name__}()."
            )
        self.relabeler = relabeler or NoOpRelabeler()
        self.fifo_path = get_path_to_trajs(dset_root, dset_name, fifo=True)
        self.protected_path = get_path_to_trajs(dset_root, dset_name, fifo=False)
        self._folders = (Path(self.fifo_path), Path(self.protected_path))
        self._store_limits = (cache_bytes, max_file_bytes)
        self._store = TrajectoryStore(*self._folders, *self._store_limits)
        self.arrivals = self._store.arrivals
        self._writer: TrajectoryWriter | None = None

    @property
    def store(self) -> TrajectoryStore:
        self._store.scan_once()
        return self._store

    @property
    def save_new_trajs_to(self) -> str:
        return self.fifo_path

    @property
    def ready_for_training(self) -> bool:
        return self.configured and len(self.store) > self.dset_min_size

    def get_description(self) -> str:
        return f"the newest {self.dset_max_size:,} trajectories, in {self.fifo_path}"

    def expect_spaces(self, rl2_space: spaces.Dict) -> None:
        if type(self.relabeler) is NoOpRelabeler:  # a relabeler may reshape what is stored
            obs_space: Any = rl2_space["obs"]
            leaves = {RL2S: rl2_space["rl2"]} | {OBS + key: v for key, v in obs_space.items()}
            self._store.layout = {
                name: (leaf.shape or (), np.dtype(leaf.dtype)) for name, leaf in leaves.items()
            }

    def open_writer(self, save_trajs_as: str, sole_reader: bool) -> TrajectoryWriter | None:
        if self.save_new_trajs_to != self.fifo_path:
            return super().open_writer(save_trajs_as, sole_reader)
        require_writable(self._folders[0])
        self._folders[1].mkdir(exist_ok=True)
        store = self._store if sole_reader else None
        writer = TrajectoryWriter(self.fifo_path, save_trajs_as, store)
        file_bytes = self.dset_max_bytes and self.dset_max_bytes // FILES_PER_BUFFER
        writer.limit_file_size(self.dset_max_size // FILES_PER_BUFFER, file_bytes)
        self._writer = writer
        return writer

    def on_end_of_collection(self, experiment: RunState | None = None) -> dict[str, Any]:
        store = self._store
        store.refresh(self.dset_max_size if self.has_edit_rights else None, self.dset_max_bytes)
        return {
            "Trajectories in FIFO": len(store.fifo),
            "Trajectories in Protected": len(store.protected),
            "Size (MB)": (store.fifo.nbytes + store.protected.nbytes) / 1e6,
            "Cached (MB)": store.cached_bytes / 1e6,
        }

    def delete(self, delete_protected: bool = False) -> None:
        if self._writer is not None:
            self._writer.flush()  # or its trajectories would reappear later
        for folder in self._folders[: 1 + delete_protected]:
            if folder.exists():
                shutil.rmtree(folder)
        layout = self._store.layout
        self._store = TrajectoryStore(*self._folders, *self._store_limits)
        self._store.layout, self.arrivals = layout, self._store.arrivals
        if self._writer is not None and self._writer.store is not None:
            self._writer.store = self.store

    def sample_random_trajectory(self) -> RLData:
        trajectory = self._read_any(random.random, Shard.trajectory)
        return RLData.from_frozen(self.relabeler(FrozenTraj.copy_of(trajectory)))

    def sample_batch(self, size: BatchSize, seed: int) -> Batch:
        if type(self.relabeler) is not NoOpRelabeler or not self._samples_as(DiskTrajDataset):
            return super().sample_batch(size, seed)
        uniform = random.Random(seed).random

        def cut(shard: Shard, index: int) -> Window:
            return cut_window(shard, index, self.max_seq_len, self.padded_sampling, uniform())

        return self._gather(size.fill(lambda: self._read_any(uniform, cut), lambda one: one.length))

    def _gather(self, windows: Sequence[Window]) -> Batch:
        assert self.store.layout is not None
        return gather_windows(windows, self.store.layout)

    def _pick(self, uniform: Callable[[], float]) -> tuple[Shard, int]:
        store = self._store
        longest = max(store.fifo.longest, store.protected.longest)
        weighted = self.weight_by_length and self.configured and longest > self.max_seq_len
        while True:
            shard, index = store.locate(int(uniform() * len(store)))
            if not weighted:
                return shard, index
            if uniform() * longest <= max(shard.entries[index].length, self.max_seq_len):
                return shard, index

    def _read_any(self, uniform: Callable[[], float], read: Callable[[Shard, int], T]) -> T:
        """Read from a random trajectory, passing over files that have gone bad."""
        store = self.store
        while len(store):
            shard, index = self._pick(uniform)
            if shard.columns is not None:
                return read(shard, index)
            try:
                with reading(shard.path):
                    return read(shard, index)
            except (FormatError, FileNotFoundError) as error:
                store.drop_unreadable(shard, error)
        raise RunError(f"There are no trajectories to sample in {self._folders[0].parent}.")
