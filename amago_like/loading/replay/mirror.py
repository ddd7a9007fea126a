"""A copy of a `RowBuffer` on the device that trains, so that batches are gathered there."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from amago_like.nets.layers.packing import upload
from amago_like.spaces import Arrays


class DeviceMirror:
    """Holds the first rows, as many as fit in `max_bytes`. Others are sent with each batch.

    The host's rows stay the real ones, so nothing is ever read back.
    """

    def __init__(self, device: torch.device, max_bytes: int) -> None:
        self.device, self._max_bytes = device, max_bytes
        self._columns: dict[str, Tensor] = {}
        self._stale: list[np.ndarray] = []
        self.rows = 0

    def note_written(self, rows: np.ndarray) -> None:
        if self.rows:
            self._stale.append(rows)

    def gather(self, host: Arrays, rows: np.ndarray, names: Iterable[str]) -> dict[str, Tensor]:
        self._catch_up(host)
        far = rows >= self.rows
        index = upload(np.where(far, 0, rows), self.device)
        found = {name: self._columns[name][index] for name in names}
        if far.any():
            places = upload(np.flatnonzero(far), self.device)
            for name, values in found.items():
                sent = upload(host[name].take(rows[far], 0), self.device)
                values.flatten(0, rows.ndim - 1).index_copy_(0, places, sent)
        return found

    def _catch_up(self, host: Arrays) -> None:
        row_bytes = sum(column[:1].nbytes for column in host.values())
        rows = max(1, min(self._max_bytes // row_bytes, *map(len, host.values())))
        if rows != self.rows or host.keys() != self._columns.keys():
            self._columns = {}  # freed before the next are made
            self._columns = {k: torch.tensor(v[:rows], device=self.device) for k, v in host.items()}
            self.rows = rows
        elif self._stale:
            stale = np.unique(np.concatenate(self._stale))
            stale = stale[stale < rows]
            index = upload(stale, self.device)
            for name, column in self._columns.items():
                column.index_copy_(0, index, upload(host[name].take(stale, 0), self.device))
        self._stale.clear()
