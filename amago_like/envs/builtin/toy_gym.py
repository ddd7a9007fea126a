"""Two small meta-RL grid worlds, where early attempts teach what later ones need."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

from amago_like.envs.attempts import AttemptLoop, Step
from amago_like.envs.builtin.drawing import Cell, TextRendered, draw
from amago_like.errors import ConfigError
from amago_like.settings import Count, Fraction, Size, configurable

__all__ = ["MetaFrozenLake", "RoomKeyDoor"]

Location = Sequence[Count] | Literal["random"]

_LAKE_MOVES = ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1))
_SWAPPED_LAKE_MOVES = ((0, 0), (0, 1), (-1, 0), (1, 0), (0, -1))
_ROOM_MOVES = ((0, -1), (-1, 0), (0, 1), (1, 0), (0, 0))

_ICE_CHANCE = 0.8
_MISREAD_CHANCE = 0.25
_CRACK_CHANCE = 0.33
_RECOVERY_COST = 0.1


def _moved(cell: Cell, move: Cell, size: int) -> Cell:
    first, second = cell[0] + move[0], cell[1] + move[1]
    return (first, second) if 0 <= first < size and 0 <= second < size else cell


@configurable("envs.builtin.toy_gym")
class MetaFrozenLake(AttemptLoop, TextRendered):
    """Cross one lake with invisible holes `k_episodes` times. Each crossing pays 1.

    Actions: stay, row+1, row-1, column+1, column-1. Observation: row/size, column/size, 1 at
    the start of an attempt, and the share of attempts that have ended.

    Args:
        size: Side length of the lake, in cells.
        k_episodes: Attempts at each lake in one meta-episode.
        hard_mode: Half the lakes swap actions 1 and 3, observed positions are noisy, and ice may
            break behind the agent until the attempt ends.
        recover_mode: A hole costs 0.1 and blocks the move, instead of ending the attempt.
        max_episode_steps: Time limit of one attempt. The default is size squared, doubled in hard
            mode, over 1 - `slip_chance`.
        show_k_progress: Observe the fraction of attempts that have ended; otherwise it reads 0.
        slip_chance: Probability that a move leaves the agent where it is.
    """

    def __init__(
        self,
        size: Size = 5,
        k_episodes: Size = 10,
        hard_mode: bool = False,
        recover_mode: bool = False,
        max_episode_steps: Size | None = None,
        show_k_progress: bool = True,
        slip_chance: Fraction = 0.0,
    ) -> None:
        if size < 2:
            raise ConfigError(f"MetaFrozenLake.size is {size}, but must be 2 or more.")
        if slip_chance == 1:
            raise ConfigError("MetaFrozenLake.slip_chance must be below 1, or no move happens.")
        enough_steps = math.floor(size**2 * (2 if hard_mode else 1) / (1 - slip_chance))
        super().__init__(k_episodes, max_episode_steps or enough_steps)
        self.size, self.slip_chance = size, slip_chance
        self.hard_mode, self.recover_mode = hard_mode, recover_mode
        self.show_k_progress = show_k_progress
        self.action_space = spaces.Discrete(len(_LAKE_MOVES))
        lowest = -1 / size if hard_mode else 0
        self.observation_space = spaces.Box(np.array([lowest, lowest, 0, 0], np.float32), 1)
        self.goal = (size - 1, size - 1)
        self.reset()

    def begin_task(self) -> None:
        rng = self.np_random
        rows = generate_random_map(self.size, _ICE_CHANCE, seed=int(rng.integers(2**31)))
        self.holes = frozenset(
            (row, column)
            for row, column in np.ndindex(self.size, self.size)
            if rows[row][column] == "H"
        )
        self.moves = _SWAPPED_LAKE_MOVES if self.hard_mode and rng.random() < 0.5 else _LAKE_MOVES

    def begin_attempt(self) -> Cell:
        self._open_water = set(self.holes)
        self.position: Cell = (0, 0)
        return self.position

    def step_attempt(self, action: Any) -> Step:
        here = self.position
        slipped = self.slip_chance and self.np_random.random() < self.slip_chance
        there = here if slipped else _moved(here, self.moves[action], self.size)
        fell = there in self._open_water
        if fell and self.recover_mode:
            return here, -_RECOVERY_COST, False, False, {}
        if self.hard_mode and there != here and self.np_random.random() < _CRACK_CHANCE:
            self._open_water.add(here)
        self.position = there
        arrived = there == self.goal
        return there, float(arrived), arrived or fell, False, {}

    def succeeded(self, reward: float, info: dict) -> bool:
        return reward > 0

    def attempt_metrics(self) -> dict[str, float]:
        return {f"Episode {self.attempt} Success": bool(self.attempt_success)}

    def observe(self, observation: Cell) -> np.ndarray:
        row, column = observation
        if self.hard_mode and self.np_random.random() < _MISREAD_CHANCE:
            row, column = self.np_random.integers(-1, 2, size=2) + observation
        progress = self.attempt / self.k_episodes if self.show_k_progress else 0
        values = row / self.size, column / self.size, self.attempt_steps == 0, progress
        return np.array(values, np.float32)

    def render(self) -> Any:
        marks = [(cell, "#") for cell in self._open_water]
        ice = np.zeros((self.size, self.size), bool)
        return draw(ice, [*marks, (self.goal, "G"), (self.position, "A")])


@configurable("envs.builtin.toy_gym")
class RoomKeyDoor(TextRendered):
    """Dark Key-to-Door: find a key and then a door, for a reward of 1 each, again and again.

    Actions: y-1, x-1, y+1, x+1, stay. Observation: x/size, y/size, whether the key is held, and
    the share of the attempt's time that is used. After the door or `max_episode_steps`, one step
    ignores its action and returns to the start.

    Args:
        dark: Hide the door's and the key's coordinates; otherwise they end the observation.
        size: Side length of the room, in cells.
        max_episode_steps: Time limit of one attempt.
        meta_rollout_horizon: Steps in one meta-episode, over all its attempts.
        start_location, key_location, goal_location: (x, y), or "random" to sample it for each task.
        randomize_actions: Permute the actions at random for each task.
    """

    position: Cell
    has_key: bool
    _attempt_steps: int
    _attempt_over: bool

    def __init__(
        self,
        dark: bool = True,
        size: Size = 9,
        max_episode_steps: Size = 50,
        meta_rollout_horizon: Size = 500,
        start_location: Location = "random",
        key_location: Location = "random",
        goal_location: Location = "random",
        randomize_actions: bool = False,
    ) -> None:
        self._locations = {"start": start_location, "key": key_location, "goal": goal_location}
        for name, cell in self._locations.items():
            if not isinstance(cell, str) and (len(cell) != 2 or max(cell) >= size):
                raise ConfigError(
                    f"RoomKeyDoor.{name}_location is {cell}, but must be (x, y), "
                    f"each from 0 to {size - 1}."
                )
        self.dark, self.size, self.randomize_actions = dark, size, randomize_actions
        self.max_episode_steps, self.meta_rollout_horizon = max_episode_steps, meta_rollout_horizon
        self.action_space = spaces.Discrete(len(_ROOM_MOVES))
        self.observation_space = spaces.Box(0, 1, (4 if dark else 8,), np.float32)
        self.reset()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.start, self.key, self.goal = map(self._place, self._locations.values())
        count = len(_ROOM_MOVES)
        order = self.np_random.permutation(count) if self.randomize_actions else np.arange(count)
        self.moves = [_ROOM_MOVES[index] for index in order]
        self._in_view = [] if self.dark else [part / self.size for part in self.goal + self.key]
        self._steps = 0
        self._begin_attempt()
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        reward = 0.0
        if self._attempt_over:
            self._begin_attempt()
        else:
            self.position = _moved(self.position, self.moves[action], self.size)
            self._attempt_steps += 1
            if self.position == (self.goal if self.has_key else self.key):
                reward = 1.0
                self._attempt_over = self.has_key  # with the key, this is the door
                self.has_key = True
            self._attempt_over |= self._attempt_steps >= self.max_episode_steps
        self._steps += 1
        done = self._steps >= self.meta_rollout_horizon
        return self._observe(), reward, done, done, {}

    def render(self) -> Any:
        marks = [(self.goal, "D"), *([] if self.has_key else [(self.key, "K")])]
        floor = np.zeros((self.size, self.size), bool)
        return draw(floor, [((y, x), mark) for (x, y), mark in [*marks, (self.position, "A")]])

    def _place(self, location: Location) -> Cell:
        x, y = self.np_random.integers(self.size, size=2) if isinstance(location, str) else location
        return int(x), int(y)

    def _begin_attempt(self) -> None:
        self.position, self.has_key = self.start, False
        self._attempt_steps, self._attempt_over = 0, False

    def _observe(self) -> np.ndarray:
        (x, y), time = self.position, self._attempt_steps / self.max_episode_steps
        values = x / self.size, y / self.size, self.has_key, time, *self._in_view
        return np.array(values, np.float32)
