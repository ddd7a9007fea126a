"""Moving between right-padded rows (B, L, ...) and their real timesteps only (T, ...)."""

import numpy as np
import torch
from torch import Tensor

__all__ = ["MAGIC_PAD_VAL", "Packing"]

MAGIC_PAD_VAL = 4.0


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device."""
    return torch.from_numpy(array).to(device, non_blocking=True)


class Packing:
    """Where the T real timesteps lie. It is built on the host, so nothing waits for a device.

    Args:
        lengths: (B,) real timesteps in each row.
        width: L.
    """

    def __init__(self, lengths: np.ndarray, width: int, device: torch.device) -> None:
        self.lengths, self.rows, self.width = lengths, len(lengths), width
        real = np.flatnonzero(np.arange(width) < lengths[:, None])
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
