"""Steppers that have no envs of their own: not yet, or because they borrow another pool's."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from amago_like.envs.vector.group import EnvGroup, StepArrays, StepEvents, Stepper
from amago_like.envs.vector.pool import EnvPool
from amago_like.envs.wrappers.base import ForwardingWrapper

__all__: list[str] = []

Maker = Callable[[], ForwardingWrapper]


class DeferredEnvs:
    """Builds its envs when they are first used, which a learner's never are.

    Args:
        makers: One for each env. Each distinct one is built once, alone, for its spaces and name.
        build: Makes the real stepper.
    """

    def __init__(self, makers: Sequence[Maker], build: Callable[[], Stepper]) -> None:
        shapes, names = {}, {}
        for maker in dict.fromkeys(makers):
            with closing(EnvGroup([maker])) as one:
                one.attach()
                shapes[maker], names[maker] = one.shapes[0], one.reset([0]).names[0][2]
        self.shapes, self.names = [shapes[m] for m in makers], [names[m] for m in makers]
        self._build, self._exploration_steps = build, 0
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
    """The envs of `lender`, whose episodes in progress end when these are reset."""

    def __init__(self, lender: EnvPool) -> None:
        self.lender, self.shapes = lender, lender.stepper.shapes

    def attach(self) -> StepArrays:
        return self.lender.arrays

    def reset(self, seeds: Sequence[int | None]) -> StepEvents | None:
        self.lender.needs_reset = True
        return self.lender.stepper.reset(seeds)

    def step(self) -> StepEvents | None:
        return self.lender.stepper.step()

    def call(self, name: str, *args: Any) -> list[Any]:
        return self.lender.stepper.call(name, *args)

    def _ignore(self, *_: Any) -> None:
        pass

    set_exploration_steps = close = _ignore
