"""Action repeat (frame skip)."""

from typing import Any

import numpy as np

from amago_like.envs.wrappers.base import AMAGO_ENV_LOG_PREFIX, ForwardingWrapper
from amago_like.errors import ConfigError


class ActionRepeat(ForwardingWrapper):
    """Steps an `AMAGOEnv` `repeat` times, or until its episode ends, and sums the rewards."""

    def __init__(self, amago_env: ForwardingWrapper, repeat: int) -> None:
        super().__init__(amago_env)
        if amago_env.resets_itself or amago_env.is_masked:
            amago_env.close()
            raise ConfigError(
                "Experiment.action_repeat cannot be used with batched envs, whose members end at "
                "different frames, or with action masks, which may forbid the repeat. "
                "AMAGOEnv.find_masks = False ignores those of an action_masks() method or of info. "
                "An observation 'action_mask' needs another name."
            )
        self._repeat = repeat

    @property
    def step_count(self) -> np.ndarray:
        """The agent's steps in this episode, which exploration schedules go by."""
        return self.env.step_count // self._repeat

    def step(self, action: Any) -> Any:
        total, merged = np.zeros(1, np.float32), dict[Any, Any]()
        for _ in range(self._repeat):
            timestep, reward, terminated, truncated, info = self.env.step(action)
            total += reward
            for key, value in info.items():
                if key in merged and str(key).startswith(AMAGO_ENV_LOG_PREFIX):
                    value = np.append(merged[key], value)
                merged[key] = value
            if terminated[0] or truncated[0]:
                break
        return timestep, total, terminated, truncated, merged
