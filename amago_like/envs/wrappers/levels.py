"""Fixed evaluation seeds."""

from typing import Any

from amago_like.envs.wrappers.base import ForwardingWrapper
from amago_like.errors import ConfigError

# Level n is what `reset(seed=n)` gives. Those below this are for evaluation, never for training.
RESERVED_LEVELS = 2**20


class FixedLevels(ForwardingWrapper):
    """Plays levels `first`, `first + stride` and so on. Any seeded reset starts them over."""

    def __init__(self, amago_env: ForwardingWrapper, first: int, stride: int) -> None:
        super().__init__(amago_env)
        if amago_env.resets_itself:
            amago_env.close()
            raise ConfigError("A batched env resets itself, so it cannot be given fixed levels.")
        self._first = self._next = first
        self._stride = stride

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        level = self._next if seed is None else self._first
        self._next = level + self._stride
        return self.env.reset(seed=level, options=options)
