"""Moves an env's legal-action mask to the key that the agent and exploration read."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from amago_like.errors import ConfigError
from amago_like.spaces import ACTION_MASK, action_codec

__all__: list[str] = []


class WithActionMask(gym.Wrapper):
    """Copies `key`, from the observation if it is there and else from `info`, to `ACTION_MASK`.

    A mask has an entry for each discrete action, or for each choice of a MultiDiscrete's parts.
    """

    def __init__(self, env: gym.Env, key: str) -> None:
        if not isinstance(env.action_space, spaces.Discrete | spaces.MultiDiscrete):
            raise ConfigError(f"Action masks need discrete actions, not {env.action_space}.")
        super().__init__(env)
        inner = env.observation_space
        self._key, self._nested = key, isinstance(inner, spaces.Dict)
        leaves = dict(inner.spaces) if isinstance(inner, spaces.Dict) else {"observation": inner}
        self._in_observation = key in leaves
        self._size = action_codec(env.action_space).size
        leaves.pop(key, None)
        self.observation_space = spaces.Dict(leaves | {ACTION_MASK: spaces.MultiBinary(self._size)})

    def _observe(self, observation: Any, info: dict, ended: bool) -> dict[str, Any]:
        leaves = dict(observation) if self._nested else {"observation": observation}
        mask = leaves.pop(self._key) if self._in_observation else info.get(self._key)
        if mask is None and not ended:
            raise ConfigError(f"The action mask '{self._key}' is in neither observation nor info.")
        if isinstance(mask, tuple):  # Gymnasium's form for a MultiDiscrete
            mask = np.concatenate([np.ravel(part) for part in mask])
        return leaves | {
            ACTION_MASK: np.ones(self._size) if mask is None else np.not_equal(mask, 0)
        }

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._observe(observation, info, ended=False), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        observation = self._observe(observation, info, ended=terminated or truncated)
        return observation, reward, terminated, truncated, info
