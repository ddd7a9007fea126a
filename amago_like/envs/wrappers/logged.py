"""Metrics that an env reports: through `info`, or as observations hidden from the agent."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from amago_like.envs.wrappers.forwarding import ForwardingWrapper, envs_within
from amago_like.envs.wrappers.vector_adapter import ONLY_RESET
from amago_like.errors import ConfigError

AMAGO_ENV_LOG_PREFIX = "AMAGO_LOG_METRIC"
_KEY_PREFIX = "log_"


def as_info(metrics: dict[str, Any]) -> dict[str, Any]:
    """Return the `info` entries that log these metrics."""
    return {f"{AMAGO_ENV_LOG_PREFIX} {name}": value for name, value in metrics.items()}


def asks_to_hide_log_keys(env: Any) -> bool:
    """Return whether the env's metadata says that observations called "log_..." are metrics."""
    metadata = (getattr(inner, "metadata", None) for inner in envs_within(env))
    return any(isinstance(one, Mapping) and one.get("hide_log_keys") for one in metadata)


def logged_keys(space: spaces.Space) -> list[str]:
    """Return the keys of the scalar observations whose names start with "log_"."""
    leaves = space.items() if isinstance(space, spaces.Dict) else ()
    return [
        key for key, leaf in leaves if str(key).startswith(_KEY_PREFIX) and leaf.shape in ((), (1,))
    ]


class LoggedObservations(ForwardingWrapper):
    """Takes the `logged_keys` out of the space, and reports each one's sum over an episode.

    Args:
        rows: N for a batched env that resets itself, else None.
    """

    def __init__(self, env: Any, rows: int | None) -> None:
        super().__init__(env)
        self._rows, self._keys = rows, logged_keys(env.observation_space)
        kept = [item for item in env.observation_space.items() if item[0] not in self._keys]
        if not kept:
            raise ConfigError(
                f"Every observation is a metric, going by its name: {self._keys}. Rename them, or "
                "set AMAGOEnv.hide_log_keys = False."
            )
        self.observation_space = spaces.Dict(kept)
        self._sums = np.zeros((len(self._keys), rows or 1))

    def _read(self, observation: Any) -> np.ndarray:
        return np.array([np.ravel(observation[key]) for key in self._keys], np.float64)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        self._sums[:] = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        ended, values = np.ravel(np.logical_or(terminated, truncated)), self._read(observation)
        if self._rows is not None and info.get("final_obs") is not None:
            for row in np.flatnonzero(ended):
                values[:, row] = self._read(info["final_obs"][row])[:, 0]
        self._sums += values * np.logical_not(info.get(ONLY_RESET, False))
        if ended.any():
            info = dict(info)
            for key, sums in zip(self._keys, self._sums.copy(), strict=True):
                name = f"{AMAGO_ENV_LOG_PREFIX} {key.removeprefix(_KEY_PREFIX)}"
                info[name] = sums.clip(max=1) if key == "log_success" else sums
                info[f"_{name}"] = ended  # Gymnasium's mask of the sub-envs that have a value
            self._sums[:, ended] = 0
        return observation, reward, terminated, truncated, info
