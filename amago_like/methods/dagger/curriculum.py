"""Choosing tasks by how often the learner wins them."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from amago_like.errors import ConfigError
from amago_like.settings import Fraction, Positive, Size, configurable

__all__ = ["Curriculum"]


@configurable("methods.dagger")
class Curriculum:
    """Favours the tasks that are neither hopeless nor mastered.

    Args:
        window: The latest outcomes that make a task's win rate. At first, wins and losses
            alternate, so that neither is forgotten sooner.
        bounds: The win rates at which the next weight begins.
        weights: One more than there are bounds.
    """

    def __init__(
        self,
        tasks: int,
        window: Size = 100,
        bounds: Sequence[Fraction] = (0.15, 0.85),
        weights: Sequence[Positive] = (0.2, 1.0, 0.1),
    ) -> None:
        if len(weights) != len(bounds) + 1 or list(bounds) != sorted(bounds):
            raise ConfigError("Curriculum.bounds must rise, and number one less than its weights.")
        self._bounds, self._weights = bounds, np.array(weights)
        prefill = [index % 2 == 0 for index in range(window)]
        self._outcomes = [deque(prefill, window) for _ in range(tasks)]

    def note(self, task: int, won: bool) -> None:
        self._outcomes[task].append(won)

    @property
    def win_rates(self) -> list[float]:
        return [sum(outcomes) / len(outcomes) for outcomes in self._outcomes]

    @property
    def shares(self) -> np.ndarray:
        weights = self._weights[np.searchsorted(self._bounds, self.win_rates, side="right")]
        return weights / weights.sum()

    def state_dict(self) -> dict[str, Any]:
        return {"outcomes": [list(outcomes) for outcomes in self._outcomes]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """If the number of tasks has changed, there is no telling which is which."""
        if len(state["outcomes"]) == len(self._outcomes):
            for outcomes, saved in zip(self._outcomes, state["outcomes"], strict=True):
                outcomes.extend(saved)
