"""A partially observed maze with fog of war. `ExploringOracle` solves it."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from amago_like.envs.attempts import Step
from amago_like.envs.builtin.drawing import Cell
from amago_like.envs.builtin.terrain import (
    MOVES,
    ExploringOracle,
    Terrain,
    around,
    terrain_space,
    visit,
)
from amago_like.envs.wrappers.logged import as_info
from amago_like.errors import ConfigError
from amago_like.settings import Size, configurable

__all__ = ["ExploringOracle", "FogMaze"]

_COLOURS = np.array([(30, 30, 40), (60, 200, 90), (235, 235, 225), (120, 110, 100)], np.uint8)
_AGENT_COLOUR = (220, 60, 50)


@configurable("envs.builtin.fog_maze")
class FogMaze(gym.Env):
    """Find the goal in a random perfect maze. Only the cells next to visited ones are observed.

    Reaching the goal pays 1, and is logged as `Success`.

    Args:
        size: Side length in cells, with the outer wall. It must be odd.
        max_steps: Time limit, which truncates. The default allows a full depth-first traversal.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 16}
    render_mode = "rgb_array"

    def __init__(self, size: Size = 15, max_steps: Size | None = None) -> None:
        if size < 5 or size % 2 == 0:
            raise ConfigError(f"FogMaze.size ({size}) must be odd, and 5 or more.")
        self.size, self.max_steps = size, max_steps or (size - 1) ** 2
        self.observation_space = spaces.Dict(terrain_space((size, size)))
        self.action_space = spaces.Discrete(len(MOVES))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._terrain = self._generate()
        floor = np.argwhere(self._terrain == Terrain.FLOOR)
        self._cell, goal = map(tuple, self.np_random.choice(floor, 2, replace=False).tolist())
        self._terrain[goal] = Terrain.GOAL
        self._seen, self._visits = np.zeros((2, self.size, self.size), np.uint8)
        self._steps = 0
        return self._arrive(), {}

    def _generate(self) -> np.ndarray:
        """Carve a maze by a random depth-first search over the cells with odd coordinates."""
        terrain = np.full((self.size, self.size), Terrain.ROCK, np.uint8)
        first = 1 + 2 * self.np_random.integers(self.size // 2, size=2)
        trail: list[Cell] = [(int(first[0]), int(first[1]))]
        terrain[trail[0]] = Terrain.FLOOR
        while trail:
            row, column = trail[-1]
            beyond = ((row + 2 * down, column + 2 * right) for down, right in MOVES)
            inside = (cell for cell in beyond if min(cell) > 0 and max(cell) < self.size)
            solid = [cell for cell in inside if terrain[cell] == Terrain.ROCK]
            if not solid:
                trail.pop()
                continue
            cell = solid[self.np_random.integers(len(solid))]
            trail.append(cell)
            terrain[cell] = terrain[(row + cell[0]) // 2, (column + cell[1]) // 2] = Terrain.FLOOR
        return terrain

    def step(self, action: Any) -> Step:
        down, right = MOVES[action]
        ahead = self._cell[0] + down, self._cell[1] + right
        if self._terrain[ahead] != Terrain.ROCK:
            self._cell = ahead
        self._steps += 1
        won = bool(self._terrain[self._cell] == Terrain.GOAL)
        truncated = not won and self._steps >= self.max_steps
        info = as_info({"Success": won, "Steps": self._steps}) if won or truncated else {}
        return self._arrive(), float(won), won, truncated, info

    def _arrive(self) -> dict[str, np.ndarray]:
        self._seen[around(self._cell)] = self._terrain[around(self._cell)]
        visit(self._visits, self._cell)
        position = np.array(self._cell)
        return {"map": self._seen.copy(), "visits": self._visits.copy(), "position": position}

    def render(self) -> Any:
        image = _COLOURS[self._seen]
        image[self._cell] = _AGENT_COLOUR
        return image
