"""The plain numbers in an env's `info`, as two metrics for each episode."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from amago_like.envs.wrappers.logged import AMAGO_ENV_LOG_PREFIX
from amago_like.envs.wrappers.vector_adapter import ONLY_RESET

_NUMBERS = {bool, int, float, *(np.dtype(code).type for code in "?bhilBHILefd")}
_MOST_KEYS = 16


def _is_wanted(key: Any) -> bool:
    hidden = ("_", AMAGO_ENV_LOG_PREFIX, ONLY_RESET, "TimeLimit.")
    return isinstance(key, str) and not key.startswith(hidden)


class InfoAverages:
    """Keeps the last value and the mean of each number in one env's `info`, over an episode."""

    def __init__(self) -> None:
        self._values: dict[Any, tuple[float, float, int]] = {}  # the last, the sum, the count

    def add(self, info: dict[Any, Any]) -> None:
        for key, value in info.items():
            if type(value) in _NUMBERS:
                number = float(value)
                _, total, count = self._values.get(key, (0.0, 0.0, 0))
                self._values[key] = number, total + number, count + 1

    def end_episode(self) -> Iterator[tuple[str, float]]:
        values, self._values = self._values, {}
        for key in list(filter(_is_wanted, values))[:_MOST_KEYS]:
            last, total, count = values[key]
            if math.isfinite(last):
                yield key, last
            if count > 1 and math.isfinite(total):
                yield f"{key} per step", total / count


def last_of_members(info: dict, rows: int, ended: np.ndarray) -> Iterator[tuple[int, str, float]]:
    """Yield the last `info` values of a vector env's ended members. Means would slow each step."""
    if isinstance(info.get("final_info"), dict):
        info = info["final_info"]
    for key in list(filter(_is_wanted, info))[:_MOST_KEYS]:
        values, present = info[key], info.get(f"_{key}", np.ones(rows, bool))
        if (
            isinstance(values, np.ndarray)
            and values.shape == (rows,)
            and values.dtype.kind in "biuf"
        ):
            for member in ended[present[ended] & np.isfinite(values[ended])].tolist():
                yield member, key, float(values[member])
