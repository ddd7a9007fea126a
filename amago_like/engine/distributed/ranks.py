"""The Accelerator, and the few things that data-parallel ranks must agree on."""

import atexit
import faulthandler
import functools
import os
import statistics
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from amago_like.errors import RankLostError, RunError

if TYPE_CHECKING:
    from accelerate import Accelerator

T = TypeVar("T")
_NO_LIMIT = timedelta(days=365)  # gloo learns of a dead peer from its socket, not from this
_EXIT_SECONDS = 3.0
_CHECKSUM_TOLERANCE = 1e-3  # of a tensor's norm, since unlike cards may round differently
_failed = threading.Event()


def make_accelerator(
    device: str,
    mixed_precision: str = "no",
    batches_per_update: int = 1,
    timeout_minutes: float | None = None,
) -> "Accelerator":
    """Join the other ranks, on the type of device that `choose_device` gave."""
    from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
    from accelerate.state import AcceleratorState, PartialState

    # Accelerate keeps one device and one precision for a whole process. Dropping its state, and
    # keeping the process group, lets a script run experiments that differ in them.
    earlier = PartialState._shared_state.get("device")
    is_other_device = earlier is not None and earlier.type != device
    precision = AcceleratorState._shared_state.get("_mixed_precision", mixed_precision)
    if is_other_device or precision != mixed_precision:
        AcceleratorState._reset_state(reset_partial_state=is_other_device)
    if device == "cuda":  # or an env in JAX would take three quarters of the card
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Left to itself, Accelerate would not have ranks on CPUs find each other, and would pick any
    # other device, such as Apple's, which has no float64.
    has_other = any(kind.is_available() for kind in (torch.cuda, torch.backends.mps, torch.xpu))
    on_cpu = device == "cpu" and (has_other or int(os.environ.get("WORLD_SIZE", "1")) > 1)
    # Running statistics are reduced over ranks, so rank 0's must not overwrite the others'.
    handlers: list[Any] = [DistributedDataParallelKwargs(broadcast_buffers=False)]
    if timeout_minutes is not None:
        # Accelerate chooses the back end: it refuses a named one where there is only one process.
        handlers.append(InitProcessGroupKwargs(timeout=timedelta(minutes=timeout_minutes)))
    return Accelerator(
        cpu=on_cpu,
        mixed_precision=mixed_precision,
        gradient_accumulation_steps=batches_per_update,
        kwargs_handlers=handlers,
    )


@functools.cache
def _host_group(timeout: timedelta) -> Any:
    """Return a gloo group, so that agreeing on a Python value never waits for a GPU."""
    atexit.register(_leave_group)
    return dist.new_group(backend="gloo", timeout=timeout)


def _leave_group() -> None:
    """Leave the group, with a time limit after an error. NCCL would then wait for ever."""
    if dist.is_initialized():
        if _failed.is_set():
            sys.stdout.flush()
            nowhere = os.open(os.devnull, os.O_WRONLY)  # it is wanted as a timer that needs no GIL
            faulthandler.dump_traceback_later(_EXIT_SECONDS, exit=True, file=nowhere)
        dist.destroy_process_group()
        faulthandler.cancel_dump_traceback_later()


class Ranks:
    """The data-parallel ranks. All must make the same calls in the same order."""

    def __init__(self, timeout_minutes: float | None = None) -> None:
        timeout = _NO_LIMIT if timeout_minutes is None else timedelta(minutes=timeout_minutes)
        joined = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if joined else 0
        self.count = dist.get_world_size() if joined else 1
        self.is_main = self.rank == 0
        self._group = _host_group(timeout) if self.count > 1 else None

    def _reduce(self, value: int, operation: Any) -> int:
        if self.count == 1:
            return value
        tensor = torch.tensor(value)
        dist.all_reduce(tensor, operation, self._group)
        return int(tensor)

    def sum(self, value: int) -> int:
        return self._reduce(value, dist.ReduceOp.SUM)

    def max(self, value: int) -> int:
        return self._reduce(value, dist.ReduceOp.MAX)

    def any(self, flag: bool) -> bool:
        return bool(self.max(int(flag)))

    def barrier(self) -> None:
        """Wait until every rank has come here."""
        if self.count > 1:
            dist.barrier(self._group)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def from_main(self, value: T) -> T:
        box = [value]
        if self.count > 1:
            dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]

    def on_main(self, work: Callable[[], T]) -> T:
        """Call `work` on the main rank alone, and return its result on all."""
        return self.from_main(work() if self.is_main else cast(T, None))

    def average(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Average each number over the ranks that have it. Other values stay as they are."""
        if self.count == 1:
            return metrics
        numbers = {name: v for name, v in metrics.items() if isinstance(v, int | float)}
        everyone = self.gather(numbers)
        shared = {name: [theirs[name] for theirs in everyone if name in theirs] for name in numbers}
        return metrics | {name: statistics.fmean(values) for name, values in shared.items()}

    def require_same_weights(self, weights: Iterable[Tensor]) -> None:
        """Compare a checksum of each tensor. Ranks that have drifted apart would do so silently."""
        if self.count == 1:
            return
        exact = (one.detach().double() for one in weights)
        own = torch.stack([torch.stack([one.sum(), one.norm()]) for one in exact]).cpu()
        first, *others = self.gather(own)
        for rank, theirs in enumerate(others, 1):
            if not ((theirs - first).abs() <= _CHECKSUM_TOLERANCE * first[:, 1:] + 1e-6).all():
                raise RunError(
                    f"The weights of rank {rank} differ from those of rank 0, which were saved. "
                    "Code that changes weights must do so alike on every rank. Go on with --resume."
                )

    @contextmanager
    def translate_distributed_errors(self) -> Iterator[None]:
        """Turn the back end's error about a dead peer into one that says so."""
        try:
            yield
        except Exception as error:
            _failed.set()
            from_back_end = isinstance(error, dist.DistError) or "/gloo/" in str(error)
            if self.count == 1 or not (from_back_end and isinstance(error, RuntimeError)):
                raise
            raise RankLostError(
                f"Rank {self.rank} lost contact with another rank, which may have died or hung. "
                f"Mend the cause and start again with --resume.\n{error}"
            ) from error
