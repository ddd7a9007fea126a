"""Windows of trajectories as tensors, and right-padded batches of them."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from amago_like.hindsight import FrozenTraj
from amago_like.loading.formats.shard import OBS, RL2S, Layout, Shard, with_prefix
from amago_like.nets.layers.packing import MAGIC_PAD_VAL
from amago_like.settings.checks import checked
from amago_like.spaces import Arrays

__all__ = ["Batch", "RLData", "RLData_pad_collate"]

PaddedSampling = Literal["none", "left", "right", "both", "clamped"]


def window_bounds(length: int, window: int, mode: str, draw: float) -> tuple[int, int]:
    """The first transition of a window, and one past its last. `draw` is uniform on [0, 1).

    "left" and "right" let the window hang over that end of the trajectory before it is clipped,
    so that the steps there are sampled about as often as the rest. "clamped" slides such a
    window back inside instead, so that it keeps its full length.
    """
    if length <= window:
        return 0, length
    if mode == "clamped":
        start = min(max(int(draw * length) - window // 2, 0), length - window)
        return start, start + window
    lowest = 1 - window if mode in ("left", "both") else 0
    highest = length - min(2, window) if mode in ("right", "both") else length - window
    start = lowest + int(draw * (highest - lowest + 1))
    return max(start, 0), min(start + window, length)


@dataclass
class RLData:
    """n transitions as tensors.

    Attributes:
        obs: (n+1, ...) for each key.
        rews, dones: (n, 1). `dones` means terminated, not truncated.
        actions: (n, A) in stored form.
        time_idxs: (n+1, 1). A missing last one is filled in.
        rl2s: (n+1, 1+A). If omitted, it is built for a trajectory that starts its episode.
    """

    obs: dict[str, Tensor]
    rews: Tensor
    dones: Tensor
    actions: Tensor
    time_idxs: Tensor
    rl2s: Tensor = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        length = len(self.actions)
        if length < 1 or self.actions.ndim != 2:
            raise ValueError(f"RLData.actions must be (n, A), not {tuple(self.actions.shape)}.")
        self.actions = self.actions.float()
        self.rews, self.dones = self.rews.float().reshape(-1, 1), self.dones.bool().reshape(-1, 1)
        self.time_idxs = self.time_idxs.long().reshape(-1, 1)
        _require_rows(length, rews=self.rews, dones=self.dones)
        if self.rl2s is None:
            led_here = torch.cat([self.rews, self.actions], dim=-1)
            self.rl2s = torch.cat([torch.zeros_like(led_here[:1]), led_here])
        if len(self.time_idxs) == length:
            self.time_idxs = torch.cat([self.time_idxs, self.time_idxs[-1:] + 1])
            if all(len(tensor) == length for tensor in self.obs.values()):
                self._do_without_final_observation()
        timesteps = {f"obs['{key}']": tensor for key, tensor in self.obs.items()}
        _require_rows(len(self) + 1, time_idxs=self.time_idxs, rl2s=self.rl2s, **timesteps)

    def _do_without_final_observation(self) -> None:
        """Offline data often ends this way. Nothing is bootstrapped from a terminal one."""
        if self.dones[-1]:
            self.obs = {key: torch.cat([tensor, tensor[-1:]]) for key, tensor in self.obs.items()}
        elif len(self) > 1:
            self._keep(0, len(self) - 1)

    @classmethod
    def from_frozen(cls, traj: FrozenTraj) -> "RLData":
        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(array))

        obs = {key: tensor(array) for key, array in traj.obs.items()}
        fields = (traj.rews, traj.dones, traj.actions, traj.time_idxs)
        return cls(obs, *map(tensor, fields), rl2s=tensor(traj.rl2s).float())  # type: ignore[misc]

    def __len__(self) -> int:
        return len(self.actions)

    def random_slice(self, length: int, padded_sampling: str = "none") -> "RLData":
        """Cut this object down to a window of at most `length` transitions, and return it."""
        checked("padded_sampling", padded_sampling, PaddedSampling)
        self._keep(*window_bounds(len(self), length, padded_sampling, random.random()))
        return self

    def _keep(self, start: int, stop: int) -> None:
        self.obs = {key: tensor[start : stop + 1] for key, tensor in self.obs.items()}
        self.rl2s, self.time_idxs = self.rl2s[start : stop + 1], self.time_idxs[start : stop + 1]
        self.rews, self.dones = self.rews[start:stop], self.dones[start:stop]
        self.actions = self.actions[start:stop]


def _require_rows(expected: int, /, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if len(tensor) != expected:
            raise ValueError(
                f"RLData.{name} has {len(tensor)} rows, not {expected}: n actions need n rewards "
                "and dones, and n+1 of everything else."
            )


@dataclass
class Batch:
    """B windows, padded on the right with `MAGIC_PAD_VAL` to the longest one's L timesteps.

    Attributes:
        obs: (B, L, ...) for each key.
        rl2s: (B, L, 1+A).
        rews, dones: (B, L-1, 1).
        actions: (B, L-1, A).
        time_idxs: (B, L, 1).
        lengths: (B,) real transitions in each row. It stays on the host, so that shapes never
            wait for a device. If omitted, it is read from the padding of `rl2s`.
    """

    obs: dict[str, Tensor]
    rl2s: Tensor
    rews: Tensor
    dones: Tensor
    actions: Tensor
    time_idxs: Tensor
    lengths: np.ndarray = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.lengths is None:
            real = (self.rl2s != MAGIC_PAD_VAL).any(-1)
            self.lengths = real[:, 1:].sum(1).cpu().numpy()

    def _apply(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        self.obs = {key: function(tensor) for key, tensor in self.obs.items()}
        for name in ("rl2s", "rews", "dones", "actions", "time_idxs"):
            setattr(self, name, function(getattr(self, name)))
        return self

    def to(self, device: torch.device | str) -> "Batch":
        """Move the tensors in place, and return this batch."""
        upload = torch.device(device).type == "cuda"
        return self._apply(lambda tensor: tensor.to(device, non_blocking=upload))

    def pin_memory(self) -> "Batch":
        return self._apply(Tensor.pin_memory)


def RLData_pad_collate(samples: Sequence[RLData]) -> Batch:
    def pad(tensors: list[Tensor]) -> Tensor:
        return pad_sequence(tensors, batch_first=True, padding_value=MAGIC_PAD_VAL)

    shared_keys = [key for key in samples[0].obs if all(key in other.obs for other in samples)]
    return Batch(
        obs={key: pad([sample.obs[key] for sample in samples]) for key in shared_keys},
        rl2s=pad([sample.rl2s for sample in samples]),
        rews=pad([sample.rews for sample in samples]),
        dones=pad([sample.dones for sample in samples]),
        actions=pad([sample.actions for sample in samples]),
        time_idxs=pad([sample.time_idxs for sample in samples]),
        lengths=np.array([len(sample) for sample in samples]),
    )


class Window(NamedTuple):
    """Rows of a shard, not yet copied."""

    rows: Arrays
    length: int
    start_time: int
    terminated: bool


def cut_window(shard: Shard, index: int, window: int, mode: str, draw: float) -> Window:
    first_row, length, start_time, terminated, *_ = shard.entries[index]
    start, stop = window_bounds(length, window, mode, draw)
    rows = shard.rows(first_row + start, first_row + stop + 1)
    return Window(rows, stop - start, start_time + start, terminated and stop == length)


def gather_windows(windows: Sequence[Window], layout: Layout) -> Batch:
    """The batch that `RLData_pad_collate` would give, with one copy and no object per window."""
    _, *facts = zip(*windows, strict=True)
    lengths, start_times, terminated = (np.array(values)[:, None] for values in facts)
    steps = np.arange(lengths.max() + 1)
    padding = steps > lengths
    columns = {}
    for name, (shape, dtype) in layout.items():
        columns[name] = column = np.empty((*padding.shape, *shape), dtype)
        for row, window in zip(column, windows, strict=True):
            row[: window.length + 1] = window.rows[name]
        column[padding] = MAGIC_PAD_VAL
    rl2s = columns[RL2S]
    dones = steps[1:] + terminated > lengths
    time_idxs = np.where(padding, int(MAGIC_PAD_VAL), start_times + steps)
    return Batch(
        obs={key: torch.from_numpy(array) for key, array in with_prefix(columns, OBS).items()},
        rl2s=torch.from_numpy(rl2s),
        rews=torch.from_numpy(rl2s[:, 1:, :1].copy()),
        dones=torch.from_numpy(dones[..., None]),
        actions=torch.from_numpy(rl2s[:, 1:, 1:].copy()),
        time_idxs=torch.from_numpy(time_idxs[..., None]),
        lengths=lengths[:, 0],
    )
