"""An automatic curriculum, which samples tasks by the learner's success rate."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from amago_like.errors import ConfigError
from amago_like.settings import Fraction, Positive, Size, configurable


@configurable("methods.dagger")
class Curriculum:
    """Favours tasks of intermediate difficulty.

    Args:
        tasks: Number of tasks. The library passes it.
        window: Episodes in each task's moving success rate. It starts out half successes.
        bounds: Rising success rates that divide the tasks into bands.
        weights: Unnormalised sampling weight of a task in each band, the hardest first.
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
        prefill = [index % 2 == 0 for index in range(window)]  # alternating, so it fades evenly
        self._outcomes = [deque(prefill, window) for _ in range(tasks)]

    def record(self, task: int, won: bool) -> None:
        self._outcomes[task].append(won)

    @property
    def win_rates(self) -> list[float]:
        return [sum(outcomes) / len(outcomes) for outcomes in self._outcomes]

    @property
    def shares(self) -> np.ndarray:
        """The probability of drawing each task."""
        weights = self._weights[np.searchsorted(self._bounds, self.win_rates, side="right")]
        return weights / weights.sum()

    def state_dict(self) -> dict[str, Any]:
        return {"outcomes": [list(outcomes) for outcomes in self._outcomes]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the outcomes, unless the number of tasks has changed and they cannot match."""
        if len(state["outcomes"]) == len(self._outcomes):
            for outcomes, saved in zip(self._outcomes, state["outcomes"], strict=True):
                outcomes.extend(saved)
