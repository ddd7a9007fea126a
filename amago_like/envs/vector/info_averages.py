"""The plain numbers in an env's `info`, as two metrics for each episode."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from amago_like.envs.wrappers.logged import AMAGO_ENV_LOG_PREFIX
from amago_like.envs.wrappers.vector_adapter import ONLY_RESET

__all__: list[str] = []

_NUMBERS = {bool, int, float, *(np.dtype(code).type for code in "?bhilBHILefd")}
_MOST_KEYS = 16


def _is_wanted(key: Any) -> bool:
    hidden = ("_", AMAGO_ENV_LOG_PREFIX, ONLY_RESET, "TimeLimit.")
    return isinstance(key, str) and not key.startswith(hidden)


class InfoAverages:
    """For one env. Some entries tell of an episode at its end, and others of each step."""

    def __init__(self) -> None:
        self._values: dict[Any, list[float]] = {}  # the last, the sum and the count

    def add(self, info: dict[Any, Any]) -> None:
        for key, value in info.items():
            if type(value) in _NUMBERS:
                if (own := self._values.get(key)) is None:
                    own = self._values[key] = [0.0, 0.0, 0]
                own[0] = value = float(value)
                own[1] += value
                own[2] += 1

    def end_episode(self) -> Iterator[tuple[str, float]]:
        values, self._values = self._values, {}
        for key in list(filter(_is_wanted, values))[:_MOST_KEYS]:
            last, total, count = values[key]
            both = {key: last} | ({f"{key} per step": total / count} if count > 1 else {})
            yield from (item for item in both.items() if math.isfinite(item[1]))


def last_of_members(info: dict, rows: int, ended: np.ndarray) -> Iterator[tuple[int, str, float]]:
    """For a vector env, whose steps must cost nothing for each member: only their last values."""
    info = final if isinstance(final := info.get("final_info"), dict) else info
    for key in list(filter(_is_wanted, info))[:_MOST_KEYS]:
        values, present = info[key], info.get(f"_{key}", np.ones(rows, bool))
        if (
            isinstance(values, np.ndarray)
            and values.shape == (rows,)
            and values.dtype.kind in "biuf"
        ):
            for member in ended[present[ended] & np.isfinite(values[ended])].tolist():
                yield member, key, float(values[member])
