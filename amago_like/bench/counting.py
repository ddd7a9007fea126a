"""Counts the arithmetic and the kernel launches of a piece of work."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from amago_like.experiment import Experiment

_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "_record_function", "is_pinned")


def count_flops(work: Callable[[], object]) -> int:
    """Count the floating-point operations of the work's matrix products and convolutions."""

    def attention(products: int) -> Callable[..., int]:
        """Return a formula for causal attention, which needs half of each square product."""

        def count(_: Any, __: Any, keys: Any, *more: Any, **named: Any) -> int:
            return products * math.prod(keys) * keys[-2]

        return count

    aten = torch.ops.aten
    cpu_attention = {
        aten._scaled_dot_product_flash_attention_for_cpu: attention(2),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: attention(4),
    }
    with FlopCounterMode(display=False, custom_mapping=cpu_attention) as counter:
        work()
    return counter.get_total_flops()


class _OperatorCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.is_view or func.__name__.startswith(_NO_KERNEL)):
            self.count += 1
        return func(*args, **kwargs or {})


def count_launches(run: Experiment, work: Callable[[], object]) -> int:
    """Count the operators that compute or copy, and the replays of CUDA graphs."""

    def replays() -> int:
        graphs = [graph for by_mode in run.rollouts.graphs.values() for graph in by_mode.values()]
        return sum(graph.replays for graph in (*graphs, run.update_graph) if graph)

    before = replays()
    with _OperatorCounter() as operators:
        work()
    return operators.count + replays() - before
