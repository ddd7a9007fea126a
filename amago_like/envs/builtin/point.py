"""A task that is small enough to learn from pixels on a CPU."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from amago_like.envs.attempts import Step
from amago_like.settings import Size, configurable

__all__ = ["PointGoal"]

_SPEED = _SUCCESS_DISTANCE = 0.15
_SIDE, _BLOB_SIGMA_PIXELS = 16, 1.25


@configurable("envs.builtin.point")
class PointGoal(gym.Env):
    """Steer a point in [-1, 1]² to a goal. The reward is max(0, 1 - distance).

    In 50 steps, a random policy returns about 9, and heading straight there about 46.

    Args:
        pixels: Observe a 16x16 image (the point red, the goal green) instead of the positions.
        length: Steps after which the episode is truncated.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 16, "hide_log_keys": True}
    render_mode = "rgb_array"

    def __init__(self, pixels: bool = False, length: Size = 50) -> None:
        self.pixels, self.length = pixels, length
        image, state = spaces.Box(0, 255, (_SIDE, _SIDE, 3), np.uint8), spaces.Box(-1, 1, (4,))
        seen = {"image": image} if pixels else {"state": state}
        self.observation_space = spaces.Dict(seen | {"log_success": spaces.Discrete(2)})
        self.action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.point, self.goal = self.np_random.uniform(-1, 1, (2, 2))
        self._steps = 0
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        self.point = (self.point + _SPEED * np.clip(action, -1, 1)).clip(-1, 1)
        self._steps += 1
        return self._observe(), 1 - min(1.0, self._distance), False, self._steps >= self.length, {}

    @property
    def _distance(self) -> float:
        return float(np.linalg.norm(self.point - self.goal))

    def _observe(self) -> dict[str, Any]:
        logged = {"log_success": np.int64(self._distance < _SUCCESS_DISTANCE)}
        if self.pixels:
            return logged | {"image": self.render()}
        return logged | {"state": np.concatenate([self.point, self.goal], dtype=np.float32)}

    def render(self) -> Any:
        centres = (np.stack([self.point, self.goal]) + 1) / 2 * (_SIDE - 1)
        glow = np.exp(-0.5 * ((np.arange(_SIDE) - centres[..., None]) / _BLOB_SIGMA_PIXELS) ** 2)
        image = np.zeros((_SIDE, _SIDE, 3), np.uint8)
        image[..., :2] = (255 * np.einsum("cx,cy->yxc", glow[:, 0], glow[:, 1])).round()
        return image
