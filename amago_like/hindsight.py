"""Timesteps and trajectories as users' code sees them, and relabeling at load time."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from amago_like.spaces import Arrays
from amago_like.trajectory import Trajectory

__all__ = ["FrozenTraj", "NoOpRelabeler", "Relabeler", "Timestep", "Trajectory"]


@dataclass
class Timestep:
    """What N = `batched_envs` policies know before they act.

    Attributes:
        obs: (N, ...) for each key.
        prev_action: (N, A) in stored form.
        reward: (N,) earned by that action.
        time_idx: (N,) steps since the reset.
        terminal: (N,) the `terminated` flag of the step that led here.
    """

    obs: Arrays
    prev_action: np.ndarray
    reward: np.ndarray
    time_idx: np.ndarray
    terminal: np.ndarray
    batched_envs: int

    def as_input(self) -> tuple[Arrays, np.ndarray, np.ndarray]:
        """Observations, rl2s (N, 1+A) and time indices (N, 1)."""
        rl2s = np.concatenate([self.reward[:, None], self.prev_action], -1, dtype=np.float32)
        return self.obs, rl2s, self.time_idx[:, None]


@dataclass
class FrozenTraj:
    """A trajectory as separate, writable arrays. Shapes are those of `Trajectory`."""

    obs: Arrays
    rl2s: np.ndarray
    time_idxs: np.ndarray
    rews: np.ndarray
    dones: np.ndarray
    actions: np.ndarray

    @classmethod
    def copy_of(cls, trajectory: Trajectory) -> "FrozenTraj":
        return cls(
            obs={key: array.copy() for key, array in trajectory.obs.items()},
            rl2s=trajectory.rl2s.copy(),
            time_idxs=trajectory.time_idxs,
            rews=trajectory.rews.copy(),
            dones=trajectory.dones,
            actions=trajectory.actions.copy(),
        )

    def __len__(self) -> int:
        return len(self.actions)


class Relabeler(ABC):
    """Rewrites a trajectory each time it is sampled, before a window is cut from it."""

    def __call__(self, traj: FrozenTraj) -> FrozenTraj:
        return self.relabel(traj)

    @abstractmethod
    def relabel(self, traj: FrozenTraj) -> FrozenTraj:
        """`traj` is a private copy. A changed reward goes in `rews[t]` and `rl2s[t + 1, 0]`."""


class NoOpRelabeler(Relabeler):
    def relabel(self, traj: FrozenTraj) -> FrozenTraj:
        return traj
