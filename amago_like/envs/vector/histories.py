"""Returns and custom metrics, by env name."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

__all__ = ["ReturnHistory", "SpecialMetricHistory"]

OVERALL_RETURN = "Average Total Return (Across All Env Names)"
EPISODE_LENGTH = "Episode Length"


class ReturnHistory:
    """`data[env name]` lists the returns of finished episodes, and `lengths` their steps."""

    def __init__(self, env_name: str | None = None) -> None:
        self.data: dict[str, list[float]] = {} if env_name is None else {env_name: []}
        self.lengths: list[int] = []

    def add_score(self, env_name: str, score: float) -> None:
        self.data.setdefault(env_name, []).append(score)


class SpecialMetricHistory:
    """`data[env name][metric]` lists the values that envs logged through `info`."""

    def __init__(self, env_name: str | None = None) -> None:
        self.data: dict[str, dict[str, list[float]]] = {} if env_name is None else {env_name: {}}

    def add_score(self, env_name: str, key: str, value: float | Iterable[float]) -> None:
        values = value if isinstance(value, Iterable) else [value]
        self.data.setdefault(env_name, {}).setdefault(key, []).extend(values)


Histories = tuple[list[ReturnHistory], list[SpecialMetricHistory]]


def summarize(
    returns: Iterable[ReturnHistory], specials: Iterable[SpecialMetricHistory] | None
) -> dict[str, float]:
    """Pool histories episode by episode. What has no values gets no key, never a NaN."""
    scores: dict[str, list[float]] = defaultdict(list)
    lengths: list[int] = []
    for history in returns:
        lengths += getattr(history, "lengths", ())  # a script may bring histories of its own
        for name, values in history.data.items():
            scores[name] += values
    logged: dict[str, list[float]] = defaultdict(list)
    for special in specials or ():
        for name, by_metric in special.data.items():
            for metric, values in by_metric.items():
                logged[f"Average {metric} in {name}"] += values

    metrics = {key: float(np.mean(values)) for key, values in logged.items() if values}
    means = {name: float(np.mean(values)) for name, values in scores.items() if values}
    for name, mean in means.items():
        metrics[f"Average Total Return in {name}"] = mean
        metrics[f"Bottom Quintile Total Return in {name}"] = float(np.percentile(scores[name], 20))
    if means:
        metrics[OVERALL_RETURN] = float(np.mean(list(means.values())))
    return metrics | ({EPISODE_LENGTH: float(np.mean(lengths))} if lengths else {})
