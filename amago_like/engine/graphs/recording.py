"""Recording kernels, and telling whether a recording still stands for the code."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from amago_like.agent import BaseAgent
from amago_like.errors import RunError
from amago_like.nets.capabilities import has_hooks

T = TypeVar("T")

CHECKED_STEPS = 3
"""Replays that are compared with eager steps. As many eager steps come before any recording."""

# Atomic sums on a GPU differ between runs, and Adam turns that noise into whole steps.
_TOLERANCE = 0.05
_STREAMS_IN_TORCH = 32  # which it hands out in turn
_STREAMS = WeakKeyDictionary[torch.cuda.CUDAGraph, torch.Stream]()


class ReplayMismatchError(RuntimeError):
    """A replay did not do what the code does."""


def record(work: Callable[[], T], device: torch.device) -> Callable[[], T]:
    """Record `work` as a CUDA graph, and return its replay. Dropping that releases the graph.

    Each replay reads and writes the tensors that `work` did, and overwrites the last result.
    Python numbers and branches stay as they were.
    """
    graph, stream = torch.cuda.CUDAGraph(), _unused_stream(device)
    # Other threads, such as NCCL's watchdog and a loader's, go on calling CUDA meanwhile.
    capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")  # type: ignore[arg-type]
    with _guarding_capture(device), capture:
        result = work()
    _STREAMS[graph] = stream

    def replay() -> T:
        graph.replay()
        return result

    return replay


def _unused_stream(device: torch.device) -> torch.Stream:
    """Return a stream on which no living graph was recorded, unless torch has run out of them.

    The graphs of one stream share a cuBLAS workspace, which the release of any of them frees.
    """
    taken = list(_STREAMS.values())
    for _ in range(_STREAMS_IN_TORCH):
        stream = torch.Stream(device)
        if stream not in taken:
            break
    return stream


@contextmanager
def _guarding_capture(device: torch.device) -> Iterator[None]:
    """Pause the garbage collector, since CUDA forbids destroying a graph during a capture."""
    was_collecting, stream = gc.isenabled(), torch.accelerator.current_stream(device)
    gc.disable()
    try:
        yield
    finally:
        torch.accelerator.set_stream(stream)  # a capture that fails leaves its own stream current
        if was_collecting:
            gc.enable()


@contextmanager
def refusing_to_wait() -> Iterator[None]:
    """Raise if the block waits for the GPU. In a capture, such a wait can leave CUDA unusable."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def keeping_generators(device: torch.device) -> Any:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def require_alike(what: str, eager: Sequence[Tensor], replayed: Sequence[Tensor]) -> None:
    def joined(tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([one.flatten().float().nan_to_num(0, 0, 0) for one in tensors])

    if eager:
        wanted = joined(eager)
        if (gap := float((joined(replayed) - wanted).norm())) > _TOLERANCE * wanted.norm() + 1e-6:
            raise ReplayMismatchError(f"a replay's {what} differed from eager ones by {gap:.2g}")


def why_not_recordable(agent: BaseAgent) -> str | None:
    hooked = next((path for path, module in agent.named_modules() if has_hooks(module)), None)
    has_hooks_at = None if hooked is None else f"{hooked or 'the agent'} has hooks"
    return agent.why_not("pure") or agent.why_not("fixed_shapes") or has_hooks_at


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def reason_to_fall_back(error: Exception, device: torch.device) -> str:
    """Describe why a recording failed. Raise if it has left CUDA unable to run eagerly."""
    reason = first_line(error)
    try:
        with keeping_generators(device):
            torch.rand(1, device=device)
    except RuntimeError:
        raise RunError(
            f"A CUDA graph could not be recorded ({reason}), and CUDA has not recovered. Start "
            "again with Speedups.cuda_graphs = False."
        ) from error
    return reason


class Assumptions:
    """What a recording takes as fixed: a network's plain numbers, and which tensors it holds.

    Args:
        private: Also watch attributes whose names begin with an underscore, in the modules that
            are training. The others may count in those without changing what they compute.
        settings: More numbers to watch, as dicts and keys.
    """

    def __init__(
        self, network: nn.Module, private: bool, settings: Sequence[tuple[dict, str]] = ()
    ) -> None:
        modules = list(network.modules())
        self._numbers = [
            (vars(module), name)
            for module in modules
            for name, value in vars(module).items()
            if isinstance(value, int | float | str)
            and ((private and module.training) or not name.startswith("_"))
        ] + list(settings)
        holders: list[Any] = [one for m in modules for one in (m._parameters, m._buffers)]
        self._tensors = [(one, name) for one in holders for name in one if one[name] is not None]
        self._last = self._now()

    def _now(self) -> list[object]:
        tensors = (holder[name] for holder, name in self._tensors)
        places = [(one.data_ptr(), one.requires_grad) for one in tensors]
        return [holder.get(name) for holder, name in self._numbers] + places

    def changed(self) -> str | None:
        """Return the name of something that has changed since the last call."""
        last, self._last = self._last, self._now()
        if last == self._last:
            return None
        rows = zip(self._numbers + self._tensors, last, self._last, strict=True)
        return next(name for (_, name), old, new in rows if old != new)
