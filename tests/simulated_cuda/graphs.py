"""CUDA graphs: a capture changes no tensor, and a replay runs its kernels on the same memory."""

import weakref
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_map_only

from tests.simulated_cuda import shim
from tests.simulated_cuda.card import card
from tests.simulated_cuda.host import compute, tensors_in, uncounted


def _as_it_is_now(tensor):
    """Fix a tensor's address and shape, and the value of one that is on the host."""
    return uncounted(torch.ops.aten.alias, tensor) if tensor.is_cuda else tensor.clone()


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    living = weakref.WeakSet()

    def __init__(self):
        self.stream, self.has_workspace = None, True
        self._kernels, self._overwritten = [], []
        self.living.add(self)

    def __del__(self):
        if card.capture is not None:
            card.faults.append("a graph was destroyed during a capture")
        # Torch frees the cuBLAS workspace of the stream, which its other graphs share.
        for other in self.living:
            if self.stream is not None and other.stream == self.stream:
                other.has_workspace = False

    def remember(self, tensors):
        for tensor in map(_as_it_is_now, tensors):
            self._overwritten.append((tensor, uncounted(torch.clone, tensor)))

    def undo(self):
        while self._overwritten:
            uncounted(torch.Tensor.copy_, *self._overwritten.pop())

    def add(self, operator, *call):
        args, kwargs, results = tree_map_only(torch.Tensor, _as_it_is_now, call)
        on_card = [one for one in tensors_in([*args, *kwargs.values()]) if one.is_cuda]
        self._kernels.append((operator, args, kwargs, on_card, results))

    def replay(self):
        card.counts["replay"] += 1
        if not self.has_workspace:
            card.faults.append("a graph was replayed after its cuBLAS workspace was freed")
        for operator, args, kwargs, on_card, results in self._kernels:
            compute(_run_into, (results, operator, args, kwargs), {}, on_card + results)


def _run_into(results, operator, args, kwargs):
    fresh = tensors_in([operator(*args, **kwargs)])
    for kept, value in zip(results, fresh, strict=False):  # a kernel that works in place has none
        kept.copy_(value)


@contextmanager
def capturing(graph, stream=None, capture_error_mode="global"):
    """Stands in for `torch.cuda.graph`. Like it, it restores the stream only after a success."""
    card.wait()
    outside, generator_state = torch.accelerator.current_stream(), torch.get_rng_state()
    graph.stream = outside if stream is None else stream
    torch.accelerator.set_stream(graph.stream)
    card.capture, shim.is_capturing.value = graph, True
    try:
        yield
    finally:
        card.capture, shim.is_capturing.value = None, False
        graph.undo()
        torch.set_rng_state(generator_state)
    torch.accelerator.set_stream(outside)
