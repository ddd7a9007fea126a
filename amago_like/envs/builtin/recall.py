"""Recall tasks that share their spaces, and differ in their lag and reward scale."""

from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from amago_like.envs.attempts import Step
from amago_like.envs.wrappers.base import AMAGOEnv
from amago_like.envs.wrappers.logged import as_info
from amago_like.errors import ConfigError
from amago_like.settings import Positive, Size, configurable

__all__ = ["SymbolRecall", "SymbolRecallAMAGOEnv"]

_SYMBOLS = 4


@configurable("envs.builtin.recall")
class SymbolRecall(gym.Env):
    """Name the symbol that was shown `lag` steps ago. The observation is (symbol, `lag`).

    The fraction of correct answers is logged as `Accuracy`. Chance is 0.25.

    Args:
        lag: Steps between seeing a symbol and being asked for it.
        best_return: Return of an episode in which every answer is correct.
        length: Steps in an episode.
    """

    def __init__(self, lag: Size = 2, best_return: Positive = 1.0, length: Size = 16) -> None:
        if lag >= length:
            raise ConfigError(f"SymbolRecall.lag ({lag}) must be below its length ({length}).")
        self.lag, self.best_return, self.length = lag, best_return, length
        self.observation_space = spaces.MultiDiscrete([_SYMBOLS, length])
        self.action_space = spaces.Discrete(_SYMBOLS)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._shown: deque[int] = deque(maxlen=self.lag + 1)
        self._steps = self._right = 0
        return self._show(), {}

    def step(self, action: Any) -> Step:
        right = self._steps >= self.lag and int(action) == self._shown[0]
        self._steps, self._right = self._steps + 1, self._right + right
        questions, over = self.length - self.lag, self._steps == self.length
        info = as_info({"Accuracy": self._right / questions}) if over else {}
        return self._show(), right * self.best_return / questions, over, False, info

    def _show(self) -> np.ndarray:
        self._shown.append(int(self.np_random.integers(_SYMBOLS)))
        return np.array([self._shown[-1], self.lag])


@configurable("envs.builtin.recall")
class SymbolRecallAMAGOEnv(AMAGOEnv):
    """`SymbolRecall`, named by its lag and its best return so that each is logged apart.

    Args:
        lag: Steps between seeing a symbol and being asked for it.
        best_return: Return of an episode in which every answer is correct.
        length: Steps in an episode.
    """

    def __init__(self, lag: Size = 2, best_return: Positive = 1.0, length: Size = 16) -> None:
        name = f"Recall-lag{lag}-x{best_return:g}"
        super().__init__(SymbolRecall(lag, best_return, length), env_name=name)
