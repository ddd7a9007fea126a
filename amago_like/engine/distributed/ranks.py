"""The Accelerator, and the few things that data-parallel ranks must agree on."""

import atexit
import functools
import os
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
import torch.distributed as dist

from amago_like.errors import RankLostError

if TYPE_CHECKING:
    from accelerate import Accelerator

__all__: list[str] = []

T = TypeVar("T")


def make_accelerator(mixed_precision: str, batches_per_update: int = 1) -> "Accelerator":
    from accelerate import Accelerator, DistributedDataParallelKwargs
    from accelerate.state import AcceleratorState

    # Accelerate keeps one precision for a whole process. Dropping that part of its state, and
    # keeping the process group, lets a script run experiments that differ in it.
    shared = AcceleratorState._shared_state
    if shared.get("_mixed_precision", mixed_precision) != mixed_precision:
        AcceleratorState._reset_state()
    usual = "cuda" if torch.cuda.is_available() else "cpu"
    no_gpu = os.environ.get("ACCELERATE_TORCH_DEVICE", usual) == "cpu"
    # Without this, ranks launched on a machine with no GPU would not find each other.
    on_cpu = no_gpu and int(os.environ.get("WORLD_SIZE", "1")) > 1
    return Accelerator(
        cpu=on_cpu,
        mixed_precision=mixed_precision,
        gradient_accumulation_steps=batches_per_update,
        # Running statistics are reduced over ranks, so rank 0's must not overwrite the others'.
        kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False)],
    )


@functools.cache
def _host_group() -> Any:
    """A gloo group, so that agreeing on a Python value never waits for a GPU."""
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    return dist.new_group(backend="gloo")


class Ranks:
    """Every rank must make the same calls in the same order. With one rank they cost nothing."""

    def __init__(self) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if joined else 0
        self.count = dist.get_world_size() if joined else 1
        self.is_main = self.rank == 0
        self._group = _host_group() if self.count > 1 else None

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
        """The result of calling `work` on the main rank alone."""
        return self.from_main(work() if self.is_main else cast(T, None))

    def average(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Each number's mean over the ranks that have it. Other values stay as they are."""
        if self.count == 1:
            return metrics
        numbers = {name: v for name, v in metrics.items() if isinstance(v, int | float)}
        everyone = self.gather(numbers)
        shared = {name: [theirs[name] for theirs in everyone if name in theirs] for name in numbers}
        return metrics | {name: statistics.fmean(values) for name, values in shared.items()}

    @contextmanager
    def translate_distributed_errors(self) -> Iterator[None]:
        """Turn the back end's error about a dead peer into one that says so."""
        try:
            yield
        except RuntimeError as error:
            from_back_end = isinstance(error, dist.DistError) or "/gloo/" in str(error)
            if self.count == 1 or not from_back_end:
                raise
            raise RankLostError(
                f"Rank {self.rank} lost contact with another rank, which may have died or hung. "
                f"Mend the cause and start again with --resume.\n{error}"
            ) from error
