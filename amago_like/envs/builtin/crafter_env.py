"""Crafter (Hafner, 2022), and its score."""

import re
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from amago_like.envs.attempts import Step
from amago_like.envs.wrappers.logged import as_info
from amago_like.errors import import_extra
from amago_like.settings import Size, configurable

__all__ = ["Crafter", "crafter_score"]


@configurable("envs.builtin.crafter_env")
class Crafter(gym.Env):
    """Each of 22 achievements pays 1 once, and a point of health 0.1. Death terminates.

    An episode's end logs `Achievement <name>`, as 0 or 1, for `crafter_score`.

    Args:
        side: Height and width of the image, in pixels. The benchmark's is 64.
        max_steps: Time limit, which truncates.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}
    render_mode = "rgb_array"

    def __init__(self, side: Size = 64, max_steps: Size = 10_000) -> None:
        self._world = world = import_extra("crafter", "crafter").Env(size=side, length=max_steps)
        # Crafter picks creatures to remove from a set, whose order a seed does not fix.
        balance = world._balance_chunk
        world._balance_chunk = lambda chunk, objects: balance(
            chunk, sorted(objects, key=lambda one: tuple(one.pos))
        )
        self.observation_space = gym.spaces.Box(0, 255, (side, side, 3), np.uint8)
        self.action_space = gym.spaces.Discrete(len(world.action_names))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._world._seed, self._world._episode = int(self.np_random.integers(2**31)), 0
        self._frame = self._world.reset()
        return self._frame, {}

    def step(self, action: Any) -> Step:
        self._frame, reward, over, info = self._world.step(int(action))
        dead = info["discount"] == 0
        counts = info["achievements"].items() if over else ()
        unlocked = as_info({f"Achievement {name}": count > 0 for name, count in counts})
        return self._frame, float(reward), dead, bool(over) and not dead, unlocked

    def render(self) -> Any:
        return self._frame  # drawing again would take the night's noise from the world's generator


@configurable("envs.builtin.crafter_env")
def crafter_score(metrics: Mapping[str, float]) -> dict[str, float]:
    """Return the geometric mean of the success rates, in percent, for `Evaluator.derive_metrics`.

    Args:
        metrics: Those of an evaluation. The evaluator passes them.
    """
    rates = [100 * rate for key, rate in metrics.items() if re.match("Average Achievement ", key)]
    return {"Crafter Score": float(np.expm1(np.log1p(rates).mean()))} if rates else {}
