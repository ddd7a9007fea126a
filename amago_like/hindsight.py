"""Timesteps and trajectories as users' code sees them, and relabeling at load time."""

import random
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import numpy as np

from amago_like.errors import ConfigError
from amago_like.settings import Positive, configurable
from amago_like.spaces import Arrays
from amago_like.trajectory import Trajectory

__all__ = [
    "FrozenTraj",
    "InstructionRelabeler",
    "NoOpRelabeler",
    "Relabeler",
    "Timestep",
    "Trajectory",
]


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
        """Return the observations, the (N, 1+A) rl2s and the (N, 1) time indices."""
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
        """Rewrite a private copy. A changed reward goes in `rews[t]` and `rl2s[t + 1, 0]`."""


class NoOpRelabeler(Relabeler):
    def relabel(self, traj: FrozenTraj) -> FrozenTraj:
        return traj


@configurable("hindsight")
class InstructionRelabeler(Relabeler):
    """Hindsight instruction relabeling (Grigsby et al., 2024).

    It swaps missed goals for visited states, in tasks with k goals to reach in order, where only
    reaching the next one pays.

    Args:
        strategy: How many of the missed goals are swapped: "all", "none", or "some" for a number
            drawn uniformly between the two.
        goals_key: The observation with the (k, ...) goals; reached ones are filled with `finished`.
        achieved_key: The observation with the goal that the present state would meet. It is
            removed from every sample, so the timestep encoder must not read it.
        finished: The value that fills a goal once it has been reached.
        goal_reward: The reward for reaching a goal.
    """

    def __init__(
        self,
        strategy: Literal["some", "all", "none"] = "some",
        goals_key: str = "goals",
        achieved_key: str = "achieved",
        finished: float = -1,
        goal_reward: Positive = 1.0,
    ) -> None:
        self.strategy, self.goals_key, self.achieved_key = strategy, goals_key, achieved_key
        self.finished, self.goal_reward = finished, goal_reward

    def relabel(self, traj: FrozenTraj) -> FrozenTraj:
        goals, achieved = self._take_goals(traj)
        # A file that starts in mid-episode may have some goals behind it.
        behind = int((goals[0] == self.finished).all(-1).sum())
        paid = traj.rews[:, 0] > 0
        reached, idle = np.flatnonzero(paid).tolist(), np.flatnonzero(~paid[:-1]).tolist()
        missed = len(goals[0]) - behind - len(reached)
        if self.strategy == "none" or missed <= 0:
            return traj
        swaps = min(missed if self.strategy == "all" else random.randint(0, missed), len(idle))
        if not swaps:
            return traj
        steps = sorted(reached + random.sample(idle, swaps))
        still_missed = goals[0, behind + len(reached) :][: missed - swaps]
        instruction = np.concatenate([goals[0, :behind], achieved[1:][steps], still_missed])
        return self._replay(traj, instruction, behind, achieved[1:])

    def _take_goals(self, traj: FrozenTraj) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n+1, k, size) goals, and remove and return the (n+1, size) achieved ones."""
        for key in (self.goals_key, self.achieved_key):
            if key not in traj.obs:
                raise ConfigError(
                    f"InstructionRelabeler needs the observation '{key}', but the keys are "
                    f"{list(traj.obs)}. Set goals_key and achieved_key."
                )
        goals, achieved = traj.obs[self.goals_key], traj.obs.pop(self.achieved_key)
        if goals.ndim < 2 or goals[0, 0].size != achieved[0].size:
            raise ConfigError(
                f"'{self.goals_key}' {goals.shape[1:]} must be a list of goals that are each "
                f"like '{self.achieved_key}' {achieved.shape[1:]}."
            )
        return goals.reshape(*goals.shape[:2], -1), achieved.reshape(len(achieved), -1)

    def _replay(
        self, traj: FrozenTraj, instruction: np.ndarray, behind: int, arrivals: np.ndarray
    ) -> FrozenTraj:
        """Pay as the env would have. A goal pays only at the first visit in its turn."""
        stored = traj.obs[self.goals_key]
        goals = np.repeat(instruction[None].astype(stored.dtype), len(stored), axis=0)
        traj.rews[:] = 0
        step = 0
        for index in range(behind, len(instruction)):
            visits = np.flatnonzero((arrivals[step:] == instruction[index]).all(-1))
            if not len(visits):
                step = len(traj)
                break
            step += int(visits[0]) + 1
            traj.rews[step - 1], goals[step:, index] = self.goal_reward, self.finished
        else:
            traj.dones[step - 1] = True
        traj.rl2s[1:, :1] = traj.rews
        obs = traj.obs | {self.goals_key: goals.reshape(stored.shape)}
        return FrozenTraj(
            obs={key: array[: step + 1] for key, array in obs.items()},
            rl2s=traj.rl2s[: step + 1],
            time_idxs=traj.time_idxs[: step + 1],
            rews=traj.rews[:step],
            dones=traj.dones[:step],
            actions=traj.actions[:step],
        )
