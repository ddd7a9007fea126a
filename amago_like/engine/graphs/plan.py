"""What a run can graph, as far as that can be told before it starts."""

from typing import NamedTuple, Protocol

import torch

from amago_like.engine.graphs.recording import why_not_recordable
from amago_like.engine.learning.optimizers import LaProp, Muon, Optimizers
from amago_like.engine.learning.speedups import Speedups
from amago_like.engine.run.view import RunView

__all__: list[str] = []


class GraphHost(RunView, Protocol):
    @property
    def speedups(self) -> Speedups: ...
    @property
    def mixed_precision(self) -> str: ...


class GraphPlan(NamedTuple):
    """`notes` are for the start-up summary."""

    updates: bool
    notes: list[str]

    @classmethod
    def of(cls, run: GraphHost, optimizers: Optimizers, base: type) -> "GraphPlan":
        """`base` has the methods that a graph stands in for."""
        if not run.speedups.records_on(run.DEVICE):
            hint = "no graphs, for which there is --config gpu"
            return cls(False, [hint] if run.DEVICE.type == "cuda" else [])
        if why := why_not_recordable(run.policy):
            return cls(False, [f"nothing is graphed, since {why}"])
        if why := _why_not_updates(run, base) or _why_not_these(optimizers):
            return cls(False, [f"acting is graphed, but not updates, since {why}"])
        return cls(True, ["acting and updates are graphed"])


def _why_not_updates(run: GraphHost, base: type) -> str | None:
    if run.mixed_precision == "fp16":
        return "fp16 scales its loss on the host, as bf16 need not"
    # With several ranks, another `train_step` may count on DDP.
    for name in ["compute_loss", "train_step"][: 1 + (run.ranks.count > 1)]:
        if getattr(getattr(run, name), "__func__", None) is not getattr(base, name):
            return f"`{name}` is overridden"
    return None


def _why_not_these(optimizers: Optimizers) -> str | None:
    """A recorded step reads its rate from the device, and is skipped there."""
    for name, optimizer in optimizers.items():
        is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        if not (type(optimizer) in (Muon, LaProp) or (is_adam and optimizer.defaults["fused"])):
            return f"the optimizer {name!r} is not Muon, LaProp or a fused Adam"
        if any(p.dtype != torch.float32 for g in optimizer.param_groups for p in g["params"]):
            return f"the optimizer {name!r} has weights that are not float32"
    return None
