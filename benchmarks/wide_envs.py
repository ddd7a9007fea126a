"""The tasks of the wide and held-out suites of suite.py that have no Gymnasium id."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Step = tuple[Any, float, bool, bool, dict]


class LateCue(gym.Env):
    """A cue that random play never reaches, and that must be remembered for four steps.

    Each of the first ten steps has one right action, which pays 1; any other ends the episode. The
    best return is 11, and 10 without memory.
    """

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)
    CUE_STEP, LAST_STEP = 10, 14

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.time, self.cue = 0, int(self.np_random.integers(2))
        return self._observe(), {}

    def _observe(self) -> np.ndarray:
        shown = 2 * self.cue - 1 if self.time == self.CUE_STEP else 0
        return np.float32([self.time / 15, shown])

    def step(self, action: int) -> Step:
        reward, over = 0.0, self.time == self.LAST_STEP
        if self.time < self.CUE_STEP:
            over = bool(action != self.time // 4)
            reward = float(not over)
        elif over:
            reward = 1.0 if action == self.cue else -1.0
        self.time += 1
        return self._observe(), reward, over, False, {}


class DeepSea(gym.Env):
    """Only one path in 2^14 pays, and each step along it costs a little (Osband et al., 2020).

    The action that leads right differs from cell to cell. The best return is 0.99.
    """

    SIZE = 14
    observation_space, action_space = spaces.Box(0, 1, (SIZE * SIZE,)), spaces.Discrete(2)

    def __init__(self) -> None:
        self.leads_right = np.random.default_rng(42).integers(2, size=(self.SIZE, self.SIZE))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.depth = self.column = 0
        return self._observe(), {}

    def _observe(self) -> np.ndarray:
        grid = np.zeros((self.SIZE, self.SIZE), np.float32)
        if self.depth < self.SIZE:
            grid[self.depth, self.column] = 1
        return grid.ravel()

    def step(self, action: int) -> Step:
        reward, last = 0.0, self.SIZE - 1
        if action == self.leads_right[self.depth, self.column]:
            reward = float(self.column == last) - 0.01 / self.SIZE
            self.column = min(last, self.column + 1)
        else:
            self.column = max(0, self.column - 1)
        self.depth += 1
        return self._observe(), reward, self.depth == self.SIZE, False, {}


class FlipBits(gym.Env):
    """Flip one bit a step until all 15 match a goal (Andrychowicz et al., 2017).

    Each step short of the goal costs 1. The best return is about -6.5, and failing gives -15.
    """

    BITS = 15
    action_space = spaces.Discrete(BITS)
    observation_space = spaces.Dict(
        observation=spaces.Box(0, 1, (BITS,)),
        achieved_goal=spaces.Box(0, 1, (BITS,)),
        desired_goal=spaces.Box(0, 1, (BITS,)),
    )

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.BITS)).astype(np.float32)
        self.time = 0
        return self._observe(), {}

    def _observe(self) -> dict[str, np.ndarray]:
        bits = self.bits.copy()
        return {"observation": bits, "achieved_goal": bits, "desired_goal": self.goal}

    def compute_terminated(self, achieved: np.ndarray, desired: np.ndarray, info: dict) -> Any:
        return np.all(achieved == desired, axis=-1)

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: dict) -> Any:
        return self.compute_terminated(achieved, desired, info) - np.float32(1)

    def step(self, action: int) -> Step:
        self.bits[action] = 1 - self.bits[action]
        self.time += 1
        solved = bool(self.compute_terminated(self.bits, self.goal, {}))
        return self._observe(), solved - 1.0, solved, self.time == self.BITS, {"is_success": solved}


def _showing_only(env_id: str, entries: list[int]) -> gym.Env:
    shown = spaces.Box(-np.inf, np.inf, (len(entries),))
    return gym.wrappers.TransformObservation(
        gym.make(env_id), lambda observation: observation[entries].astype(np.float32), shown
    )


def blind_lander() -> gym.Env:
    """LunarLander, which shows its position, angle and legs but no velocity."""
    return _showing_only("LunarLander-v3", [0, 1, 4, 6, 7])


def blind_acrobot() -> gym.Env:
    """Acrobot, which shows its angles but no velocity."""
    return _showing_only("Acrobot-v1", [0, 1, 2, 3])


def cliff() -> gym.Env:
    """CliffWalking, cut at 100 steps."""
    return gym.make("CliffWalking-v1", max_episode_steps=100)


def fetch_reach() -> gym.Env:
    return gym.make("gymnasium_robotics:FetchReach-v4")


def point_maze() -> gym.Env:
    return gym.make("gymnasium_robotics:PointMaze_UMaze-v3", continuing_task=False)


def _minatar(game: str) -> gym.Env:
    """A game of MinAtar (Young and Tian, 2019) with its useful actions, cut at 2,500 steps."""
    from minatar.gym import BaseEnv

    return gym.wrappers.TimeLimit(BaseEnv(game, use_minimal_action_set=True), 2500)


def freeway() -> gym.Env:
    return _minatar("freeway")


def space_invaders() -> gym.Env:
    return _minatar("space_invaders")


def asterix() -> gym.Env:
    return _minatar("asterix")
