"""MazeRunner: reach given coordinates, in order, in a maze that is new every episode."""

from typing import Any

import numpy as np
from gymnasium import spaces

from amago_like.envs.attempts import Step
from amago_like.envs.builtin.drawing import Cell, TextRendered, draw
from amago_like.envs.wrappers.base import AMAGOEnv
from amago_like.errors import ConfigError
from amago_like.settings import Size, configurable

__all__ = ["MazeRunnerAMAGOEnv", "MazeRunnerGymEnv"]

_WEST_NORTH_EAST_SOUTH = ((0, -1), (-1, 0), (0, 1), (1, 0))
_MOVES = (*_WEST_NORTH_EAST_SOUTH, (0, 0))
_SMALLEST = 7


def _random_walls(dim: int, rng: np.random.Generator) -> np.ndarray:
    """Carve a depth-first maze between the odd cells, and open a yard at the bottom."""
    walls = np.ones((dim, dim), bool)
    unvisited = {(row, column) for row in range(1, dim, 2) for column in range(1, dim, 2)}
    draws = rng.random(len(unvisited)).tolist()
    trail = [(dim - 2, 1)]
    unvisited.remove(trail[0])
    while trail:
        row, column = trail[-1]
        ways = [
            (down, right)
            for down, right in _WEST_NORTH_EAST_SOUTH
            if (row + 2 * down, column + 2 * right) in unvisited
        ]
        if not ways:
            trail.pop()
            continue
        down, right = ways[int(draws.pop() * len(ways))]
        trail.append((row + 2 * down, column + 2 * right))
        unvisited.remove(trail[-1])
        walls[row + down, column + right] = walls[trail[-1]] = False
    walls[-5:-1, 1:-1] = False
    walls[-3:-1, [dim // 2 - 1, dim // 2 + 1]] = True
    return walls


@configurable("envs.builtin.mazerunner")
class MazeRunnerGymEnv(TextRendered):
    """Multi-goal navigation. Actions: west, north, east, south, stay.

    Observation keys:
        obs: Row, column and the free cells to the west, north, east and south, each over
            `maze_dim`; then the share of the time that is used.
        goals: (`num_goals`, 2) rows and columns; a goal that is done reads -1.
        achieved: (1, 2), the agent's cell, for hindsight relabeling.

    Args:
        maze_dim: Side length in cells, with the outer walls. An even one is raised by 1.
        num_goals: Goals to reach in order, each for a reward of 1.
        time_limit: Steps after which the episode terminates.
        randomized_action_space: Permute the actions at random in each episode.
    """

    def __init__(
        self,
        maze_dim: Size = 11,
        num_goals: Size = 3,
        time_limit: Size = 250,
        randomized_action_space: bool = False,
    ) -> None:
        self.maze_dim = dim = maze_dim | 1
        if dim < _SMALLEST:
            raise ConfigError(f"maze_dim is {maze_dim}, but must be {_SMALLEST} or more.")
        # The yard less the lane's walls and the start, and the odd cells above the yard.
        room = 4 * (dim - 2) - 5 + (dim // 2) * (dim // 2 - 2)
        if num_goals > room:
            raise ConfigError(f"num_goals is {num_goals}; a maze of side {dim} holds {room}.")
        self.num_goals, self.time_limit = num_goals, time_limit
        self.randomized_action_space = randomized_action_space
        self.start = (dim - 2, dim // 2)
        self.action_space = spaces.Discrete(len(_MOVES))
        self.observation_space = spaces.Dict(
            obs=spaces.Box(0, 1, (7,), np.float32),
            goals=spaces.Box(-1, dim, (num_goals, 2), np.int32),
            achieved=spaces.Box(0, dim, (1, 2), np.int32),
        )
        self.reset()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        rng, count = self.np_random, len(_MOVES)
        self.walls = _random_walls(self.maze_dim, rng)
        self._wall_rows = self.walls.tolist()  # lists are quicker to index one cell at a time
        free = np.argwhere(~self.walls)
        free = free[(free != self.start).any(axis=1)]
        self._goals = rng.choice(free, self.num_goals, replace=False).astype(np.int32)
        self.goals: list[Cell] = [(row, column) for row, column in self._goals.tolist()]
        order = rng.permutation(count) if self.randomized_action_space else np.arange(count)
        self.moves = [_MOVES[index] for index in order]
        self.position: Cell = self.start
        self._steps = self._reached = 0
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        down, right = self.moves[action]
        row, column = self.position[0] + down, self.position[1] + right
        if not self._wall_rows[row][column]:
            self.position = row, column
        self._steps += 1
        scored = self._reached < self.num_goals and self.position == self.goals[self._reached]
        if scored:
            self._goals[self._reached] = -1
            self._reached += 1
        out_of_time = self._steps >= self.time_limit
        terminated = out_of_time or self._reached == self.num_goals
        return self._observe(), float(scored), terminated, out_of_time, {}

    def render(self) -> Any:
        marks = [(cell, str(index % 10)) for index, cell in enumerate(self.goals)]
        return draw(self.walls, [*marks[self._reached :], (self.position, "A")])

    def _observe(self) -> dict[str, np.ndarray]:
        (row, column), dim = self.position, self.maze_dim
        values = [row / dim, column / dim]
        for down, right in _WEST_NORTH_EAST_SOUTH:
            reach = 1
            while not self._wall_rows[row + reach * down][column + reach * right]:
                reach += 1
            values.append((reach - 1) / dim)
        return {
            "obs": np.array([*values, self._steps / self.time_limit], np.float32),
            "goals": self._goals.copy(),
            "achieved": np.array([self.position], np.int32),
        }


@configurable("envs.builtin.mazerunner")
class MazeRunnerAMAGOEnv(AMAGOEnv):
    """`MazeRunnerGymEnv`, named by its size and its number of goals.

    Args:
        maze_dim: Side length in cells, with the outer walls. An even one is raised by 1.
        num_goals: Goals to reach in order, each for a reward of 1.
        time_limit: Steps after which the episode terminates.
        randomized_action_space: Permute the actions at random in each episode.
    """

    def __init__(
        self,
        maze_dim: Size = 11,
        num_goals: Size = 3,
        time_limit: Size = 250,
        randomized_action_space: bool = False,
    ) -> None:
        env = MazeRunnerGymEnv(maze_dim, num_goals, time_limit, randomized_action_space)
        super().__init__(env, env_name=f"MazeRunner-{env.maze_dim}x{env.maze_dim}-k{num_goals}")
