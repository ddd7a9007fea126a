"""Decides what a run can record as graphs, as far as that can be told before it starts."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from amago_like.agent import BaseAgent
from amago_like.engine.graphs.recording import why_not_recordable
from amago_like.engine.learning.optimizers import LaProp, Muon, Optimizers
from amago_like.engine.run.setup import RunSetup


class GraphPlan(NamedTuple):
    """Whether updates are graphed, with notes for the start-up summary."""

    updates: bool
    notes: list[str]


def plan_graphs(
    run: RunSetup, agent: BaseAgent, optimizers: Optimizers, overridden_hooks: Sequence[str]
) -> GraphPlan:
    if not run.speedups.records_on(run.DEVICE):
        return GraphPlan(False, [])
    if reason := why_not_recordable(agent):
        return GraphPlan(False, [f"nothing is graphed, since {reason}"])
    if reason := _why_not_updates(run, overridden_hooks) or _why_not_optimizers(optimizers):
        return GraphPlan(False, [f"acting is graphed, but not updates, since {reason}"])
    return GraphPlan(True, ["acting and updates are graphed"])


def _why_not_updates(run: RunSetup, overridden_hooks: Sequence[str]) -> str | None:
    if run.mixed_precision == "fp16":
        return "fp16 scales its loss on the host, as bf16 need not"
    if "compute_loss" in overridden_hooks:
        return "`compute_loss` is overridden"
    if "train_step" in overridden_hooks and run.ranks.count > 1:  # it may count on DDP
        return "`train_step` is overridden"
    return None


def _why_not_optimizers(optimizers: Optimizers) -> str | None:
    """A recorded step must read its learning rate from the device, and be skipped there."""
    for name, optimizer in optimizers.items():
        is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        if not (type(optimizer) in (Muon, LaProp) or (is_adam and optimizer.defaults["fused"])):
            return f"the optimizer {name!r} is not Muon, LaProp or a fused Adam"
        if any(p.dtype != torch.float32 for g in optimizer.param_groups for p in g["params"]):
            return f"the optimizer {name!r} has weights that are not float32"
    return None
