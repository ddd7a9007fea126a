"""The two tasks of suite.py that have no Gymnasium id."""

from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def breakout() -> gym.Env:
    """MinAtar's (Young and Tian, 2019), with its three useful actions, cut at 2,500 steps."""
    from minatar.gym import BaseEnv

    return gym.wrappers.TimeLimit(BaseEnv("breakout", use_minimal_action_set=True), 2500)


class Inventory(gym.Env):
    """Raw units, delayed effects and a hidden regime: 300 days of ordering stock.

    An order arrives after three days. Mean demand is 20 or 80 kg, and switches on 2% of days.
    Ordering up to 4.4 days of smoothed demand earns 904 on levels 0 to 49.
    """

    action_space = spaces.Box(0, 200, (1,))
    observation_space = spaces.Dict(
        stock_kg=spaces.Box(0, np.inf, (1,)),
        demand_kg=spaces.Box(0, np.inf, (1,)),
        cash_eur=spaces.Box(-np.inf, np.inf, (1,)),
        weekday=spaces.Discrete(7),
    )

    def _shown(self, demand: float) -> dict[str, Any]:
        stock, demand, cash = np.float32([[self._stock], [demand], [self._cash]])
        return {"stock_kg": stock, "demand_kg": demand, "cash_eur": cash, "weekday": self._day % 7}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._day, self._stock, self._cash, self._in_transit = 0, 150.0, 1e5, deque([50.0] * 3)
        self._busy = bool(self.np_random.integers(2))
        return self._shown(demand=50.0), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        self._in_transit.append(ordered := float(action[0]))
        self._busy ^= self.np_random.random() < 0.02
        demand = float(self.np_random.gamma(16, (80 if self._busy else 20) / 16))
        available = self._stock + self._in_transit.popleft()
        self._stock, unmet = max(available - demand, 0), max(demand - available, 0)
        profit = 0.3 * (demand - unmet) - 0.2 * ordered - 0.02 * self._stock - 0.1 * unmet
        self._cash, self._day = self._cash + profit, self._day + 1
        return self._shown(demand), profit, False, self._day == 300, {}
