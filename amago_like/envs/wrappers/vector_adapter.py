"""Gymnasium vector envs, whatever their autoreset mode, as batched envs that reset themselves."""

import copy
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate

from amago_like.envs.wrappers.host_arrays import HostArrays

# An (N,) mask in `info`: these sub-envs only reset in this step, so it is no transition.
ONLY_RESET = "only_reset"
# The `info` that goes with the first observations of the sub-envs that this step has reset.
RESET_INFO = "_reset_info"


class SameStepVectorEnv:
    """Resets a vector env's members in the step that ends them, and gives `info["final_obs"]`.

    Where sub-envs cannot be reset on request (native vector envs, and vector wrappers that keep
    state), the env's own reset step is let through and marked with `ONLY_RESET`.
    """

    def __init__(self, env: VectorEnv) -> None:
        self.env, self._on_host = env, HostArrays(env)
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        # Without shared memory, a worker's autoreset stays due whatever resets it is asked for.
        self._keeps_autoreset = not getattr(env.unwrapped, "shared_memory", True)
        obeys = type(env) in (SyncVectorEnv, AsyncVectorEnv) and not self._keeps_autoreset
        if self._mode is AutoresetMode.NEXT_STEP and obeys:
            self._mode = AutoresetMode.DISABLED
        self._ended = np.zeros(env.num_envs, bool)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        self._ended = self._ended & self._keeps_autoreset
        return self._on_host.reset(seed=seed, options=options)

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict]:
        observations, rewards, terminated, truncated, info = self._on_host.step(actions)
        ended_before, self._ended = self._ended, np.logical_or(terminated, truncated)
        if self._mode is AutoresetMode.NEXT_STEP:
            info = {**info, ONLY_RESET: ended_before}
        elif self._mode is AutoresetMode.DISABLED and self._ended.any():
            final = list(iterate(self.env.observation_space, copy.deepcopy(observations)))
            rewards, terminated, truncated = rewards.copy(), terminated.copy(), truncated.copy()
            observations, first_info = self._on_host.reset(options={"reset_mask": self._ended})
            info = {**info, "final_obs": final, RESET_INFO: first_info}
        return observations, rewards, terminated, truncated, info
