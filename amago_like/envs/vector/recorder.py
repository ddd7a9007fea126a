"""Records the steps of all envs in preallocated arrays, and cuts them into trajectories."""

import numpy as np

from amago_like.errors import ConfigError
from amago_like.spaces import Arrays
from amago_like.system.hardware import memory_bytes
from amago_like.trajectory import Trajectory

_FIRST_CAPACITY = 32


class Recorder:
    """Holds each env's unfinished trajectory as one row of (N, capacity, ...) arrays.

    Args:
        obs, rl2s: (N, ...) examples of one step.
        length_range: A trajectory is cut in mid-episode at a length drawn from this range,
            bounds included. Varying it keeps cuts from always falling on the same steps.
    """

    def __init__(
        self, obs: Arrays, rl2s: np.ndarray, length_range: tuple[int, int], seed: int
    ) -> None:
        self._rows = np.arange(len(rl2s))
        self._obs = {key: _widened(array[:, None], _FIRST_CAPACITY) for key, array in obs.items()}
        self._rl2s = _widened(rl2s[:, None], _FIRST_CAPACITY)
        self._extras: Arrays = {}
        self._lengths = np.zeros(len(rl2s), np.int64)
        self._start_times = np.zeros(len(rl2s), np.int64)
        self._versions = np.zeros(len(rl2s), np.int64)
        self._taken = np.zeros(len(rl2s), np.int64)  # transitions that `take_new_steps` has given
        self._length_range = length_range
        self._rng = np.random.default_rng(seed)
        self._limits = self._rng.integers(*length_range, len(rl2s), endpoint=True)

    def begin(self, rows: np.ndarray, obs: Arrays, rl2s: np.ndarray, times: np.ndarray) -> None:
        """Open a trajectory for each index in `rows`, from that row of the (N, ...) inputs."""
        for key, array in self._obs.items():
            array[rows, 0] = obs[key][rows]
        self._rl2s[rows, 0] = rl2s[rows]
        self._lengths[rows] = self._taken[rows] = 0
        self._start_times[rows] = times[rows]
        self._limits[rows] = self._rng.integers(*self._length_range, len(rows), endpoint=True)

    def append(self, obs: Arrays, rl2s: np.ndarray, extras: Arrays, version: int) -> np.ndarray:
        """Add a transition to every row. Returns (N,) marks for rows that are due to be cut."""
        capacity = self._rl2s.shape[1]
        if self._lengths.max() + 1 == capacity:
            capacity *= 2
            self._obs = {key: _widened(array, capacity) for key, array in self._obs.items()}
            self._extras = {key: _widened(array, capacity) for key, array in self._extras.items()}
            self._rl2s = _widened(self._rl2s, capacity)
        for key, values in extras.items():
            if key not in self._extras:
                self._extras[key] = _widened(np.zeros_like(values)[:, None], capacity)
            self._extras[key][self._rows, self._lengths] = values
        self._versions[self._lengths == 0] = version
        self._lengths += 1
        for key, array in self._obs.items():
            array[self._rows, self._lengths] = obs[key]
        self._rl2s[self._rows, self._lengths] = rl2s
        return self._lengths >= self._limits

    def open_rows(self) -> np.ndarray:
        """Return the indices of the rows that hold at least one transition."""
        return np.flatnonzero(self._lengths)

    def cut(
        self, row: int, terminated: bool, truncated: bool, env_name: str, start: int = 0
    ) -> Trajectory:
        stop = self._lengths[row]
        return Trajectory(
            obs={key: array[row, start : stop + 1].copy() for key, array in self._obs.items()},
            rl2s=self._rl2s[row, start : stop + 1].copy(),
            terminated=terminated,
            truncated=truncated,
            start_time=int(self._start_times[row]) + start,
            env_name=env_name,
            weights_version=int(self._versions[row]),
            extras={key: array[row, start:stop].copy() for key, array in self._extras.items()},
            env_index=row,
        )

    def take_new_steps(self, env_names: list[str]) -> tuple[list[int], dict[int, Trajectory]]:
        """Return the rows that began again since the last call, and each open row's new steps."""
        restarted = np.flatnonzero(self._taken == 0).tolist()
        new_steps = {
            row: self.cut(row, False, False, env_names[row], int(self._taken[row]))
            for row in np.flatnonzero(self._lengths > self._taken).tolist()
        }
        self._taken[:] = self._lengths
        return restarted, new_steps


def _widened(array: np.ndarray, capacity: int) -> np.ndarray:
    needed = len(array) * capacity * array[0, 0].nbytes
    if needed > memory_bytes():
        raise ConfigError(
            f"Recording {capacity:,} steps of {len(array)} envs takes {needed / 2**30:,.0f} GiB, "
            "which is more memory than there is. Shrink the observations, or lower "
            "Experiment.parallel_actors or Experiment.traj_save_len."
        )
    wider = np.zeros((len(array), capacity, *array.shape[2:]), array.dtype)
    wider[:, : array.shape[1]] = array
    return wider
