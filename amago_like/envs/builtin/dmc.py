"""The DeepMind Control Suite (Tassa et al., 2018) as Gymnasium envs."""

import os
import sys
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from amago_like.envs.attempts import Step
from amago_like.errors import ConfigError, import_extra
from amago_like.settings import Count, Size, configurable
from amago_like.settings.checks import suggestion

__all__ = ["DeepMindControl"]

GL_ADVICE = "Without a screen, set MUJOCO_GL to egl (a GPU) or osmesa (needs libosmesa6)."


@configurable("envs.builtin.dmc")
class DeepMindControl(gym.Env):
    """Episodes last 1,000 frames and are then truncated. Returns are from 0 to 1,000.

    Args:
        task: "<domain>-<task>", such as "walker-walk".
        pixels: Observe only an RGB image, under the key "image", instead of the state.
        side: Height and width of rendered images, in pixels.
        camera: MuJoCo camera id. The default is 2 for the quadruped, as is usual, and otherwise 0.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}
    render_mode = "rgb_array"

    def __init__(
        self,
        task: str = "cartpole-balance",
        pixels: bool = False,
        side: Size = 64,
        camera: Count | None = None,
    ) -> None:
        screen = os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"} or sys.platform != "linux"
        if not (pixels or screen):  # or the import would warn while it looks for a way to draw
            os.environ.setdefault("MUJOCO_GL", "disable")
        suite = import_extra("dm_control.suite", "dmc")
        known = ["-".join(pair) for pair in suite.ALL_TASKS]
        if task not in known:
            raise ConfigError(f"DeepMind Control has no task '{task}'.{suggestion(task, known)}")
        domain, name = task.split("-")
        self._env, self._pixels, self._side = suite.load(domain, name), pixels, side
        usual_camera = 2 if domain == "quadruped" else 0
        self._camera = usual_camera if camera is None else camera
        self.spec = EnvSpec(f"dmc-{task}")
        actions = self._env.action_spec()
        low, high = (np.broadcast_to(x, actions.shape) for x in (actions.minimum, actions.maximum))
        self.action_space = spaces.Box(low.astype(np.float32), high.astype(np.float32))
        state = {
            key: spaces.Box(-np.inf, np.inf, (int(np.prod(spec.shape)),))
            for key, spec in self._env.observation_spec().items()
        }
        image = {"image": spaces.Box(0, 255, (side, side, 3), np.uint8)}
        leaves: dict[str, Any] = image if pixels else state
        self.observation_space = spaces.Dict(leaves)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._env.task.random.seed(self.np_random.integers(2**32))
        return self._observe(self._env.reset()), {}

    def step(self, action: Any) -> Step:
        step = self._env.step(action)
        terminated = bool(step.last() and step.discount == 0)
        truncated = step.last() and not terminated
        return self._observe(step), float(step.reward), terminated, truncated, {}

    def _observe(self, step: Any) -> dict[str, np.ndarray]:
        if self._pixels:
            return {"image": self.render()}
        return {key: np.array(value, np.float32).ravel() for key, value in step.observation.items()}

    def render(self) -> Any:
        errors = (RuntimeError, import_extra("mujoco", "dmc").FatalError)
        try:
            return self._env.physics.render(self._side, self._side, self._camera).copy()
        except errors as error:
            raise ConfigError(f"DeepMind Control cannot draw: {error} {GL_ADVICE}") from error

    def close(self) -> None:
        self._env.close()
