"""HalfCheetah-Vel: meta-RL over a target velocity that only the reward reveals."""

from typing import Any

import gymnasium as gym
import numpy as np

from amago_like.envs.attempts import Step
from amago_like.envs.wrappers.logged import as_info
from amago_like.errors import ConfigError, import_extra
from amago_like.settings import NonNegative, Size, configurable

__all__ = ["HalfCheetahV4_MetaVelocity"]

_FINAL_STEPS = 50


@configurable("envs.builtin.half_cheetah_v4_vel")
class HalfCheetahV4_MetaVelocity(gym.Env):
    """The reward is minus the absolute velocity error, less a quadratic control cost.

    Override `sample_target_velocity` for other tasks. Further keywords go to Gymnasium's v4
    cheetah, which is the attribute `cheetah`.

    Args:
        ctrl_cost_weight: Coefficient of the squared action norm in the reward.
        velocity_reward_weight: Coefficient of the absolute velocity error in the reward.
        task_min_velocity, task_max_velocity: Range of the uniform target velocity, in m/s.
        max_episode_steps: Time limit, which truncates.
    """

    def __init__(
        self,
        ctrl_cost_weight: NonNegative = 0.05,
        velocity_reward_weight: float = 1.0,
        task_min_velocity: float = 0.0,
        task_max_velocity: float = 3.0,
        max_episode_steps: Size = 1000,
        **kwargs: Any,
    ) -> None:
        if task_min_velocity > task_max_velocity:
            raise ConfigError(
                f"task_min_velocity ({task_min_velocity}) is above task_max_velocity "
                f"({task_max_velocity})."
            )
        import_extra("mujoco", "envs")
        # Held, not inherited from, so that this module can be imported without MuJoCo.
        module = import_extra("gymnasium.envs.mujoco.half_cheetah_v4", "envs")
        self.cheetah = module.HalfCheetahEnv(ctrl_cost_weight=ctrl_cost_weight, **kwargs)
        self.observation_space = self.cheetah.observation_space
        self.action_space = self.cheetah.action_space
        self.metadata, self.render_mode = self.cheetah.metadata, self.cheetah.render_mode
        self.velocity_reward_weight = velocity_reward_weight
        self.task_min_velocity, self.task_max_velocity = task_min_velocity, task_max_velocity
        self.max_episode_steps = max_episode_steps
        self.reset()

    def sample_target_velocity(self) -> float:
        return float(self.np_random.uniform(self.task_min_velocity, self.task_max_velocity))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.target_velocity = self.sample_target_velocity()
        self._velocities: list[float] = []
        self.cheetah.np_random = self.np_random
        return self.cheetah.reset(options=options)

    def step(self, action: Any) -> Step:
        observation, _, _, _, info = self.cheetah.step(action)
        self._velocities.append(info["x_velocity"])
        error = abs(info["x_velocity"] - self.target_velocity)
        info["reward_run"] = -self.velocity_reward_weight * error
        truncated = len(self._velocities) >= self.max_episode_steps
        if truncated:
            info |= as_info(self._metrics())
        return observation, float(info["reward_run"] + info["reward_ctrl"]), False, truncated, info

    def render(self) -> Any:
        return self.cheetah.render()

    def close(self) -> None:
        self.cheetah.close()

    def _metrics(self) -> dict[str, float]:
        final = float(np.mean(self._velocities[-_FINAL_STEPS:]))
        return {
            "Mean Velocity": float(np.mean(self._velocities)),
            "Max Velocity": float(max(self._velocities)),
            "Avg. Last 50 Timestep Velocity": final,
            "Target Velocity Error at Final 50 Timesteps": abs(final - self.target_velocity),
        }
