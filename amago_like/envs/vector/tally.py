"""What the latest training steps were like: actions, exploration, rewards and episode openings."""

from collections import deque
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from amago_like.spaces.actions import ActionCodec
from amago_like.trajectory import Trajectory

COMMONEST, SATURATION = "Commonest Action Share", "Action Saturation"
REWARDS = ("Lowest Reward", "Highest Reward")
_STEPS_KEPT, OPENINGS_KEPT, _SATURATED = 128, 32, 0.95
_LONGEST_OPENING = 10_000  # steps; a discount leaves little of later rewards
_Episode = tuple[Trajectory, list[np.ndarray]]  # its first part, and each part's rewards


class Opening(NamedTuple):
    """An episode's first transition, and all its (n,) rewards."""

    first: Trajectory
    rewards: np.ndarray


class StepSummary(NamedTuple):
    metrics: dict[str, float]
    openings: list[Opening]


class StepTally:
    """Collects recent actions and rewards while the envs step, and summarizes them on demand."""

    def __init__(self, codec: ActionCodec) -> None:
        self._is_box = isinstance(codec.space, spaces.Box)
        self._actions: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_STEPS_KEPT)
        self._begun: dict[int, _Episode] = {}
        self._episodes: deque[_Episode] = deque(maxlen=OPENINGS_KEPT)
        self._lowest: np.ndarray | None = None
        self._highest: np.ndarray | None = None

    def add(self, chosen: np.ndarray, taken: np.ndarray, rewards: np.ndarray) -> None:
        """Add one step's (N, width) actions before and after exploration, and its (N,) rewards."""
        self._actions.append((chosen.astype(taken.dtype), taken.copy()))
        if self._lowest is None or self._highest is None:
            self._lowest, self._highest = rewards.copy(), rewards.copy()
        np.minimum(self._lowest, rewards, out=self._lowest)
        np.maximum(self._highest, rewards, out=self._highest)

    def add_trajectory(self, row: int, trajectory: Trajectory) -> None:
        """Add a trajectory, which may be one of several parts of an episode."""
        if not trajectory.start_time:
            self._begun[row] = trajectory, []
        if row in self._begun:
            self._begun[row][1].append(trajectory.rews[:, 0].copy())
            ended = trajectory.terminated or trajectory.truncated
            if ended or trajectory.start_time + len(trajectory) >= _LONGEST_OPENING:
                self._episodes.append(self._begun.pop(row))

    def take(self) -> StepSummary:
        """Return a summary of what has been added since the last call."""
        if self._lowest is None or self._highest is None:
            return StepSummary({}, [])
        chosen, taken = map(np.concatenate, zip(*self._actions, strict=True))
        metrics = dict(zip(REWARDS, (self._lowest.min(), self._highest.max()), strict=True))
        metrics["Exploration"] = (chosen != taken).any(-1).mean()
        if self._is_box:
            metrics["Exploration"] = np.abs(chosen - taken).mean()
            metrics |= {"Action Mean": chosen.mean(), "Action Std": chosen.std(0).mean()}
            metrics[SATURATION] = (np.abs(chosen) > _SATURATED).mean()
        else:
            rows = chosen[:, 0] if chosen.shape[1] == 1 else chosen
            metrics[COMMONEST] = np.unique(rows, axis=0, return_counts=True)[1].max() / len(rows)
        openings = [Opening(_first_of(one), np.concatenate(paid)) for one, paid in self._episodes]
        self._actions.clear()
        self._episodes.clear()
        self._lowest = self._highest = None
        return StepSummary({name: float(value) for name, value in metrics.items()}, openings)


def _first_of(episode: Trajectory) -> Trajectory:
    obs = {key: array[:2].copy() for key, array in episode.obs.items()}
    return Trajectory(obs, episode.rl2s[:2].copy())
