"""Stored recurrent states (Kapturowski et al., 2019), which updates refresh as they go."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from amago_like.errors import ConfigError, FormatError, warn
from amago_like.loading.batch import Batch
from amago_like.loading.formats import reading
from amago_like.loading.formats.shard import EXTRAS, Shard
from amago_like.loading.replay.buffer import RowBuffer
from amago_like.system.devices import on_host
from amago_like.system.files import atomic_write, check_version

MEMORY = "memory"
"""The extra in which acting records the (N, width) state that each timestep started from."""

FORMAT_VERSION = 1
_VERSION_KEY = "amago_like_latents"
_SUFFIX = ".latents"
_MOST_PENDING = 64  # batches


def state_updates(states: Tensor, timesteps: range) -> dict[str, Tensor]:
    """The replay updates that store (B, K, width) states for these K timesteps of every row."""
    steps = timesteps.start + timesteps.step * torch.arange(len(timesteps))
    return {MEMORY: states.detach(), "timesteps": steps}


class StateTable:
    """A float16 state for each stored timestep, in memory whether or not the timestep is."""

    def __init__(self, width: int, folder: Path) -> None:
        self.width, self.folder, self.buffer = width, folder, RowBuffer()
        self._pending: list[tuple[np.ndarray, np.ndarray, Tensor]] = []

    def first_states(self, shard: Shard) -> np.ndarray:
        """As last saved, or else as recorded. Zeros if no agent of this width recorded any."""
        states = np.zeros((shard.row_count, self.width), np.float16)
        if shard.layout.get(column := EXTRAS + MEMORY, [None])[0] == (self.width,):
            with suppress(FormatError, FileNotFoundError), reading(shard.path):  # sampling tells
                states[:] = shard.rows(0, shard.row_count, [column])[column]
        if shard.path is not None and self._path_for(shard.path).exists():
            self._load_into(states, shard.file_row, self._path_for(shard.path))
        return states

    def of(self, shard: Shard) -> np.ndarray:
        """A (rows, width) copy."""
        return self.buffer.read(MEMORY, shard.state_row, shard.state_row + shard.row_count)

    def fill_in(self, batch: Batch, state_rows: np.ndarray) -> None:
        batch.states = self.buffer.gather(state_rows, [MEMORY])[MEMORY]
        batch.state_rows = state_rows

    def write_back(self, batch: Batch, updates: dict[str, Tensor]) -> None:
        """Store fresh states. Those on a GPU stay there for a while, so that no update waits."""
        if batch.state_rows is None or MEMORY not in updates:
            return
        timesteps, states = updates["timesteps"].numpy(), updates[MEMORY].half()
        real = timesteps <= batch.ends[:, None]
        self._pending.append((batch.state_rows[:, None] + timesteps, real, states))
        if states.is_cpu or len(self._pending) >= _MOST_PENDING:
            self.settle()

    def settle(self) -> None:
        """Store the states that are still on a GPU."""
        pending, self._pending = self._pending, []
        for rows, real, states in on_host(pending):
            fresh = states.numpy()[real]
            if np.isfinite(fresh).all():
                self.buffer.scatter(rows[real], {MEMORY: fresh})

    def _path_for(self, trajectories: Path) -> Path:
        return self.folder / f"{trajectories.name}{_SUFFIX}"

    def _load_into(self, states: np.ndarray, file_row: int, path: Path) -> None:
        """Each saved part is named by the row of the trajectory file that it starts at."""
        try:
            with safe_open(path, "np", backend="pread") as file:
                check_version(path, int((file.metadata() or {})[_VERSION_KEY]), FORMAT_VERSION)
                for name in file.keys():  # noqa: SIM118
                    if 0 <= (start := int(name) - file_row) < len(states):
                        part = file.get_tensor(name)[: len(states) - start]
                        states[start : start + len(part)] = part
        except ConfigError:
            raise
        except (SafetensorError, OSError, KeyError, ValueError) as error:
            warn(f"Cannot use {path} ({error}). Those memories will be worked out again.")

    def save(self, shards: Iterable[Shard]) -> None:
        """A file for each file of these shards. Any other in the folder is deleted."""
        self.settle()
        by_file: defaultdict[Path, list[Shard]] = defaultdict(list)
        for shard in shards:
            if shard.path is not None:
                by_file[self._path_for(shard.path)].append(shard)
        for path, members in by_file.items():
            parts = {str(shard.file_row): self.of(shard) for shard in members}
            with atomic_write(path) as file:
                file.write(safetensors.numpy.save(parts, {_VERSION_KEY: str(FORMAT_VERSION)}))
        for path in set(self.folder.glob(f"*{_SUFFIX}")) - by_file.keys():
            path.unlink(missing_ok=True)
