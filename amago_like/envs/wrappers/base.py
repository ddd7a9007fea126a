"""`AMAGOEnv`: a Gymnasium env in the form that the trainer steps."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from amago_like.envs.wrappers.forwarding import ForwardingWrapper, envs_within
from amago_like.envs.wrappers.host_arrays import HostArrays
from amago_like.envs.wrappers.logged import (
    AMAGO_ENV_LOG_PREFIX,
    LoggedObservations,
    asks_to_hide_log_keys,
    logged_keys,
)
from amago_like.envs.wrappers.masks import HOW_TO_IGNORE, WithActionMask, key_of_masks
from amago_like.envs.wrappers.old_gym import GymnasiumApi, refuse_step
from amago_like.envs.wrappers.vector_adapter import ONLY_RESET, SameStepVectorEnv
from amago_like.errors import ConfigError
from amago_like.hindsight import Timestep
from amago_like.settings import Size, configurable
from amago_like.spaces import ACTION_MASK, ObservationCodec, action_codec
from amago_like.spaces.observations import as_the_env_gave

__all__ = ["AMAGO_ENV_LOG_PREFIX", "AMAGOEnv"]


class PolicyActions(ForwardingWrapper):
    """Takes actions in policy form, so `inner_step` overrides can pass theirs straight on."""

    def __init__(self, env: Any, batch_size: int | None) -> None:
        super().__init__(env)
        self.codec = action_codec(env.action_space)
        self.action_space = self.codec.space
        self._batch_size = batch_size

    def step(self, action: Any) -> Any:
        actions = np.asarray(action).reshape(-1, self.codec.width)
        if self._batch_size is None:
            return self.env.step(self.codec.to_env_list(actions)[0])
        return self.env.step(self.codec.to_env(actions))


class _RecordedArguments(dict[str, Any]):
    def __deepcopy__(self, memo: object) -> "_RecordedArguments":
        return _RecordedArguments(self)


def _stop_copying_arguments(env: Any) -> None:
    """Keep Gymnasium from deep-copying the env's arguments each time a `spec` is read."""
    for inner in envs_within(env):
        if isinstance(spec := getattr(inner, "__dict__", {}).get("spec"), EnvSpec):
            spec.kwargs = _RecordedArguments(spec.kwargs or {})


