"""Decides when to record the update, checks each recording, and replays it."""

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
    keeping_generators,
    reason_to_fall_back,
    record,
    refusing_to_wait,
    require_alike,
)
from amago_like.engine.learning.flat import FlatLearner
from amago_like.loading import Batch
from amago_like.loading.fixed import BatchShape, FixedBatch
from amago_like.system.seeding import seed_torch

_SHAPES_KEPT = 128
_ALIKE = 1.5  # windows share a recording if their lengths differ by less than this factor
_LEAST_CAPACITY, _MOST_CAPACITY = 3, 12  # recordings that are held at a time
# A recording takes as long as ten eager updates, so after the first few their rate is limited.
_BATCHES_FOR_A_RECORDING, _FREE_RECORDINGS = 64, 16
_CHANGES_BEFORE_NOTICE = 200


class _Recording(NamedTuple):
    batch: FixedBatch
    add_gradient: Callable[[], Any]
    step: Callable[[], object]


def _capacity(device: torch.device) -> int:
    """Return how many recordings to hold, supposing that each needs the process's peak memory."""
    half_of_card = torch.cuda.get_device_properties(device).total_memory // 2
    fitting = half_of_card // torch.cuda.max_memory_allocated(device)
    return min(_MOST_CAPACITY, max(_LEAST_CAPACITY, fitting))


class UpdateGraph:
    """Keeps a recording for each size of batch that is in use, such as short and long windows.

    A batch that none of them fits gets a new one, unless there have been many of late. It is then
    left to the caller, and so is any batch while the agent's settings are changing.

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
        self._batches: deque[Batch] = deque(maxlen=CHECKED_STEPS)  # since the last change
        self._assumptions: Assumptions | None = None
        self._first_group: dict[str, Any] = {}
        self._recordings: list[_Recording] = []
        self._credit, self._changes = _FREE_RECORDINGS * _BATCHES_FOR_A_RECORDING, 0
        self.why_off: str | None = None
        self.recordings = self.replays = 0

    def learn_from(self, batch: Batch) -> LossOutput | None:
        """Replay a recorded update on a batch. Return None if it must be learned from eagerly."""
        if self.why_off:
            return None
        self._forget_if_stale()
        self._shapes.append(BatchShape.of(batch))
        self._credit = min(self._credit + 1, _FREE_RECORDINGS * _BATCHES_FOR_A_RECORDING)
        recording = self._smallest_for(batch)
        if recording is None and self._may_record():
            recording = self._record(batch)
        self._batches.append(batch)
        if recording is None:
            return None
        recording.batch.load(batch)
        self.replays += 1
        output = self._learner.advance(recording.add_gradient, recording.step)
        return LossOutput(*tree_map_only(Tensor, torch.clone, output))

    def release(self) -> None:
        """Release the graphs and their memory."""
        self._recordings.clear()

    @property
    def holds_memory(self) -> bool:
        return bool(self._recordings)

    def _smallest_for(self, batch: Batch) -> _Recording | None:
        fitting = (one for one in self._recordings if one.batch.takes(batch))
        return min(fitting, key=lambda one: one.batch.shape.timesteps, default=None)

    def _forget_if_stale(self) -> None:
        groups = self._learner.groups
        # Loading a checkpoint gives the optimizers new groups, and new tensors too.
        if self._assumptions is None or groups[0] is not self._first_group:
            settings = [(g, key) for g in groups for key in g.keys() - {"params", "lr"}]
            self._assumptions = Assumptions(self._agent, True, settings)
            self._first_group = groups[0]
            self.release()
            self._batches.clear()
        if (name := self._assumptions.changed()) is not None:
            self.release()
            self._batches.clear()
            self._changes += 1
            if self._changes == _CHANGES_BEFORE_NOTICE:
                self._say(f"Updates are often not graphed, because `{name}` keeps changing.")

    def _may_record(self) -> bool:
        """Return whether enough eager steps have run. They create the optimizers' states."""
        warm = len(self._batches) == CHECKED_STEPS and not self._learner.mid_update
        return warm and self._credit >= _BATCHES_FOR_A_RECORDING

    def _record(self, like: Batch) -> _Recording | None:
        if len(self._recordings) >= _capacity(like.rl2s.device):
            self.release()
        self._credit -= _BATCHES_FOR_A_RECORDING
        self._learner.send_rates()
        try:
            fixed = FixedBatch(like, self._shape_for(like), like.rl2s.device)
            samples = [like, *filter(fixed.takes, self._batches), *[like] * CHECKED_STEPS]
            recording = self._checked(fixed, samples[:CHECKED_STEPS])
        except Exception as error:  # noqa: BLE001  (eager training raises it again if it is real)
            self.give_up(reason_to_fall_back(error, like.rl2s.device))
            return None
        if not self.recordings:
            self._say(f"Updates are graphed, and {CHECKED_STEPS} replays matched eager steps.")
        self._recordings.append(recording)
        self.recordings += 1
        return recording

    def give_up(self, reason: str) -> None:
        """Release the graphs, and leave every batch to the caller from now on."""
        self.release()
        self.why_off = reason
        self._say(f"Updates are not graphed: {reason}")

    def _shape_for(self, batch: Batch) -> BatchShape:
        """Return a shape for this batch, and for the recent ones whose windows are as long."""
        own, widest = BatchShape.of(batch), self._agent.context + 1
        alike = [one for one in self._shapes if 1 / _ALIKE < one.width / own.width < _ALIKE]
        shape = BatchShape.around(alike, widest)
        return shape if shape.suits(own) else own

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
                with refusing_to_wait():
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
