"""Batches whose tensors keep their shapes and their places in memory, as a graph needs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from amago_like.loading.batch import Batch
from amago_like.nets.layers.packing import MAGIC_PAD_VAL, FixedPacking, slots

_PER_TIMESTEP, _PER_TRANSITION = ("rl2s", "time_idxs"), ("rews", "dones", "actions")


class BatchShape(NamedTuple):
    """A batch's B and L, its real timesteps, and the transitions that are learned from."""

    rows: int
    width: int
    timesteps: int
    transitions: int

    @classmethod
    def of(cls, batch: Batch) -> "BatchShape":
        rows, width = batch.rl2s.shape[:2]
        return cls(rows, width, rows + int(batch.ends.sum()), int(batch.lengths.sum()))

    @classmethod
    def around(cls, shapes: Sequence["BatchShape"], widest: int) -> "BatchShape":
        """Return a shape that holds all these, with room to grow. L grows to `widest` at most."""
        rows, width, timesteps, transitions = map(_with_room, zip(*shapes, strict=True))
        width = min(width, max(widest, *(shape.width for shape in shapes)))
        return cls(rows, width, min(timesteps, rows * width), min(transitions, rows * (width - 1)))

    def suits(self, other: "BatchShape") -> bool:
        """Return whether this shape holds `other` without being mostly padding."""
        holds = all(own >= needed for own, needed in zip(self, other, strict=True))
        snug = self.rows * self.width <= 8 * other.rows * other.width
        return holds and snug and self.timesteps <= 3 * other.timesteps


def _with_room(sizes: Sequence[int]) -> int:
    """Return the largest size, and up to half as much again if the sizes vary."""
    most = max(sizes)
    return most + min(most // 2, 2 * (most - min(sizes)))


class FixedBatch(Batch):
    """A batch on the device, into which one batch after another is copied.

    It has no `lengths`, since a graph would keep the first batch's for ever. A loss goes by
    `packing`, `transitions`, `acted` and `transition_count`.
    """

    def __init__(self, like: Batch, shape: BatchShape, device: torch.device) -> None:
        def blank(tensor: Tensor, *leading: int) -> Tensor:
            return tensor.new_empty(*leading, *tensor.shape[len(leading) :], device=device)

        rows, width, timesteps, transitions = self.shape = shape
        self.obs = {key: blank(values, rows, width) for key, values in like.obs.items()}
        for name in (*_PER_TIMESTEP, *_PER_TRANSITION):
            setattr(self, name, blank(getattr(like, name), rows, width - (name in _PER_TRANSITION)))
        self.states = None if like.states is None else blank(like.states, rows)
        self.targets = like.targets and {k: blank(v, transitions) for k, v in like.targets.items()}
        self._places = torch.empty(timesteps + transitions, dtype=torch.int64, device=device)

    @property
    def lengths(self) -> np.ndarray:  # type: ignore[override]
        raise RuntimeError("the loss reads Batch.lengths, which are on the host")

    def takes(self, batch: Batch) -> bool:
        """Return whether `load` can take a batch. Those of a mixture may differ in their keys."""
        return self.shape.suits(BatchShape.of(batch)) and _fields(self) == _fields(batch)

    def load(self, batch: Batch) -> None:
        pairs = [(own, batch.obs[key]) for key, own in self.obs.items()]
        pairs += [(getattr(self, k), getattr(batch, k)) for k in (*_PER_TIMESTEP, *_PER_TRANSITION)]
        if self.states is not None:
            pairs.append((self.states, batch.states))  # type: ignore[arg-type]
        for own, values in pairs:
            if own.shape != values.shape:
                own = own.fill_(MAGIC_PAD_VAL)[tuple(map(slice, values.shape))]
            own.copy_(values, non_blocking=True)
        for key, values in (batch.targets or {}).items():
            own = self.targets[key]  # type: ignore[index]
            own[len(values) :] = own[: len(values)].copy_(values, non_blocking=True)[:1].clone()

        _, width, timesteps, _ = self.shape
        places = np.full(len(self._places), -1)
        real, learned = slots(batch.ends + 1, width), slots(batch.ends, width - 1, batch.burn_in)
        places[: len(real)], places[timesteps : timesteps + len(learned)] = real, learned
        self._places.copy_(torch.from_numpy(places), non_blocking=True)

    def packing(self) -> FixedPacking:
        rows, width, timesteps, _ = self.shape
        return FixedPacking(self._places[:timesteps], rows, width)

    def transitions(self) -> FixedPacking:
        rows, width, timesteps, _ = self.shape
        return FixedPacking(self._places[timesteps:], rows, width - 1)

    def acted(self) -> Tensor:
        timesteps, transitions = self.packing(), self.transitions()
        return timesteps.pack(F.pad(transitions.unpack(transitions.real), (0, 1))) & timesteps.real

    def transition_count(self) -> Tensor:
        return (self._places[self.shape.timesteps :] >= 0).sum()


def _fields(batch: Batch) -> tuple[object, ...]:
    kinds = {key: (values.dtype, values.shape[2:]) for key, values in batch.obs.items()}
    return kinds, batch.states is None, set(batch.targets or ())