@configurable("envs")
class AMAGOEnv(ForwardingWrapper):
    """Gives an env dictionary observations, scaled actions, a name and a step count.

    Subclasses usually override `env_name`, `inner_reset` or `inner_step`.

    Args:
        env: A Gymnasium env or vector env. With `batched_envs` above 1 it may also be any
            batched env that resets itself and shows the spaces of one sub-env.
        env_name: The name that metrics are logged under. The default is the env's id or class name.
        batched_envs: N, the number of sub-envs that `env` steps at once.
        mask_key: Key of the legal-action mask, in the observation or else in `info`.
            The key "action_mask" and a method `action_masks` are honoured without this.
        hide_log_keys: Hide scalar observations whose keys start with "log_" from the agent, and log
            their sums over each episode. None does so only if the env's `metadata` has
            "hide_log_keys": True.
        find_masks: False ignores an `action_masks` method, `info["action_mask"]`, and an
            observation "action_mask" that is not flat with an entry for each choice.
        lossy_casts: Store an observation in its space's dtype even where that changes it, as it
            does a fraction in a uint8 image. Otherwise that is an error.
        allow_running_normalizers: Accept wrappers such as `NormalizeObservation`, whose statistics
            are not saved. It is set for the runs of earlier releases, which could have them.
    """

    _lossy_casts, _find_masks = False, True  # a subclass may assign a space before `__init__`

    def __init__(
        self,
        env: Any,
        env_name: Any = None,
        batched_envs: Size = 1,
        mask_key: str | None = None,
        hide_log_keys: bool | None = None,
        find_masks: bool = True,
        lossy_casts: bool = False,
        allow_running_normalizers: bool = False,
    ) -> None:
        _stop_copying_arguments(env)
        if hide_log_keys is None:
            hide_log_keys = asks_to_hide_log_keys(env)
        self.allow_running_normalizers = allow_running_normalizers
        if isinstance(env, VectorEnv):
            if batched_envs not in (1, env.num_envs):
                raise ConfigError(f"batched_envs is {batched_envs}; the env has {env.num_envs}.")
            batched_envs, env = env.num_envs, SameStepVectorEnv(env)
        for needed in ("observation_space", "action_space", "reset", "step"):
            if not hasattr(env, needed):
                raise ConfigError(f"{env!r} is not a Gymnasium env: it has no {needed}.")
        self.batched_envs = int(batched_envs)
        self.resets_itself = batched_envs > 1 or isinstance(env, SameStepVectorEnv)
        self._batch_size = self.batched_envs if self.resets_itself else None
        self._env_name = env_name or getattr(getattr(env, "spec", None), "id", None)
        self._lossy_casts, self._find_masks = lossy_casts, find_masks
        # An override of these expects what the env itself returns.
        kind = type(self)
        plain = kind.inner_step is AMAGOEnv.inner_step and kind.inner_reset is AMAGOEnv.inner_reset
        if plain and not self.resets_itself:
            env = GymnasiumApi(env)
        elif plain and not isinstance(env, SameStepVectorEnv):
            env = HostArrays(env)
        self.own_keys: list[str] | None = None  # see `as_the_env_gave`
        if mask_key:
            env = WithActionMask(env, mask_key, self._batch_size)
        elif find_masks and (found_key := key_of_masks(env, plain, self._batch_size)):
            env = WithActionMask(env, found_key, self._batch_size)
            self.own_keys = env.own_keys
        if hide_log_keys and logged_keys(env.observation_space):
            env = LoggedObservations(env, self._batch_size)
        super().__init__(PolicyActions(env, self._batch_size))
        self.action_codec = self.env.codec
        self.discrete = isinstance(self.action_space, gym.spaces.Discrete)
        self.multibinary = isinstance(self.action_space, gym.spaces.MultiBinary)
        self.action_size = self.action_codec.size
        self.step_count = np.zeros(self.batched_envs, np.int64)
        self.action_mask: np.ndarray | None = None

    @property
    def observation_space(self) -> Any:
        """The observations, as a flat Dict. A subclass may assign another space."""
        return self.observation_codec.space

    @observation_space.setter
    def observation_space(self, space: gym.Space) -> None:
        self.observation_codec = ObservationCodec(space, self._lossy_casts)
        flat, actions = self.observation_codec.space, action_codec(self.action_space)
        self.is_masked = actions.is_masked_in(flat)
        has_mask = any(key.partition("/")[0] == ACTION_MASK for key in flat)
        if has_mask and actions.mask_size and self._find_masks and not self.is_masked:
            raise ConfigError(
                f"The observation '{ACTION_MASK}' has another shape, but {actions.env_space} needs "
                f"({actions.mask_size},). {HOW_TO_IGNORE}"
            )

    @property
    def env_name(self) -> str:
        """The name that metrics are logged under. It may change from one episode to the next."""
        return self._env_name or type(self.unwrapped).__name__

    @env_name.setter
    def env_name(self, name: str) -> None:
        self._env_name = name

    def as_the_env_gave(self, timestep: Timestep) -> Any:
        """Return one env's observation, nested again. Text stays as its word ids."""
        seen = self.observation_codec.nest({key: rows[0] for key, rows in timestep.obs.items()})
        return as_the_env_gave(seen, self.own_keys)

    def refuse_overlooked_mask(self, info: Mapping[str, Any]) -> None:
        """Refuse a mask that first shows in `info` after the spaces have been fixed."""
        if ACTION_MASK not in info or self.is_masked or not self._find_masks:
            return
        if self.action_codec.mask_size and info[ACTION_MASK] is not None:
            raise ConfigError(
                f"{self.env_name} gave info['{ACTION_MASK}'], which was not found as the env was "
                f"built. Set AMAGOEnv.mask_key = '{ACTION_MASK}' to honour it, or "
                "AMAGOEnv.find_masks = False to ignore it."
            )

    def inner_reset(self, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        return self.env.reset(seed=seed, options=options)

    def inner_step(self, action: np.ndarray) -> tuple[Any, Any, Any, Any, dict]:
        """Step as Gymnasium does, with `action` in policy form."""
        return self.env.step(action)

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[Timestep, dict]:
        observation, info = self.inner_reset(seed=seed, options=options)
        if isinstance(info, Mapping):
            self.refuse_overlooked_mask(info)
        count = self.batched_envs
        self.step_count = np.zeros(count, np.int64)
        no_action = np.zeros((count, self.action_size), np.float32)
        reward, terminal = np.zeros(count, np.float32), np.zeros(count, bool)
        return self._timestep(observation, no_action, reward, terminal), info

    def step(self, action: Any) -> tuple[Timestep, Any, Any, Any, dict]:
        """Take actions in policy form. Rewards and flags come back as (N,) arrays."""
        count, codec = self.batched_envs, self.action_codec
        actions = np.asarray(action, codec.dtype).reshape(count, codec.width)
        stored = codec.to_stored(actions)
        result = self.inner_step(actions if self.resets_itself else actions[0])
        try:
            observation, reward, terminated, truncated, info = result
            reward = np.array(reward, np.float32).reshape(count)
            terminated = np.array(terminated, bool).reshape(count)
            truncated = np.array(truncated, bool).reshape(count)
        except (TypeError, ValueError):
            refuse_step(self, result, count)
        if (info or self.resets_itself) and not isinstance(info, Mapping):
            refuse_step(self, result, count)
        if info:
            self.refuse_overlooked_mask(info)
        self.step_count = self.step_count + 1
        timestep = self._timestep(observation, stored, reward, terminated)
        if self.resets_itself:
            self.step_count[terminated | truncated | info.get(ONLY_RESET, False)] = 0
        return timestep, reward, terminated, truncated, info

    def _timestep(
        self, observation: Any, action: np.ndarray, reward: np.ndarray, terminal: np.ndarray
    ) -> Timestep:
        obs = self.observation_codec.encode(observation, self._batch_size)
        self.action_mask = obs[ACTION_MASK] if self.is_masked else None
        return Timestep(obs, action, reward, self.step_count.copy(), terminal, self.batched_envs)
