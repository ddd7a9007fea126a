"""The acting step as a recording, which lasts as long as its pool of envs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from amago_like.agent import BaseAgent
from amago_like.contract import ActOutput, State, StepInput
from amago_like.engine.graphs.recording import (
    CHECKED_STEPS,
    Assumptions,
    keeping_generators,
    reason_to_fall_back,
    record,
    refusing_to_wait,
    require_alike,
)
from amago_like.system.seeding import seed_torch

_MOST_PATIENCE = 4096  # steps


def cloned(tensors: Any) -> Any:
    return tree_map_only(Tensor, torch.clone, tensors)


class ActingGraph:
    """Stands in for `agent.act`, for one number of envs and one value of `sample`.

    The state that it returns is its own, and the next call overwrites it.

    Attributes:
        why_off: Why it has given up, and acts eagerly.
        recordings: How many it has made: one, unless the agent's settings change.
        replays: Steps that a recording has taken.
    """

    def __init__(
        self,
        agent: BaseAgent,
        autocast: Callable[[], AbstractContextManager[Any]],
        say: Callable[[str], None],
    ) -> None:
        self._agent, self._autocast, self._say = agent, autocast, say
        self._assumptions = Assumptions(agent, private=False)
        self._replay: Callable[[], tuple[Tensor, dict[str, Tensor]]] | None = None
        self._eager_steps, self._patience = 0, CHECKED_STEPS
        self.why_off: str | None = None
        self.recordings = self.replays = 0

    def forget_if_stale(self) -> None:
        if self._assumptions.changed():
            self._replay, self._eager_steps = None, 0

    def _eager(self, *arguments: Any) -> ActOutput:
        # Autocast is entered for each step, since it keeps the casts of weights while it lasts.
        with self._autocast():
            return self._agent.act(*arguments)

    def __call__(
        self, observation: StepInput, state: State, is_first: Tensor, sample: bool
    ) -> ActOutput:
        inputs = observation, state, is_first
        if self._replay is None and not self.why_off and self._eager_steps >= self._patience:
            self._record(inputs, sample)
        if self._replay is None:
            self._eager_steps += 1
            return self._eager(*inputs, sample)
        _copy_into(self._inputs, inputs)
        action, extras = self._replay()
        self.replays += 1
        return ActOutput(action, self._inputs[1], extras)

    def _record(self, inputs: tuple[StepInput, State, Tensor], sample: bool) -> None:
        self._patience = min(2 * self._patience, _MOST_PATIENCE)
        self._inputs = own = cloned(inputs)
        device = inputs[2].device

        def step() -> tuple[Tensor, dict[str, Tensor]]:
            action, state, extras = self._eager(*own, sample)
            outputs = cloned((action, dict(extras)))  # they may be views of the state
            _copy_into(own[1], state)
            return outputs

        def effects(take_step: Callable[[], Any]) -> list[list[Tensor]]:
            _copy_into(own, inputs)
            seed_torch(0)
            with refusing_to_wait():
                steps = [cloned(take_step()) for _ in range(CHECKED_STEPS)]
            return [tree_leaves(steps), _tensors(cloned(own[1]))]

        try:
            with keeping_generators(device):
                eager, replay = effects(step), record(step, device)
                for found in zip(("actions", "states"), eager, effects(replay), strict=True):
                    require_alike(*found)
        except Exception as error:  # noqa: BLE001  (eager acting raises it again if it is real)
            self.why_off = reason_to_fall_back(error, device)
            self._say(f"Acting is not graphed: {self.why_off}")
        else:
            self._replay = replay
            self.recordings += 1


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if leaf is not None]


def _copy_into(own: Any, values: Any) -> None:
    for tensor, value in zip(_tensors(own), _tensors(values), strict=True):
        if tensor is not value:  # a cache is updated in place
            tensor.copy_(value, non_blocking=True)
