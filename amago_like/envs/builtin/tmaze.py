"""T-Mazes: see a cue, walk a featureless corridor, and turn the way the cue said."""

from typing import Any

import numpy as np
from gymnasium import spaces

from amago_like.envs.attempts import Step
from amago_like.envs.builtin.drawing import TextRendered, draw
from amago_like.errors import ConfigError
from amago_like.settings import Size, configurable

__all__ = ["TMazeAltActive", "TMazeAltPassive"]

_MOVES = ((1, 0), (0, 1), (-1, 0), (0, -1))
_RIGHT = 0


class _TMaze(TextRendered):
    """Actions: right, up, left, down. There is no step to spare.

    The observation is (0, side of the goal) on the first visit to x = 0, (1, y) at the junction
    or in an arm, and (0, 0) elsewhere.

    Args:
        corridor_length: Cells from the start to the junction, which sets the memory length.
        goal_reward: Reward of the last step, if it ends in the cued arm.
        penalty: Reward (0 or less) of each earlier step whose action is not "right".
        distract_reward: Reward of each earlier step that ends on the cue's cell.
    """

    _start: int  # cells past the cue

    def __init__(
        self,
        corridor_length: Size = 10,
        goal_reward: float = 1.0,
        penalty: float = 0.0,
        distract_reward: float = 0.0,
    ) -> None:
        if penalty > 0:
            raise ConfigError(f"{type(self).__name__}.penalty is {penalty}, but must be 0 or less.")
        self.corridor_length, self.goal_reward = corridor_length, goal_reward
        self.penalty, self.distract_reward = penalty, distract_reward
        self._junction = self._start + corridor_length
        self.episode_length = self._start + self._junction + 1
        self.action_space = spaces.Discrete(len(_MOVES))
        self.observation_space = spaces.Box(-1, 1, (2,), np.float32)
        self.reset()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.goal_y = 1 if self.np_random.random() < 0.5 else -1
        self.x, self.y = self._start, 0
        self._steps, self._cue_shown = 0, False
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        dx, dy = _MOVES[action]
        x, y = self.x + dx, self.y + dy
        if (y == 0 and 0 <= x <= self._junction) or (x == self._junction and abs(y) == 1):
            self.x, self.y = x, y
        self._steps += 1
        if self._steps >= self.episode_length:
            reward = self.goal_reward if self.y == self.goal_y else 0
            return self._observe(), float(reward), True, True, {}
        # The steps back to the cue are part of the task, so they cost nothing.
        reward = self.penalty if action != _RIGHT and self._steps > self._start else 0
        if self.x == 0:
            reward += self.distract_reward
        return self._observe(), float(reward), False, False, {}

    def render(self) -> Any:
        walls = np.ones((3, self._junction + 1), bool)
        walls[1] = walls[:, -1] = False
        return draw(walls, [((1 - self.goal_y, self._junction), "G"), ((1 - self.y, self.x), "A")])

    def _observe(self) -> np.ndarray:
        if self.x == 0 and not self._cue_shown:
            self._cue_shown = True
            return np.array((0, self.goal_y), np.float32)
        return np.array((self.x == self._junction, self.y), np.float32)


@configurable("envs.builtin.tmaze")
class TMazeAltPassive(_TMaze):
    """The passive T-Maze: it starts on the cue, and lasts `corridor_length` + 1 steps."""

    _start = 0


@configurable("envs.builtin.tmaze")
class TMazeAltActive(_TMaze):
    """Starts one cell past the cue, for `corridor_length` + 3 steps. The first has no penalty."""

    _start = 1
