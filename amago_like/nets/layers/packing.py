"""Moving between right-padded rows (B, L, ...) and their real timesteps only (T, ...)."""

import numpy as np
import torch
from torch import Tensor

__all__ = ["MAGIC_PAD_VAL", "Packing"]

MAGIC_PAD_VAL = 4.0


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def slots(lengths: np.ndarray, width: int, skipped: np.ndarray | None = None) -> np.ndarray:
    """Where each row's steps from `skipped` to `lengths` lie, among rows of `width` end to end."""
    steps = np.arange(width)
    real = steps < lengths[:, None]
    return np.flatnonzero(real if skipped is None else real & (steps >= skipped[:, None]))


class Packing:
    """Where the T real timesteps lie. It is built on the host, so nothing waits for a device.

    Args:
        lengths: (B,) real timesteps in each row.
        width: L.
        skipped: (B,) timesteps at the start of each row to leave out.

    Attributes:
        real: None, unless some of the T are filler: see `FixedPacking`.
    """

    real: Tensor | None = None

    def __init__(
        self,
        lengths: np.ndarray,
        width: int,
        device: torch.device,
        skipped: np.ndarray | None = None,
    ) -> None:
        self.lengths, self.rows, self.width = lengths, len(lengths), width
        real = slots(lengths, width, skipped)
        self._index = None if len(real) == self.rows * width else upload(real, device)

    @classmethod
    def unpadded(cls, padded: Tensor) -> "Packing":
        rows, width = padded.shape[:2]
        return cls(np.full(rows, width), width, padded.device)

    def pack(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return flat if self._index is None else flat.index_select(0, self._index)

    def unpack(self, packed: Tensor) -> Tensor:
        """The padding comes back as zeros."""
        if self._index is not None:
            flat = packed.new_zeros(self.rows * self.width, *packed.shape[1:])
            packed = flat.index_copy_(0, self._index, packed)
        return packed.unflatten(0, (self.rows, self.width))

    def mean(self, values: Tensor, axis: int = 0) -> Tensor:
        """Over all axes, of which `axis` is the T timesteps."""
        return values.mean()


class FixedPacking(Packing):
    """One whose shapes say nothing of the data, so that a graph can serve many batches.

    Filler follows the real timesteps. It repeats the first of them, so it is as finite as they
    are, and it has no part in `unpack` or `mean`.

    Args:
        places: (T,) the `slots` of the real timesteps, then -1 for the filler.
    """

    real: Tensor

    def __init__(self, places: Tensor, rows: int, width: int) -> None:
        self.lengths, self.rows, self.width = np.full(rows, width), rows, width  # at most
        self.real = places >= 0
        self._index = places.where(self.real, places[0])
        self._or_spare = places.where(self.real, rows * width)

    def unpack(self, packed: Tensor) -> Tensor:
        flat = packed.new_zeros(self.rows * self.width + 1, *packed.shape[1:])
        return flat.index_copy_(0, self._or_spare, packed)[:-1].unflatten(0, (self.rows, -1))

    def mean(self, values: Tensor, axis: int = 0) -> Tensor:
        return (values.movedim(axis, -1) * self.real).sum(-1).mean() / self.real.sum()
