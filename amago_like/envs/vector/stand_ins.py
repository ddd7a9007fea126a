"""Steppers that have no envs of their own: not yet, or because they borrow another pool's."""

import functools
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from amago_like.envs.vector.group import StepArrays, StepEvents, Stepper
from amago_like.envs.vector.pool import EnvPool, require_same_spaces
from amago_like.envs.wrappers.base import ForwardingWrapper

Maker = Callable[[], ForwardingWrapper]


class DeferredEnvs:
    """Builds its envs when they are first used, so a process that only learns builds none.

    Args:
        makers: One for each env.
        tasks: For each, the index of the first that is the same task. Only those are built now,
            for their spaces and names, and closed again.
        build: Makes a real stepper.
    """

    def __init__(
        self,
        makers: Sequence[Maker],
        tasks: Sequence[int],
        build: Callable[[Sequence[Maker]], Stepper],
    ) -> None:
        firsts = sorted(set(tasks))
        with closing(build([makers[index] for index in firsts])) as some:
            for shape in some.shapes[1:]:
                require_same_spaces(some.shapes[0], shape)
            some.attach()
            events = some.reset([0] * len(firsts)) or StepEvents()
        self.shapes = [some.shapes[firsts.index(task)] for task in tasks]
        self.names = [events.names[firsts.index(task)][2] for task in tasks]
        self._build, self._exploration_steps = functools.partial(build, makers), 0
        self._real: Stepper | None = None

    def attach(self) -> StepArrays:
        self._arrays = StepArrays(self.shapes[0], sum(shape.rows for shape in self.shapes))
        return self._arrays

    def _built(self) -> Stepper:
        if self._real is None:
            self._real = self._build()
            self._theirs = self._real.attach()
            self._real.set_exploration_steps(self._exploration_steps)
        return self._real

    def reset(self, seeds: Sequence[int | None]) -> StepEvents | None:
        events = self._built().reset(seeds)
        self._arrays.bytes[:] = self._theirs.bytes
        return events

    def step(self) -> StepEvents | None:
        real = self._built()
        self._theirs.actions[:] = self._arrays.actions
        events = real.step()
        self._arrays.bytes[:] = self._theirs.bytes
        return events

    def call(self, name: str, *args: Any) -> list[Any]:
        return self._built().call(name, *args)

    def set_exploration_steps(self, steps: int) -> None:
        self._exploration_steps = steps
        if self._real is not None:
            self._real.set_exploration_steps(steps)

    def close(self) -> None:
        if self._real is not None:
            self._real.close()


class BorrowedEnvs:
    """Steps the envs of another pool, `lender`. A reset cuts that pool's episodes short."""

    def __init__(self, lender: EnvPool) -> None:
        self.lender, self.shapes = lender, lender.stepper.shapes
        self._lent_at = 0, 0

    def may_interrupt(self, longest_episode: int) -> bool:
        """Return whether the lender has ended enough episodes since it was last interrupted."""
        lender, (steps, episodes) = self.lender, self._lent_at
        ended = lender.episodes_ended - episodes >= 2 * lender.num_envs
        return ended or lender.steps - steps >= longest_episode

    def attach(self) -> StepArrays:
        return self.lender.arrays

    def reset(self, seeds: Sequence[int | None]) -> StepEvents | None:
        self.lender.needs_reset = True
        self._lent_at = self.lender.steps, self.lender.episodes_ended
        return self.lender.stepper.reset(seeds)

    def step(self) -> StepEvents | None:
        return self.lender.stepper.step()

    def call(self, name: str, *args: Any) -> list[Any]:
        return self.lender.stepper.call(name, *args)

    def _ignore(self, *_: Any) -> None:
        pass

    set_exploration_steps = close = _ignore
