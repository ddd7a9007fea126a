"""Decides when an evaluation stops waiting for an episode to end."""

import numpy as np

from amago_like.envs import EnvPool

USUAL_STEP_LIMIT = 10_000
_LEAST_PATIENCE = 200  # steps before any episode can count as stuck
_IDLE_STEPS = 100


def step_limit(envs: EnvPool, longest_episode: int) -> int:
    """Return the most steps to wait for an episode, given the longest that has been seen to end."""
    declared = [shape.time_limit or 0 for shape in envs.stepper.shapes]
    return max(USUAL_STEP_LIMIT, 2 * longest_episode, *declared)


class StuckEpisodes:
    """Finds episodes in which the policy keeps making moves that change nothing.

    An episode is stuck once it has lasted twice as long as any in training, and 100 further steps
    have brought no new observation and no gain. The first condition spares tasks in which waiting
    is right, such as a long corridor that looks the same throughout.

    Args:
        usual_length: The longest that episodes last in training. None finds no episode stuck, and
            neither does an env that declares a time limit, since its episodes end by themselves.
    """

    def __init__(self, envs: EnvPool, usual_length: int | None) -> None:
        self._envs = envs
        self._patience = np.inf
        if usual_length is not None and not any(one.time_limit for one in envs.stepper.shapes):
            self._patience = max(_LEAST_PATIENCE, 2 * usual_length)
        self._idle_steps = np.zeros(envs.num_envs, np.int64)
        self._watched: dict[str, np.ndarray] = {}

    def _overdue(self) -> np.ndarray:
        return self._envs.counted & (self._envs.time_idxs[:, 0] >= self._patience)

    def steps_until_next_look(self) -> int:
        """Return how many steps the envs may take before `look` must be called."""
        if not self._overdue().any():
            self._watched = {}
            return _IDLE_STEPS
        self._watched = {key: array.copy() for key, array in self._envs.obs.items()}
        return 1

    def look(self) -> np.ndarray:
        """Return an (N,) mask of the envs whose episodes are stuck."""
        envs = self._envs
        idle = self._overdue() & (envs.rl2s[:, 0] <= 0) & bool(self._watched)
        for key, before in self._watched.items():
            idle &= (envs.obs[key] == before).reshape(envs.num_envs, -1).all(axis=1)
        self._idle_steps = np.where(idle, self._idle_steps + 1, 0)
        return self._idle_steps >= _IDLE_STEPS
