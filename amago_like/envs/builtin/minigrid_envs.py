"""MiniGrid (Chevalier-Boisvert et al., 2023), with a success rate beside the return."""

from typing import Any

import gymnasium as gym

from amago_like.envs.makers import make_by_id
from amago_like.envs.wrappers.base import AMAGO_ENV_LOG_PREFIX
from amago_like.settings import configurable

__all__ = ["MiniGrid"]


@configurable("envs.builtin.minigrid_envs")
class MiniGrid(gym.Wrapper):
    """The env as it comes. It logs `Success`: whether the episode's last step paid."""

    def __init__(self, env_id: str) -> None:
        super().__init__(make_by_id(env_id))

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info = info | {f"{AMAGO_ENV_LOG_PREFIX} Success": float(reward) > 0}
        return observation, reward, terminated, truncated, info
