"""gymnax's JAX envs as one batched env, for `env_mode = "already_vectorized"`."""

import operator
import os
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from amago_like.envs.wrappers.base import AMAGO_ENV_LOG_PREFIX
from amago_like.errors import ConfigError, import_extra
from amago_like.settings import Count, Size, configurable
from amago_like.settings.checks import suggestion

__all__ = ["GymnaxCompatibility"]


def import_jax(extra: str) -> Any:
    """Import JAX so that each rank sees only its own GPU."""
    jax = import_extra("jax", extra)
    if "LOCAL_RANK" in os.environ and jax.config.read("jax_cuda_visible_devices") == "all":
        jax.config.update("jax_cuda_visible_devices", os.environ["LOCAL_RANK"])
    return jax


@configurable("envs.builtin.gymnax_envs")
class GymnaxCompatibility(VectorEnv):
    """Steps `num_envs` copies in one compiled call, with NumPy arrays in and out.

    A copy resets itself as its episode ends, and leaves its last observation in
    `info["final_obs"]`. `observation_space` and `action_space` are those of one copy.

    Args:
        env: A gymnax env, or its id.
        num_envs: Copies that are stepped together under `jax.vmap`.
        params: The env's `EnvParams`; by default its own.
        seed: Seed of the JAX random key, until `reset` is given another.
    """

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(
        self, env: Any, num_envs: Size = 1, params: Any = None, seed: Count | None = None
    ) -> None:
        gymnax = import_extra("gymnax", "gymnax")
        self._jax = jax = import_jax("gymnax")
        if isinstance(env, str):
            if env not in gymnax.registered_envs:
                hint = suggestion(env, gymnax.registered_envs)
                raise ConfigError(f"gymnax has no env '{env}'.{hint}")
            env, _ = gymnax.make(env)
        if not hasattr(env, "default_params"):
            raise ConfigError(f"GymnaxCompatibility takes a gymnax env or its id, not {env!r}.")
        self.num_envs, self.gymnax_env = num_envs, env
        self.env_params = env.default_params if params is None else params
        convert = gymnax.environments.spaces.gymnax_space_to_gym_space
        self.single_observation_space = convert(env.observation_space(self.env_params))
        self.single_action_space = convert(env.action_space(self.env_params))
        self.observation_space = self.single_observation_space
        self.action_space = self.single_action_space
        self._key = jax.random.key(int(self.np_random.integers(2**31)) if seed is None else seed)

        def reset_all(key: Any, params: Any) -> Any:
            keys = jax.random.split(key, num_envs + 1)
            return keys[0], *jax.vmap(env.reset, (0, None))(keys[1:], params)

        def step_all(key: Any, state: Any, actions: Any, params: Any) -> Any:
            keys = jax.random.split(key, num_envs + 1)
            observations, state, *outcome, info = jax.vmap(env.step, (0, 0, 0, None))(
                keys[1:], state, actions, params
            )
            logged = {name: x for name, x in info.items() if name.startswith(AMAGO_ENV_LOG_PREFIX)}
            return keys[0], state, (observations, *outcome, info["final_observation"], logged)

        self._reset_all, self._step_all = jax.jit(reset_all), jax.jit(step_all)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self._key = self._jax.random.key(seed)
        self._key, observations, self.env_state = self._reset_all(self._key, self.env_params)
        return self._jax.tree.map(np.array, observations), {}

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict]:
        tree, space = self._jax.tree, self.single_action_space
        actions = np.asarray(actions, space.dtype).reshape(self.num_envs, *(space.shape or ()))
        self._key, self.env_state, outcome = self._step_all(
            self._key, self.env_state, actions, self.env_params
        )
        observations, rewards, terminated, truncated, last, info = tree.map(np.array, outcome)
        ended = np.flatnonzero(terminated | truncated)
        if len(ended):
            info["final_obs"] = np.full(self.num_envs, None)
            for member in ended:
                info["final_obs"][member] = tree.map(operator.itemgetter(member), last)
        return observations, rewards, terminated, truncated, info
