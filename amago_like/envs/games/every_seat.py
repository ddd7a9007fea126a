"""Steps games in which the learner plays every seat at once."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector.utils import iterate

from amago_like.envs.games.rows import Lineup, SeatRows
from amago_like.envs.games.seats import Seats
from amago_like.envs.games.turns import Turn
from amago_like.envs.wrappers.vector_adapter import ONLY_RESET
from amago_like.system.seeding import derive_seed, short_seed


class EverySeat(SeatRows):
    """Each seat of each game is a row, so no experience is lost where all move at the same time.

    The row of a seat that has left, or has not joined yet, waits and makes no transitions.

    Args:
        tables: Turn-based PettingZoo envs that can be made parallel.
    """

    def __init__(self, tables: Sequence[Any], seats: Seats, lineup: Lineup) -> None:
        from pettingzoo.utils.conversions import aec_to_parallel

        super().__init__(list(map(aec_to_parallel, tables)), seats, lineup, len(seats.trained))
        self._places = {seat: place for place, seat in enumerate(seats.trained)}
        self._latest = [seats.observation_space.sample()] * self.num_envs
        self._unpaid = np.zeros(self.num_envs)  # a seat may be paid as it joins, before it moves

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        self._unpaid[:] = 0
        for number, table in enumerate(self.tables):
            own_seed = None if seed is None else short_seed(derive_seed(seed, number))
            self._observe(number, *table.reset(seed=own_seed))
        return self._stacked(self._latest), {}

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict]:
        moves = list(iterate(self.action_space, actions))
        rewards, final = np.zeros(self.num_envs), list[Any]([None] * self.num_envs)
        terminated, truncated, moved = np.zeros((3, self.num_envs), bool)
        for number, table in enumerate(self.tables):
            rows = {seat: self._row(number, seat) for seat in table.agents}
            result = table.step({seat: moves[row] for seat, row in rows.items()})
            observations, paid, terminations, truncations, infos = result
            self._observe(number, observations, infos)
            for seat in paid.keys() & {*rows, *table.agents}:
                self._unpaid[self._row(number, seat)] += paid[seat]
            for seat, row in rows.items():
                moved[row], rewards[row] = True, self._unpaid[row]
                terminated[row], truncated[row] = terminations[seat], truncations[seat]
                if terminated[row] or truncated[row]:
                    final[row] = copy.deepcopy(self._latest[row])
            if all(terminations.get(seat) or truncations.get(seat) for seat in table.agents):
                self._observe(number, *table.reset())
        self._unpaid[moved] = 0
        info = {"final_obs": final, ONLY_RESET: ~moved}
        return self._stacked(self._latest), rewards, terminated, truncated, info

    def _row(self, number: int, seat: Any) -> int:
        return number * len(self._places) + self._places[seat]

    def _observe(self, number: int, observations: dict[Any, Any], infos: dict[Any, Any]) -> None:
        for seat in self._places.keys() & observations.keys():
            turn = Turn(number, seat, observations[seat], 0.0, infos.get(seat, {}), False)
            self._latest[self._row(number, seat)] = self._seen(turn)
