"""Recording one env by hand, outside an `Experiment`."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from amago_like.envs.makers import EnvMaker, as_amago_env, build_env
from amago_like.envs.vector.group import EnvGroup
from amago_like.envs.vector.members import PoolMember
from amago_like.envs.vector.pool import UNCUT, EnvPool
from amago_like.envs.wrappers.base import ForwardingWrapper
from amago_like.loading.replay.writer import TrajectoryWriter
from amago_like.spaces import Arrays
from amago_like.system.files import PathLike

__all__ = ["EnvCreator", "SequenceWrapper"]


class SequenceWrapper(PoolMember):
    """Records an `AMAGOEnv` as the trainer would. It resets the env when an episode ends.

    Args:
        save_trajs_to: The folder that `save_finished_trajs` writes to, or None.
        save_every: (low, high): a trajectory is cut once it exceeds a length in this range.
    """

    def __init__(
        self,
        env: Any,
        save_trajs_to: PathLike | None,
        save_every: tuple[float, float] | None = None,
        save_trajs_as: str = "npz",
    ) -> None:
        self.env = env = as_amago_env(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        writer = None
        if save_trajs_to is not None:
            writer = TrajectoryWriter(Path(save_trajs_to), save_trajs_as)
        low, high = (int(min(end + 1, UNCUT[0])) for end in save_every or UNCUT)
        pool = EnvPool(EnvGroup([lambda: env]), secrets.randbits(31), None, writer, (low, high))
        super().__init__(pool, range(pool.num_envs))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    def reset(self, seed: int | None = None, options: None = None) -> tuple[Arrays, dict]:
        self._pool.reset(seed=seed)
        return self.current_timestep[0], {}

    def step(self, action: Any) -> tuple[Arrays, np.ndarray, np.ndarray, np.ndarray, dict]:
        _, rewards, terminated, truncated, info = self._pool.step(np.asarray(action))
        return self.current_timestep[0], rewards, terminated, truncated, info


@dataclass
class EnvCreator:
    """Builds an env when it is called, adds exploration, and wraps it in a `SequenceWrapper`."""

    make_env: EnvMaker
    exploration_wrapper_type: Callable[[ForwardingWrapper], ForwardingWrapper] | None = None
    save_trajs_to: PathLike | None = None
    save_every_low: float | None = None
    save_every_high: float | None = None
    save_trajs_as: str = "npz"

    def __call__(self) -> SequenceWrapper:
        env = build_env(self.make_env)
        if self.exploration_wrapper_type is not None:
            env = self.exploration_wrapper_type(env)
        low, high = self.save_every_low, self.save_every_high
        save_every = None if low is None else (low, high or low)
        return SequenceWrapper(env, self.save_trajs_to, save_every, self.save_trajs_as)
