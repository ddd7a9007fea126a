"""95% confidence intervals."""

import math
import statistics
from collections.abc import Sequence

__all__: list[str] = []

_Z = statistics.NormalDist().inv_cdf(0.975)


def student_t(degrees: int) -> float:
    """The 97.5% quantile."""
    from scipy.special import stdtrit  # here, so that start-up does not wait for it

    return float(stdtrit(degrees, 0.975))


def half_width(values: Sequence[float]) -> float | None:
    """Half-width of Student's t interval for the mean, or None for a single value."""
    return half_width_of_means([values])


def half_width_of_means(groups: Sequence[Sequence[float]]) -> float | None:
    """For the unweighted mean of group means, with Welch-Satterthwaite degrees of freedom."""
    if not groups or min(map(len, groups)) < 2:
        return None
    variances = [statistics.variance(map(float, group)) / len(group) for group in groups]
    if not (total := sum(variances)):
        return 0.0
    shares = zip(variances, groups, strict=True)
    degrees = 1 / sum((variance / total) ** 2 / (len(group) - 1) for variance, group in shares)
    return student_t(max(1, round(degrees))) * math.sqrt(total) / len(groups)


def interval_of_mean(groups: Sequence[Sequence[float]]) -> tuple[float, float] | None:
    """The Wilson score interval if every value is 0 or 1, and Student's t interval otherwise."""
    mean = statistics.fmean(map(statistics.fmean, groups))
    if all(value in (0, 1) for group in groups for value in group):
        return wilson(mean, len(groups) * min(map(len, groups)))
    width = half_width_of_means(groups)
    return None if width is None else (mean - width, mean + width)


def wilson(rate: float, count: int) -> tuple[float, float]:
    """The Wilson score interval for a success rate. It has a width at 0 and 1 too."""
    shrinkage = _Z**2 / count
    centre = (rate + shrinkage / 2) / (1 + shrinkage)
    spread = math.sqrt(shrinkage * rate * (1 - rate) + shrinkage**2 / 4) / (1 + shrinkage)
    return max(0.0, centre - spread), min(1.0, centre + spread)
