"""One env of a pool as AMAGO's scripts know it, which is as a `SequenceWrapper`."""

from typing import TYPE_CHECKING

import numpy as np
from gymnasium import spaces

from amago_like.envs.vector.histories import ReturnHistory, SpecialMetricHistory
from amago_like.spaces import Arrays

if TYPE_CHECKING:
    from amago_like.envs.vector.pool import EnvPool


class PoolMember:
    """The rows of a pool that belong to one env object, under `SequenceWrapper`'s names."""

    def __init__(self, pool: "EnvPool", rows: range) -> None:
        self._pool, self._rows = pool, rows

    @property
    def rl2_space(self) -> spaces.Dict:
        return self._pool.rl2_space

    @property
    def current_timestep(self) -> tuple[Arrays, np.ndarray, np.ndarray]:
        """Copies of the next policy input: observations, rl2s and time indices."""
        pool, rows = self._pool, list(self._rows)
        obs = {key: array[rows] for key, array in pool.obs.items()}
        return obs, pool.rl2s[rows], pool.time_idxs[rows]

    @property
    def return_history(self) -> ReturnHistory:
        merged = ReturnHistory()
        for row in self._rows:
            for name, scores in self._pool.return_histories[row].data.items():
                merged.data.setdefault(name, []).extend(scores)
        return merged

    @property
    def special_history(self) -> SpecialMetricHistory:
        merged = SpecialMetricHistory()
        for row in self._rows:
            for name, by_metric in self._pool.special_histories[row].data.items():
                for metric, values in by_metric.items():
                    merged.add_score(name, metric, values)
        return merged

    @property
    def total_frames(self) -> int:
        return self._pool.steps * len(self._rows)

    @property
    def total_frames_by_env_name(self) -> dict[str, int]:
        return dict(self._pool.frames_by_env_name(self._rows))

    def reset_stats(self) -> None:
        self._pool.reset_stats()

    def save_finished_trajs(self) -> None:
        self._pool.flush()
