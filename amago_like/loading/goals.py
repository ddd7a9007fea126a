"""Hindsight experience replay on whole batches (Andrychowicz et al., 2017).

Shapes: B windows of L timesteps, and n transitions in all.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from amago_like.errors import warn
from amago_like.loading.batch import Batch

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
GoalFunction = Callable[[np.ndarray, np.ndarray, dict], object]


@dataclass
class GoalEnv:
    """The methods of Gymnasium-Robotics' goal interface, which take (achieved, desired, info).

    Attributes:
        agrees_with_data: `compute_reward` has explained every stored reward so far. Where it does
            not, as under a wrapper that changes rewards, relabeled ones would be wrong.
    """

    compute_reward: GoalFunction
    compute_terminated: GoalFunction | None = None
    agrees_with_data: bool = True

    def relabel(self, batch: Batch, rows: np.ndarray, goals: np.ndarray) -> None:
        """Rewrite these rows of a batch as if each had been pursuing its entry of `goals`."""
        real = np.arange(batch.rews.shape[1]) < batch.ends[rows, None]  # with any burn-in
        row, step = np.nonzero(real)
        arrived = _on_host(batch.obs[ACHIEVED])[rows[row], step + 1]
        own_goals = _on_host(batch.obs[DESIRED])[rows[row], step]
        paid = _on_host(batch.rews)[rows[row], step, 0]
        if not self._explains(paid, arrived, own_goals):
            return
        self._check_compute_terminated(arrived[:1], own_goals[:1])
        rewards = _for_each(self.compute_reward, arrived, goals[row])
        dones = _on_host(batch.dones)[rows[row], step, 0]
        if self.compute_terminated is not None:
            # An episode that ended for another reason, such as a crash, still ends there.
            dones &= _for_each(self.compute_terminated, arrived, own_goals) == 0
            dones |= _for_each(self.compute_terminated, arrived, goals[row]) != 0
        _put(batch.rews, (rows[row], step, 0), rewards)
        _put(batch.dones, (rows[row], step, 0), dones)
        _put(batch.rl2s, (rows[row], step + 1, 0), rewards)
        for offset in (0, 1):
            _put(batch.obs[DESIRED], (rows[row], step + offset), goals[row])
        self._relabel_first_rewards(batch, rows, goals)

    def _relabel_first_rewards(self, batch: Batch, rows: np.ndarray, goals: np.ndarray) -> None:
        """A window that starts in mid-episode also shows the reward that led to its first step."""
        midway = _on_host(batch.time_idxs)[rows, 0, 0] > 0
        if midway.any():
            arrived = _on_host(batch.obs[ACHIEVED])[rows[midway], 0]
            rewards = _for_each(self.compute_reward, arrived, goals[midway])
            _put(batch.rl2s, (rows[midway], 0, 0), rewards)

    def _explains(self, paid: np.ndarray, arrived: np.ndarray, goals: np.ndarray) -> bool:
        """Compare `compute_reward` with the stored rewards, and give up at the first mismatch."""
        if not self.agrees_with_data:
            return False
        try:
            close = np.isclose(_for_each(self.compute_reward, arrived, goals), paid, atol=1e-4)
        except Exception as error:  # noqa: BLE001  (it is the env's code, which may need `info`)
            problem = f"compute_reward fails on the two goals alone ({error!r})"
        else:
            # Rounding may put a rare stored position on the other side of a goal's edge.
            if np.count_nonzero(~close) <= 1 + len(close) // 100:
                return True
            problem = "rewards are not those that its compute_reward gives for the two goals alone"
        warn(f"Goals are not relabeled, since the env's {problem}.")
        self.agrees_with_data = False
        return False

    def _check_compute_terminated(self, arrived: np.ndarray, goals: np.ndarray) -> None:
        """Do without it if it fails. Episodes then end where they did."""
        try:
            if self.compute_terminated is not None:
                _for_each(self.compute_terminated, arrived, goals)
        except Exception as error:  # noqa: BLE001
            warn(f"Relabeled episodes keep their ends, since compute_terminated fails ({error!r}).")
            self.compute_terminated = None


def _for_each(function: GoalFunction, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    """Return its (n,) values. The interface asks for batches, but many envs take one goal only."""
    with suppress(IndexError, TypeError, ValueError):
        return np.asarray(function(achieved, desired, {}), np.float32).reshape(len(achieved))
    pairs = zip(achieved, desired, strict=True)
    return np.array([function(*pair, {}) for pair in pairs], np.float32).reshape(len(achieved))


def _on_host(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy()


def _put(tensor: Tensor, index: tuple[np.ndarray | int, ...], values: np.ndarray) -> None:
    tensor[index] = torch.from_numpy(values).to(tensor)
