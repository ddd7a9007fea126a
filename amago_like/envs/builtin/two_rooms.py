"""Navigation to a goal image, after the Wall task of DINO-WM (Zhou et al., 2024)."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from amago_like.envs.attempts import Step
from amago_like.envs.wrappers.logged import as_info
from amago_like.settings import Size, configurable

__all__ = ["TwoRooms"]

_SPEED, _RADIUS, _SUCCESS_DISTANCE, _NEAREST_GOAL = 0.08, 0.08, 0.07, 0.3
_WALL, _DOOR = 0.03, 0.16  # half the wall's thickness, and half the door's height
_DOOR_AT = 0.35
_SUBSTEPS = 4


def _is_free(x: float, y: float) -> bool:
    """Return whether the disc's centre may be at this point."""
    inside = min(x, y) >= _RADIUS and max(x, y) <= 1 - _RADIUS
    return inside and (abs(x - 0.5) >= _WALL + _RADIUS or abs(y - _DOOR_AT) <= _DOOR - _RADIUS)


@configurable("envs.builtin.two_rooms")
class TwoRooms(gym.Env):
    """A disc in a unit square, which a wall with one door divides. Only images are observed.

    A step moves it by up to 0.08 along each axis, sliding along walls. `goal` shows it at least
    0.3 away. Coming within 0.07 of there pays 1 and ends the episode. The goal is in the other room
    after an odd seed, and from then on in every second episode.

    Args:
        side: Height and width of the images, in pixels.
        max_steps: Time limit, which truncates.
        goals: False drops the goal and gives episodes of exactly `max_steps`, for recording data.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}
    render_mode = "rgb_array"

    def __init__(self, side: Size = 56, max_steps: Size = 50, goals: bool = True) -> None:
        self.max_steps, self.goals, self._other_room = max_steps, goals, True
        image = spaces.Box(0, 255, (side, side, 3), np.uint8)
        keys = ["image", "goal"] if goals else ["image"]
        self.observation_space = spaces.Dict(dict.fromkeys(keys, image))
        self.action_space = spaces.Box(-1, 1, (2,))
        self._centres = (np.arange(side) + 0.5) / side
        wall = (abs(self._centres - 0.5) < _WALL) & (abs(self._centres - _DOOR_AT) > _DOOR)[:, None]
        self._background = np.where(wall[..., None], 0.0, [255.0, 255.0, 255.0])

    def _place(self) -> np.ndarray:
        while True:
            point = self.np_random.random(2)
            if _is_free(*point):
                return point

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._other_room = not self._other_room if seed is None else seed % 2 == 1
        self.position, self.goal, self._steps = self._place(), self._place(), 0
        while self.goals and not self._is_valid_task():
            self.position, self.goal = self._place(), self._place()
        self._goal_image = self.picture_of(self.goal)
        return self._observe(), {}

    def _is_valid_task(self) -> bool:
        sides = np.array([self.position[0], self.goal[0]]) - 0.5
        in_rooms = abs(sides).min() >= _WALL + _RADIUS
        far = np.linalg.norm(self.position - self.goal) >= _NEAREST_GOAL
        return bool(in_rooms and far and (sides.prod() < 0) == self._other_room)

    def step(self, action: Any) -> Step:
        x, y = self.position
        right, down = _SPEED / _SUBSTEPS * np.clip(action, -1, 1)
        for _ in range(_SUBSTEPS):
            x += right * _is_free(x + right, y)
            y += down * _is_free(x, y + down)
        self.position, self._steps = np.array([x, y]), self._steps + 1
        won = self.goals and bool(np.linalg.norm(self.position - self.goal) < _SUCCESS_DISTANCE)
        truncated, info = not won and self._steps >= self.max_steps, {}
        if self.goals and (won or truncated):
            half = "Other Room" if self._other_room else "Same Room"
            info = as_info({"Success": won, half: won})
        return self._observe(), float(won), won, truncated, info

    def _observe(self) -> dict[str, np.ndarray]:
        goal = {"goal": self._goal_image.copy()} if self.goals else {}
        return {"image": self.render()} | goal

    def picture_of(self, position: np.ndarray) -> np.ndarray:
        distances = np.hypot(self._centres - position[0], self._centres[:, None] - position[1])
        cover = np.clip((_RADIUS - distances) * len(self._centres) + 0.5, 0, 1)[..., None]
        return (self._background * (1 - cover) + cover * [230, 30, 30]).round().astype(np.uint8)

    def render(self) -> Any:
        return self.picture_of(self.position)
