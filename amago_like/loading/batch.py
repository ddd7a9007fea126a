"""Windows of trajectories as tensors, and right-padded batches of them."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map_only

from amago_like.hindsight import FrozenTraj
from amago_like.nets.layers.packing import MAGIC_PAD_VAL, Packing, upload
from amago_like.settings.checks import checked

__all__ = ["Batch", "BatchSize", "RLData", "RLData_pad_collate"]

T = TypeVar("T")
PaddedSampling = Literal["none", "left", "right", "both", "clamped"]


def window_bounds(
    length: np.ndarray | int, window: int, mode: str, draw: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """The first transition of each window, and one past its last. `draw` is uniform on [0, 1).

    "left" and "right" let the window hang over that end of the trajectory before it is clipped,
    so that the steps there are sampled about as often as the rest. "clamped" slides such a
    window back inside instead, so that it keeps its full length. "any step" starts at a uniform
    step even of a trajectory that would fit whole.
    """
    if mode == "any step":
        start = np.multiply(draw, length).astype(np.int64)
    elif mode == "clamped":
        start = np.multiply(draw, length).astype(np.int64) - window // 2
        start = np.maximum(np.minimum(start, length - window), 0)
    else:
        lowest = 1 - window if mode in ("left", "both") else 0
        highest = length - (min(2, window) if mode in ("right", "both") else window)
        start = lowest + np.multiply(draw, highest - lowest + 1).astype(np.int64)
        start *= length > window
    return np.maximum(start, 0), np.minimum(start + window, length)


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
        draw = random.random()
        if len(self) > length:
            self._keep(*map(int, window_bounds(len(self), length, padded_sampling, draw)))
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


@dataclass(frozen=True)
class BatchSize:
    """A fixed number of rows or, if that is None, as many as it takes to reach `timesteps`."""

    rows: int | None
    timesteps: int = 0
    min_rows: int = 4  # however long they are, fewer windows are too correlated

    def wants_more(self, rows: int, timesteps: int) -> bool:
        too_short = self.rows is None and timesteps < self.timesteps
        return too_short or rows < (self.rows or self.min_rows)

    def rows_of(self, window: int) -> int:
        """For windows that all have this many timesteps."""
        return self.rows or max(self.min_rows, self.timesteps // window)

    def timesteps_at_most(self, window: int) -> int:
        """Roughly, for a number of rows that is not fixed."""
        return self.rows * window if self.rows else self.timesteps

    def fill(self, draw: Callable[[], T], length_of: Callable[[T], int]) -> list[T]:
        windows: list[T] = []
        total = 0
        while self.wants_more(len(windows), total):
            windows.append(draw())
            total += length_of(windows[-1])
        return windows


@dataclass
class Batch:
    """B windows, padded on the right with `MAGIC_PAD_VAL` to the longest one's L timesteps.

    Attributes:
        obs: (B, L, ...) for each key.
        rl2s: (B, L, 1+A).
        rews, dones: (B, L-1, 1).
        actions: (B, L-1, A).
        time_idxs: (B, L, 1).
        lengths: (B,) transitions to learn from in each row. It stays on the host, so that shapes
            never wait for a device. If omitted, it is read from the padding of `rl2s`.
        burn_in: (B,) on the host: timesteps before those, which only warm up the recurrent state.
        states: (B, ...) stored recurrent states that the rows start from.
        state_rows: (B,) on the host: where those are stored, for an update to write back.
        targets: What a method's preparation step has added, such as advantages.
    """

    obs: dict[str, Tensor]
    rl2s: Tensor
    rews: Tensor
    dones: Tensor
    actions: Tensor
    time_idxs: Tensor
    lengths: np.ndarray = None  # type: ignore[assignment]
    burn_in: np.ndarray | None = field(default=None, kw_only=True)
    states: Tensor | None = field(default=None, kw_only=True)
    state_rows: np.ndarray | None = field(default=None, kw_only=True)
    targets: dict[str, Tensor] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.lengths is None:
            real = (self.rl2s != MAGIC_PAD_VAL).any(-1)
            self.lengths = real[:, 1:].sum(1).cpu().numpy()

    @property
    def ends(self) -> np.ndarray:
        """(B,) the index of each row's last real timestep."""
        return self.lengths if self.burn_in is None else self.burn_in + self.lengths

    def packing(self) -> Packing:
        """Where the real timesteps lie, burn-in included."""
        return Packing(self.ends + 1, self.rl2s.shape[1], self.rl2s.device)

    def transitions(self) -> Packing:
        """Where those that are learned from lie, in (B, L-1)."""
        return Packing(self.ends, self.rews.shape[1], self.rl2s.device, self.burn_in)

    def acted(self) -> Tensor:
        """(T,) bool over `packing`: whether the transition from each timestep is learned from."""
        width = self.rl2s.shape[1]
        acted = self.learned_steps(width)[np.arange(width) <= self.ends[:, None]]
        return upload(acted, self.rl2s.device)

    def transition_count(self) -> int | Tensor:
        return int(self.lengths.sum())

    def learned_steps(self, width: int) -> np.ndarray:
        """(B, `width`) bool: whether the transition from each timestep is learned from."""
        steps = np.arange(width)
        real = steps < self.ends[:, None]
        return real if self.burn_in is None else real & (steps >= self.burn_in[:, None])

    def _apply(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        self.obs = {key: function(tensor) for key, tensor in self.obs.items()}
        for name in ("rl2s", "rews", "dones", "actions", "time_idxs"):
            setattr(self, name, function(getattr(self, name)))
        for name in ("states", "targets"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, tree_map_only(Tensor, function, value))
        return self

    def to(self, device: torch.device | str) -> "Batch":
        """Move the tensors in place, and return this batch."""
        upload = torch.device(device).type == "cuda"
        return self._apply(lambda tensor: tensor.to(device, non_blocking=upload))

    def pin_memory(self) -> "Batch":
        return self._apply(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor)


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
