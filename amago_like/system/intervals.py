"""The 95% confidence interval that every table, chart and printed score uses.

The quantiles are those of `scipy.stats.t` and `scipy.stats.beta`. They are taken from
`scipy.special`, as those classes do, since every run would wait for `scipy.stats` to be imported.
"""

import math
import statistics
from collections.abc import Sequence

Interval = tuple[float, float]
_TAIL = 0.025


def interval_of_mean(groups: Sequence[Sequence[float]]) -> Interval | None:
    """Return the interval of the unweighted mean of the groups' means.

    It is the Clopper-Pearson interval if every value is 0 or 1, and Student's t interval otherwise.
    There is none if a group has a single value, since its spread is then unknown.
    """
    if not groups or min(map(len, groups)) < 2:
        return None
    mean = statistics.fmean(map(statistics.fmean, groups))
    if are_successes(groups):
        return _clopper_pearson(mean, len(groups) * min(map(len, groups)))
    width = half_width_of_means(groups)
    return None if width is None else (mean - width, mean + width)


def are_successes(groups: Sequence[Sequence[float]]) -> bool:
    """Return whether every value is 0 or 1."""
    return all(value in (0, 1) for group in groups for value in group)


def half_width_of_means(groups: Sequence[Sequence[float]]) -> float | None:
    """Return half the width of the t interval, with Welch-Satterthwaite degrees of freedom."""
    from scipy.special import stdtrit

    if not groups or min(map(len, groups)) < 2:
        return None
    variances = [statistics.variance(map(float, group)) / len(group) for group in groups]
    total = sum(variances)
    if not total:
        return 0.0
    shares = zip(variances, groups, strict=True)
    degrees = 1 / sum((variance / total) ** 2 / (len(group) - 1) for variance, group in shares)
    return float(stdtrit(degrees, 1 - _TAIL)) * math.sqrt(total) / len(groups)


def _clopper_pearson(rate: float, count: int) -> Interval:
    """Return the exact interval of a success rate. Unlike Wilson's, it holds for two trials."""
    from scipy.special import betaincinv

    successes, failures = rate * count, (1 - rate) * count
    low = betaincinv(successes, failures + 1, _TAIL) if successes else 0
    high = betaincinv(successes + 1, failures, 1 - _TAIL) if failures else 1
    return float(low), float(high)
