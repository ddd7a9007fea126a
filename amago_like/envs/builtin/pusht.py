"""gym-pusht (after Chi et al., 2023), set up for planning to a goal image as DINO-WM does."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from amago_like.envs.attempts import Step
from amago_like.envs.makers import make_by_id
from amago_like.envs.oracle import Oracle
from amago_like.envs.wrappers.logged import as_info
from amago_like.errors import import_extra
from amago_like.settings import Size, configurable

__all__ = ["PokingOracle", "PushT"]

_ARENA, _REACH = 512, 50  # in the simulator's units
_SUCCESS_DISTANCE, _SUCCESS_ANGLE = 20, np.radians(20)


@configurable("envs.builtin.pusht")
class PushT(gym.Env):
    """A disc pushes a T. An action moves the disc's target by up to 50 of the arena's 512 units.

    `goal` shows where `goal_steps` of `PokingOracle` led from the same start, and is never met at
    the start. It is met, which pays 1, when the disc's and the T's positions together are within
    20 units of it, and the T's angle within 20 degrees.

    Args:
        side: Height and width of the images, in pixels.
        max_steps: Time limit, which truncates.
        goal_steps: Steps of the scripted rollout whose final state is the goal.
        goals: False drops the goal and gives episodes of exactly `max_steps`, for recording data.
        proprio: Also observe the disc's position and velocity as `proprio`, and its position in the
            goal as `goal_proprio`.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    render_mode = "rgb_array"

    def __init__(
        self,
        side: Size = 96,
        max_steps: Size = 50,
        goal_steps: Size = 25,
        goals: bool = True,
        proprio: bool = False,
    ) -> None:
        import_extra("gym_pusht.envs", "pusht")
        world: Any = make_by_id("gym_pusht/PushT-v0", obs_type="state").unwrapped
        world._get_coverage = float  # the reward of its own task, which is slow and unused
        self._world: Any = world
        self._side = side
        self.max_steps, self.goal_steps, self.goals = max_steps, goal_steps, goals
        image = spaces.Box(0, 255, (side, side, 3), np.uint8)
        leaves: dict[str, spaces.Space] = {"image": image}
        if goals:
            leaves["goal"] = image
        if proprio:
            leaves["proprio"] = spaces.Box(-np.inf, np.inf, (4,))
        if proprio and goals:
            leaves["goal_proprio"] = spaces.Box(-np.inf, np.inf, (2,))
        self.observation_space, self.proprio = spaces.Dict(leaves), proprio
        self.action_space = spaces.Box(-1, 1, (2,))

    @property
    def pusher(self) -> np.ndarray:
        return np.array(self._world.agent.position)

    @property
    def block(self) -> np.ndarray:
        """The T's centre of gravity."""
        return np.array(self._world.block.local_to_world(self._world.block.center_of_gravity))

    def _pose(self) -> np.ndarray:
        return np.array([*self.pusher, *self._world.block.position, self._world.block.angle])

    def _is_at_goal(self) -> bool:
        *offsets, turn = self._pose() - self._goal
        near = np.linalg.norm(offsets) < _SUCCESS_DISTANCE
        return bool(near and abs((turn + np.pi) % (2 * np.pi) - np.pi) < _SUCCESS_ANGLE)

    def _move(self, action: Any) -> None:
        target = (self.pusher + _REACH * np.clip(action, -1, 1)).clip(0, _ARENA)
        self._world.step(target)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._steps = 0
        while True:
            start = int(self.np_random.integers(2**31))
            self._world.reset(seed=start)
            if not self.goals:
                return self._observe(), {}
            poker = PokingOracle(self)
            for _ in range(self.goal_steps):
                self._move(poker.act(None))
            self._goal, self._goal_image = self._pose(), self.render()
            self._world.reset(seed=start)
            if not self._is_at_goal():
                return self._observe(), {}

    def step(self, action: Any) -> Step:
        self._move(action)
        self._steps += 1
        won = self.goals and self._is_at_goal()
        truncated = not won and self._steps >= self.max_steps
        info = as_info({"Success": won}) if self.goals and (won or truncated) else {}
        return self._observe(), float(won), won, truncated, info

    def _observe(self) -> dict[str, np.ndarray]:
        seen = {"image": self.render()} | ({"goal": self._goal_image.copy()} if self.goals else {})
        if self.proprio:
            seen["proprio"] = np.array([*self.pusher, *self._world.agent.velocity], np.float32)
        if self.proprio and self.goals:
            seen["goal_proprio"] = self._goal[:2].astype(np.float32)
        return seen

    def render(self) -> Any:
        """Return gym-pusht's own pixels, without its slow transposed copy."""
        import cv2

        screen = self._world._draw()
        whole = np.frombuffer(screen.get_buffer(), np.uint8).reshape(_ARENA, _ARENA, 4)
        rgb = [bits // 8 for bits in screen.get_shifts()[:3]]
        return cv2.resize(whole, (self._side, self._side)).take(rgb, -1)

    def close(self) -> None:
        self._world.close()


@configurable("envs.builtin.pusht")
class PokingOracle(Oracle):
    """Heads for one random point near the T after another. Random actions seldom touch it."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.reset()

    def reset(self) -> None:
        self._steps_left, self._target = 0, np.zeros(2)

    def act(self, observation: Any) -> np.ndarray:
        rng = self.env.np_random
        if not self._steps_left:
            self._steps_left = rng.integers(4, 12)
            self._target = (self.env.block + rng.normal(0, 90, 2)).clip(30, _ARENA - 30)
        self._steps_left -= 1
        heading = (self._target - self.env.pusher) / _REACH
        return (heading / max(1, abs(heading).max()) + rng.normal(0, 0.3, 2)).clip(-1, 1)
