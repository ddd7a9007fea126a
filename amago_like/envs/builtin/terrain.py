"""Grid worlds with fog of war: their observation space, and a frontier-exploring oracle."""

from collections import deque
from enum import IntEnum
from typing import Any

import numpy as np
from gymnasium import spaces

from amago_like.envs.builtin.drawing import Cell
from amago_like.envs.oracle import Oracle
from amago_like.settings import Count, configurable

__all__ = ["ExploringOracle"]

MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))  # actions 0 to 3, as (row, column)
KICK, SEARCH = 9, 10  # MiniHack's numbers
_MAX_VISITS = 100  # a grid that goes up to 255 is taken for an image


class Terrain(IntEnum):
    UNSEEN = 0
    GOAL = 1
    FLOOR = 2
    ROCK = 3
    WALL = 4
    CORRIDOR = 5
    DOOR = 6  # a closed one
    LOCKED_DOOR = 7


def terrain_space(shape: tuple[int, int]) -> dict[str, spaces.Space]:
    """Return the spaces of the map, the steps spent on each cell, and the (row, column)."""
    return {
        "map": spaces.Box(0, len(Terrain) - 1, shape, np.uint8),
        "visits": spaces.Box(0, _MAX_VISITS, shape, np.uint8),
        "position": spaces.Box(0, np.array(shape) - 1, (2,), np.int64),
    }


def visit(visits: np.ndarray, cell: Cell) -> None:
    visits[cell] = min(int(visits[cell]) + 1, _MAX_VISITS)


def around(cell: Cell) -> tuple[slice, slice]:
    """Return the slices of the 3x3 block with `cell` in the middle."""
    return slice(max(0, cell[0] - 1), cell[0] + 2), slice(max(0, cell[1] - 1), cell[1] + 2)


def _sum_around(values: np.ndarray) -> np.ndarray:
    """Sum each cell's 3x3 block. The outermost cells get 0."""
    rows = values[:-2] + values[1:-1] + values[2:]
    sums = np.zeros_like(values)
    sums[1:-1, 1:-1] = rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]
    return sums


def _count_beside(marks: np.ndarray) -> np.ndarray:
    """Count how many of each cell's four neighbours are marked."""
    counts = np.zeros(marks.shape, np.uint8)
    counts[1:-1, 1:-1] = np.add(marks[:-2, 1:-1], marks[2:, 1:-1], dtype=np.uint8)
    counts[1:-1, 1:-1] += np.add(marks[1:-1, :-2], marks[1:-1, 2:], dtype=np.uint8)
    return counts


def _bordered(array: np.ndarray, value: int) -> np.ndarray:
    wider = np.full((array.shape[0] + 2, array.shape[1] + 2), value, np.int16)
    wider[1:-1, 1:-1] = array
    return wider


@configurable("envs.builtin.terrain")
class ExploringOracle(Oracle):
    """For `FogMaze` and `MiniHack`. It goes by the observation alone, so it can be imitated.

    It takes a shortest path to the goal if one is known, or else to the nearest frontier cell. It
    walks into closed doors, and kicks locked ones. Where the env lets it search, it does so at
    dead ends, and along the walls when nothing else is left.

    Args:
        searches: Steps spent searching one place. In MiniHack each finds a passage one time in 7.
    """

    def __init__(self, env: Any, searches: Count = 15) -> None:
        super().__init__(env)
        self.searches = searches if env.action_space.n > SEARCH else 0

    def act(self, observation: Any) -> int | None:
        terrain = _bordered(observation["map"], Terrain.ROCK)
        visits = _bordered(observation["visits"], 0)
        row, column = observation["position"] + 1
        unseen = terrain == Terrain.UNSEEN
        passable = ~(unseen | (terrain == Terrain.ROCK) | (terrain == Terrain.WALL))

        def way_to(targets: np.ndarray) -> int | None:
            return _first_step(passable, targets & passable, (row, column))

        action = way_to(terrain == Terrain.GOAL)
        if action is None:
            action = way_to(
                (_sum_around(unseen.view(np.uint8)) > 0)
                | self._dead_ends(terrain, visits, passable)
            )
        if action is None and self.searches:
            thin = (terrain == Terrain.WALL) & (_count_beside(unseen) > 0)
            suspect = thin & (_count_beside(passable) > 0) & (_sum_around(visits) < self.searches)
            action = way_to(_count_beside(suspect) > 0)
        if action is None or action == SEARCH:
            return action
        ahead = terrain[row + MOVES[action][0], column + MOVES[action][1]]
        return KICK if ahead == Terrain.LOCKED_DOOR and not observation["aiming"] else action

    def _dead_ends(self, terrain: np.ndarray, visits: np.ndarray, passable: np.ndarray) -> Any:
        ends = (terrain == Terrain.CORRIDOR) & (_count_beside(passable) == 1)
        return ends & (visits < self.searches)


def _first_step(passable: np.ndarray, targets: np.ndarray, start: Cell) -> int | None:
    """Return the first action on a shortest path to any target, or SEARCH if it starts on one."""
    if targets[start]:
        return SEARCH
    if not targets.any():
        return None
    width = passable.shape[1]
    free, wanted = bytearray(passable.tobytes()), targets.tobytes()
    offsets = [down * width + right for down, right in MOVES]
    here = int(start[0] * width + start[1])
    free[here] = False
    queue = deque((here + offset, action) for action, offset in enumerate(offsets))
    while queue:
        cell, action = queue.popleft()
        if wanted[cell]:
            return action
        if free[cell]:
            free[cell] = False
            queue.extend((cell + offset, action) for offset in offsets)
    return None
