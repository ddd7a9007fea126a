"""Decides when to record the update, checks the recording, and replays it."""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from amago_like.agent import BaseAgent
from amago_like.contract import LossOutput
from amago_like.engine.graphs.recording import (
    CHECKED_STEPS,
    Assumptions,
    first_line,
    keeping_generators,
    record,
    refusing_to_wait,
    require_alike,
)
from amago_like.engine.learning.flat import FlatLearner
from amago_like.loading import Batch
from amago_like.loading.fixed import BatchShape, FixedBatch
from amago_like.system.seeding import seed_torch

_SHAPES_KEPT, _MOST_PATIENCE = 32, 512  # batches
_CHANGES_BEFORE_NOTICE = 200


class _Recording(NamedTuple):
    batch: FixedBatch
    add_gradient: Callable[[], Any]
    step: Callable[[], object]


class UpdateGraph:
    """One recording at a time, for batches of about the size of recent ones.

    A batch that does not fit is left to the caller, and so is any while the agent's settings are
    changing. After enough of those it records again, and then waits for twice as many.

    Attributes:
        why_off: Why it has given up, if it has.
        recordings, replays: How many it has made.
    """

    def __init__(
        self,
        agent: BaseAgent,
        learner: FlatLearner,
        loss: Callable[[Batch], LossOutput],
        say: Callable[[str], None],
    ) -> None:
        self._agent, self._learner, self._loss, self._say = agent, learner, loss, say
        self._shapes: deque[BatchShape] = deque(maxlen=_SHAPES_KEPT)
        self._unrecorded: deque[Batch] = deque(maxlen=CHECKED_STEPS)
        self._assumptions: Assumptions | None = None
        self._first_group: dict[str, Any] = {}
        self._recording: _Recording | None = None
        self._patience, self._missed, self._changes = CHECKED_STEPS, 0, 0
        self.why_off: str | None = None
        self.recordings = self.replays = 0

    def learn_from(self, batch: Batch) -> LossOutput | None:
        """Replay the recorded update on a batch. Return None if it must be learned from eagerly."""
        if self.why_off:
            return None
        self._forget_if_stale()
        self._shapes.append(BatchShape.of(batch))
        if not self._takes(batch) and self._may_record():
            self._record(batch)
        if self._recording is None or not self._takes(batch):
            self._missed += 1
            self._unrecorded.append(batch)
            return None
        self._recording.batch.load(batch)
        self.replays += 1
        output = self._learner.advance(*self._recording[1:])
        return LossOutput(*tree_map_only(Tensor, torch.clone, output))

    def _takes(self, batch: Batch) -> bool:
        return self._recording is not None and self._recording.batch.takes(batch)

    def _forget_if_stale(self) -> None:
        groups = self._learner.groups
        # Loading a checkpoint gives the optimizers new groups, and new tensors too.
        if self._assumptions is None or groups[0] is not self._first_group:
            settings = [(g, key) for g in groups for key in g.keys() - {"params", "lr"}]
            self._assumptions = Assumptions(self._agent, True, settings)
            self._first_group, self._recording = groups[0], None
            self._unrecorded.clear()
        if (name := self._assumptions.changed()) is not None:
            self._recording = None
            self._unrecorded.clear()
            self._changes += 1
            if self._changes == _CHANGES_BEFORE_NOTICE:
                self._say(f"Updates are often not graphed, because `{name}` keeps changing.")

    def _may_record(self) -> bool:
        """Return whether enough eager steps have run. They create the optimizers' states."""
        warm = len(self._unrecorded) == CHECKED_STEPS and not self._learner.mid_update
        return warm and self._missed >= self._patience

    def _record(self, like: Batch) -> None:
        self._recording, self._missed = None, 0
        self._patience = min(2 * self._patience, _MOST_PATIENCE)
        shape = BatchShape.around(self._shapes, self._agent.context + 1)
        if not shape.suits(self._shapes[-1]):
            shape = BatchShape.around([self._shapes[-1]], self._agent.context + 1)
        fixed = FixedBatch(like, shape, like.rl2s.device)
        samples = [like, *filter(fixed.takes, self._unrecorded)][:CHECKED_STEPS]
        self._unrecorded.clear()
        self._learner.send_rates()
        try:
            self._recording = self._checked(fixed, samples)
        except Exception as error:  # noqa: BLE001  (eager training raises it again if it is real)
            self.why_off = first_line(error)
            self._say(f"Updates are not graphed: {self.why_off}")
            return
        self.recordings += 1
        self._say(
            f"Updates are graphed for up to {shape.rows} windows and {shape.timesteps:,} "
            f"timesteps, and {len(samples)} replays matched eager steps."
        )

    def _checked(self, fixed: FixedBatch, samples: list[Batch]) -> _Recording:
        """Record the update and compare it with eager steps, on this rank. Then undo them all."""
        learner, device = self._learner, fixed.rl2s.device
        state = learner.tensors()
        before = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), state)

        @torch.no_grad()
        def restore() -> None:
            for name, tensors in state.items():
                for tensor, saved in zip(tensors, before[name], strict=True):
                    tensor.copy_(saved)

        def effects(add_gradient: Callable[[], Any], step: Callable[[], object]) -> dict[str, Any]:
            losses = []
            for number, sample in enumerate(samples):
                fixed.load(sample)
                seed_torch(number)
                with refusing_to_wait(device):
                    losses.append(add_gradient()[0].clone())
                    step()
            moves = {
                name: [
                    now.detach().float() - old.float()
                    for now, old in zip(state[name], before[name], strict=True)
                ]
                for name in state
            }
            restore()
            return {"losses": losses, **moves}

        add_gradient = functools.partial(self._add_gradient, fixed)
        try:
            with keeping_generators(device):
                eager = effects(add_gradient, learner.step)
                if learner.steps_after_every_batch:
                    whole = record(lambda: (add_gradient(), learner.step())[0], device)
                    recording = _Recording(fixed, whole, lambda: None)
                else:
                    parts = record(add_gradient, device), record(learner.step, device)
                    recording = _Recording(fixed, *parts)
                restore()
                for name, found in effects(*recording[1:]).items():
                    require_alike(name, eager[name], found)
        finally:
            restore()
            self._agent.update_info = {}
        return recording

    def _add_gradient(self, batch: FixedBatch) -> tuple[Any, ...]:
        """Accumulate the batch's gradient, and return the fields of its `LossOutput`, detached."""
        outputs = []

        def compute() -> Tensor:
            outputs.append(self._loss(batch))
            return outputs[0].loss

        # A live autograd graph would tie this step's gradients to the stream of an earlier one.
        self._agent.update_info = {}
        self._learner.add_gradient(compute, batch.transition_count())
        return tree_map_only(Tensor, Tensor.detach, tuple(outputs[0]))
