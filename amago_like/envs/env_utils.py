"""Vector envs over `SequenceWrapper`s, and two helpers for spaces."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from amago_like.envs.vector.pool import require_same_spaces
from amago_like.envs.vector.sequence_wrapper import SequenceWrapper
from amago_like.envs.wrappers.old_gym import as_gymnasium_space
from amago_like.errors import ConfigError
from amago_like.spaces import Arrays

__all__ = [
    "AlreadyVectorizedEnv",
    "DummyAsyncVectorEnv",
    "extend_box_obs_space_by",
    "space_convert",
]


class DummyAsyncVectorEnv:
    """Steps envs one after another, with the calls of Gymnasium's `AsyncVectorEnv`.

    Args:
        env_funcs: Each makes a `SequenceWrapper`, or an env that then gets one that saves nothing.
    """

    def __init__(self, env_funcs: Sequence[Callable[[], Any]]) -> None:
        if callable(env_funcs) or not env_funcs:
            raise ConfigError(f"{type(self).__name__} needs a list of functions that make envs.")
        self.envs: list[SequenceWrapper] = []
        try:
            for make in env_funcs:
                env = make()
                recorded = env if isinstance(env, SequenceWrapper) else SequenceWrapper(env, None)
                self.envs.append(recorded)
                require_same_spaces(self.envs[0]._pool.shape, recorded._pool.shape)
        except BaseException:
            self.close()
            raise
        self._ends = np.cumsum([env.batched_envs for env in self.envs])
        self.num_envs = int(self._ends[-1])
        self.observation_space = self.single_observation_space = self.envs[0].observation_space
        self.action_space = self.single_action_space = self.envs[0].action_space
        self._answers: list[Any] = []

    def reset(self, *, seed: int | None = None, options: None = None) -> tuple[Arrays, dict]:
        seeds = [None if seed is None else seed + index for index in range(len(self.envs))]
        return _joined([env.reset(own)[0] for env, own in zip(self.envs, seeds, strict=True)]), {}

    def step(self, actions: Any) -> tuple[Arrays, np.ndarray, np.ndarray, np.ndarray, dict]:
        """Take an action in policy form for each env. An ended episode is reset at once."""
        if len(actions) != self.num_envs:
            raise ConfigError(f"step() got {len(actions)} actions for {self.num_envs} envs.")
        shares = np.split(np.asarray(actions), self._ends[:-1])
        steps = [env.step(share)[:4] for env, share in zip(self.envs, shares, strict=True)]
        observations, *rest = zip(*steps, strict=True)
        rewards, terminated, truncated = map(np.concatenate, rest)
        return _joined(observations), rewards, terminated, truncated, {}

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Read an attribute of each env, or call a method. Errors are not swallowed."""
        found = [getattr(env, name) for env in self.envs]
        return [item(*args, **kwargs) if callable(item) else item for item in found]

    def call_async(self, name: str, *args: Any, **kwargs: Any) -> None:
        self._answers = self.call(name, *args, **kwargs)

    def call_wait(self) -> list[Any]:
        return self._answers

    def render(self) -> list[Any]:
        return self.call("render")

    def close(self) -> None:
        while self.envs:
            self.envs.pop().close()


class AlreadyVectorizedEnv(DummyAsyncVectorEnv):
    """Offers the same calls for one batched env. `env_funcs` is its maker, alone or in a list."""

    def __init__(self, env_funcs: Callable[[], Any] | Sequence[Callable[[], Any]]) -> None:
        makers = [env_funcs] if callable(env_funcs) else env_funcs
        if len(makers) != 1:
            raise ConfigError(f"AlreadyVectorizedEnv takes one env maker, not {len(makers)}.")
        super().__init__(makers)
        self.env = self.envs[0]


def _joined(observations: Sequence[Arrays]) -> Arrays:
    return {key: np.concatenate([part[key] for part in observations]) for key in observations[0]}


def space_convert(gym_space: Any) -> spaces.Space:
    """Return a Box (as float32) or a Discrete of the old `gym` package as Gymnasium's."""
    if isinstance(gym_space, spaces.Space):
        return gym_space
    space = as_gymnasium_space(gym_space)
    if isinstance(space, spaces.Box):
        return spaces.Box(space.low.astype(np.float32), space.high.astype(np.float32))
    if isinstance(space, spaces.Discrete):
        return space
    raise TypeError(f"Cannot convert {gym_space!r}: only gym's Box and Discrete are known.")


def extend_box_obs_space_by(
    box: spaces.Box, by: int, low: float = -np.inf, high: float = np.inf
) -> spaces.Box:
    """Return a flat Box with `by` more entries at its end, each from `low` to `high`."""
    if not isinstance(box, spaces.Box) or len(box.shape) != 1:
        raise ConfigError(f"Only a Box with one axis can be extended, not {box}.")
    if by < 0:
        raise ConfigError(f"A Box cannot be extended by {by} entries.")
    dtype: Any = box.dtype if np.issubdtype(box.dtype, np.floating) else np.float32
    lows, highs = np.append(box.low, [low] * by), np.append(box.high, [high] * by)
    return spaces.Box(lows.astype(dtype), highs.astype(dtype), dtype=dtype)
