"""MiniGrid (Chevalier-Boisvert et al., 2023), with a success rate beside the return."""

from typing import Any

import gymnasium as gym

from amago_like.envs.makers import make_by_id
from amago_like.envs.wrappers.logged import as_info
from amago_like.settings import configurable

__all__ = ["MiniGrid"]


@configurable("envs.builtin.minigrid_envs")
class MiniGrid(gym.Wrapper):
    """The unchanged env, which also logs `Success`: whether the final reward was positive.

    Args:
        env_id: Gymnasium id, such as "MiniGrid-Empty-5x5-v0".
    """

    def __init__(self, env_id: str) -> None:
        super().__init__(make_by_id(env_id))

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info = info | as_info({"Success": float(reward) > 0})
        return observation, reward, terminated, truncated, info
