"""Memory Maze (Pasukonis et al., 2023)."""

from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from amago_like.envs.attempts import Step
from amago_like.envs.builtin.dmc import GL_ADVICE
from amago_like.errors import ConfigError, import_extra
from amago_like.settings import configurable

__all__ = ["MemoryMaze"]


@configurable("envs.builtin.memory_maze_env")
class MemoryMaze(gym.Env):
    """Find, again and again, the object whose colour frames the 64x64 view. Each find pays 1.

    Args:
        size: Cells along the maze's side. Episodes are cut at 1,000, 2,000, 3,000 or 4,000 steps.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}
    render_mode = "rgb_array"

    def __init__(self, size: Literal[9, 11, 13, 15] = 9) -> None:
        try:
            tasks = import_extra("memory_maze.tasks", "memory-maze")
        except (AttributeError, ImportError) as error:  # from PyOpenGL, if it finds no library
            raise ConfigError(f"Memory Maze cannot draw: {error}. {GL_ADVICE}") from error
        self._make = getattr(tasks, f"memory_maze_{size}x{size}")
        self._maze: Any = None
        self.spec = EnvSpec(f"MemoryMaze-{size}x{size}")
        self.observation_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
        self.action_space = gym.spaces.Discrete(6)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        try:
            if seed is not None or self._maze is None:  # its generator cannot be seeded again
                self.close()
                self._maze = self._make(image_only_obs=True, seed=self.np_random.integers(2**32))
            return self._observe(self._maze.reset()), {}
        except (RuntimeError, import_extra("mujoco", "memory-maze").FatalError) as error:
            raise ConfigError(f"Memory Maze cannot draw: {error} {GL_ADVICE}") from error

    def step(self, action: Any) -> Step:
        step = self._maze.step(int(action))
        return self._observe(step), float(step.reward), False, step.last(), {}

    def _observe(self, step: Any) -> np.ndarray:
        self._frame = np.array(step.observation)
        return self._frame

    def render(self) -> Any:
        return self._frame

    def close(self) -> None:
        if self._maze is not None:
            self._maze.close()
