"""Protection from raw numbers. On data of ordinary size, everything here is the identity."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from amago_like.nets.layers.tracing import can_branch_on
from amago_like.settings import Count, configurable

__all__ = ["InputRescale"]

OUTLIER_RATIO = 100.0
RARE_FRACTION = 0.05  # of a batch; a small buffer can put one timestep into it many times
_ORDINARY_RANGES = (1e-2, 1e4)
_ORDINARY_OFFSET = 8.0  # in ranges
_LARGEST_OUTPUT = 1e9
_MERGED_LATER = ContextVar("merged_later", default=False)


def has_peers() -> bool:
    """Statistics are to be reduced over several ranks, here and now."""
    return _has_other_ranks() and not _MERGED_LATER.get()


def _has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


@contextmanager
def merging_later() -> Iterator[None]:
    """Each rank moves its statistics alone, and the caller merges them afterwards.

    A module names those buffers in `averaged_over_ranks` or `greatest_over_ranks`.
    """
    token = _MERGED_LATER.set(True)
    try:
        yield
    finally:
        _MERGED_LATER.reset(token)


def max_over_ranks(values: Tensor) -> Tensor:
    """In place. Every rank of a training run must call this at the same point."""
    if has_peers():
        dist.all_reduce(values, dist.ReduceOp.MAX)
    return values


def inliers(values: Tensor, real: Tensor | None = None) -> Tensor:
    """Which of (n, F) values are no outliers, by Tukey's fences. `real` (n, 1) marks the rows.

    The fences are `OUTLIER_RATIO` times the 5% to 95% range beyond it, and that far at the least.
    """
    filled = values if real is None else torch.where(real, values, values[:1])
    count, columns = 1 + int(RARE_FRACTION * len(values)), filled.T.contiguous()
    low = columns.topk(count, largest=False, sorted=False).values.amax(1)
    high = columns.topk(count, sorted=False).values.amin(1)
    margin = OUTLIER_RATIO * (high - low).clamp(min=1)
    inside = (values >= low - margin) & (values <= high + margin)
    return inside if real is None else inside & real


def may_have_outliers(values: Tensor) -> bool:
    return not can_branch_on(values) or values.detach().abs().max().item() > OUTLIER_RATIO / 2


class Calibrated(nn.Module):
    """Its buffer is in the state dict only once it has moved, and a missing one is the initial one.

    So the files of a run on ordinary data hold nothing of it, and all earlier files load.
    """

    calibration: Tensor

    def __init__(self, initial: Tensor) -> None:
        super().__init__()
        self._initial = initial
        self.register_buffer("calibration", initial.clone())

    def _has_moved(self) -> bool:
        return not torch.equal(self.calibration.cpu(), self._initial)

    def _save_to_state_dict(self, *args: Any) -> None:  # type: ignore[override]
        if self._has_moved():
            super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        state.setdefault(f"{prefix}calibration", self._initial)  # torch has made a copy of `state`
        super()._load_from_state_dict(state, prefix, *args)


@configurable("nets.layers")
class InputRescale(Calibrated):
    """Min-max scaling to [-1, 1] in float64, of those features whose numbers are badly scaled.

    They are those with a range below 0.01 or above 10,000, or over 8 ranges away from zero.
    Outliers do not count. Weights that are loaded keep the scaling that they were saved with.

    Args:
        dim: Number of features, which the encoder passes.
        batches: Training batches over which the ranges are measured, after which the scaling is
            fixed. 0 turns it off.
    """

    _extremes: Tensor

    def __init__(self, dim: int, batches: Count = 32) -> None:
        super().__init__(torch.stack([torch.zeros(dim), torch.ones(dim)]).double())  # shift, scale
        extremes = torch.full((2, dim), -torch.inf, dtype=torch.float64)  # -minimum, maximum
        self.register_buffer("_extremes", extremes, persistent=False)
        self._batches_left, self._known_identity = batches, True

    def _load_from_state_dict(self, *args: Any) -> None:  # type: ignore[override]
        super()._load_from_state_dict(*args)
        self._batches_left, self._known_identity = 0, not self._has_moved()

    def adopt(self, calibration: Tensor | None) -> None:
        """Keep another's (2, n) scaling of the first n features. With None, measure as usual."""
        if calibration is not None:
            shared = min(calibration.shape[1], self.calibration.shape[1])
            self.calibration[:, :shared] = calibration[:, :shared]
            self._batches_left, self._known_identity = 0, not self._has_moved()

    @torch.no_grad()
    def observe(self, values: Tensor, real: Tensor | None = None) -> None:
        """Take in a training batch of (n, `dim`) values. `real` (n, 1) is false for padding."""
        if not self._batches_left:
            return
        self._batches_left -= 1
        signed = torch.stack([-values.double(), values.double()])
        found = signed.where(inliers(signed[1], real), -torch.inf).amax(1)
        self._extremes.copy_(found.maximum(self._extremes))
        if _has_other_ranks():  # never later, since the scaling is about to be fixed for good
            dist.all_reduce(self._extremes, dist.ReduceOp.MAX)
        low, high = -self._extremes[0], self._extremes[1]
        middle, width = (low + high) / 2, torch.where(high > low, high - low, 2.0)
        raw = (width < _ORDINARY_RANGES[0]) | (width > _ORDINARY_RANGES[1])
        raw |= middle.abs() > _ORDINARY_OFFSET * width
        self.calibration.copy_(torch.stack([middle.where(raw, 0), (width / 2).where(raw, 1)]))
        self._known_identity = can_branch_on(values) and not self._has_moved()

    def forward(self, values: Tensor) -> Tensor:
        """(..., `dim`) of any dtype to float32."""
        # A graph may outlive the calibration, so none records the shortcut.
        if self._known_identity and values.dtype != torch.float64 and can_branch_on(values):
            return values.float()
        scaled = (values - self.calibration[0]) / self.calibration[1]
        return scaled.float().clamp(-_LARGEST_OUTPUT, _LARGEST_OUTPUT)
