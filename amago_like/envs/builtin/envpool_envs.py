"""EnvPool's C++ envs (Weng et al., 2022), which `--env envpool:ID` names."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv

from amago_like.envs.attempts import Step
from amago_like.errors import ConfigError, import_extra
from amago_like.settings.checks import suggestion

_BOOKKEEPING = ("env_id", "players", "elapsed_step")


def make(task_id: str, num_envs: int = 1, **options: Any) -> "BatchedTask | SingleTask":
    """Make one of EnvPool's tasks. The `options` are those of `envpool.make`.

    ViZDoom's tasks leave files of their own in the working directory.
    """
    batched = BatchedTask(task_id, num_envs, **options)
    return batched if num_envs > 1 else SingleTask(batched)


class BatchedTask(VectorEnv):
    """EnvPool takes seeds only when a pool is made, so a seeded reset makes a new one."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(self, task_id: str, num_envs: int, **options: Any) -> None:
        self._envpool = import_extra("envpool", "envpool")
        if task_id not in (known := self._envpool.list_all_envs()):
            raise ConfigError(f"EnvPool has no task '{task_id}'.{suggestion(task_id, known)}")
        if ours := sorted(options.keys() & {"seed", "env_seed", "batch_size"}):
            raise ConfigError(f"EnvPool's argument '{ours[0]}' is set by the run. Leave it out.")
        self.num_envs, self.spec = num_envs, EnvSpec(task_id)
        self._task_id, self._options = task_id, options | {"num_envs": num_envs}
        try:
            spec = self._envpool.make_spec(task_id, **self._options)
        except ImportError as error:
            raise ConfigError(
                f"EnvPool cannot load '{task_id}': {error}. Procgen needs Qt 5, which Debian and "
                "Ubuntu have as libqt5gui5."
            ) from error
        except (TypeError, ValueError) as error:
            raise ConfigError(f"EnvPool's '{task_id}' refuses {options}: {error}") from error
        if spec.config.max_num_players > 1:
            raise ConfigError(f"EnvPool's '{task_id}' has several players, and a run trains one.")
        self.observation_space = self.single_observation_space = spec.gymnasium_observation_space
        self.action_space = self.single_action_space = spec.gymnasium_action_space
        self._pool: Any = None

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        if seed is not None or self._pool is None:
            first = int(self.np_random.integers(2**31 - self.num_envs))  # env i gets first + i
            self._pool = self._envpool.make_gymnasium(self._task_id, seed=first, **self._options)
        observations, info = self._pool.reset()
        return observations, _reported(info)

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict]:
        observations, rewards, terminated, truncated, info = self._pool.step(actions)
        return observations, rewards, terminated, truncated, _reported(info)

    def close_extras(self, **_: Any) -> None:
        self._pool = None  # its threads end with it


class SingleTask(gym.Env):
    """A pool of one, which can be given fixed levels, an oracle or a worker process."""

    def __init__(self, pool: BatchedTask) -> None:
        self._pool, self.spec = pool, pool.spec
        self.observation_space, self.action_space = pool.observation_space, pool.action_space

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        observations, info = self._pool.reset(seed=seed)
        return _only_row(observations), _only_row(info)

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = map(
            _only_row, self._pool.step(_as_row(action))
        )
        return observation, float(reward), bool(terminated), bool(truncated), info

    def close(self) -> None:
        self._pool.close()


def _reported(info: dict) -> dict:
    return {key: value for key, value in info.items() if key not in _BOOKKEEPING}


def _only_row(rows: Any) -> Any:
    return {k: _only_row(v) for k, v in rows.items()} if isinstance(rows, dict) else rows[0]


def _as_row(one: Any) -> Any:
    return {k: _as_row(v) for k, v in one.items()} if isinstance(one, dict) else np.array([one])
