"""The intervals hold the true value as often as they say, from two seeds up."""

import numpy as np
import pytest
from scipy import stats

from amago_like.report.aggregates import estimate, interquartile_mean
from amago_like.system.intervals import interval_of_mean

TASKS = {
    "one task": ([3], [2]),
    "tasks alike": ([0, 0, 0], [1, 1, 1]),
    "tasks apart": ([0, 1, 2, 9], [0.3, 1, 0.5, 3]),
}


def test_the_intervals_are_those_of_scipy():
    scores = [2.0, 3.0, 7.0]
    assert interval_of_mean([scores]) == pytest.approx(
        stats.t.interval(0.95, 2, 4, stats.sem(scores))
    )
    for successes in (0, 3, 10):
        exact = stats.binomtest(successes, 10).proportion_ci()
        assert interval_of_mean([[1] * successes + [0] * (10 - successes)]) == pytest.approx(exact)
    assert interval_of_mean([[1]]) is None and interval_of_mean([[1, 2], [3]]) is None


@pytest.mark.parametrize("interquartile", [False, True], ids=["mean", "IQM"])
@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
@pytest.mark.parametrize("tasks", TASKS)
def test_coverage_is_at_least_90_percent(tasks, seeds, interquartile):
    rng = np.random.default_rng(0)
    means, deviations = np.array(TASKS[tasks])[..., None]
    population = rng.normal(means, deviations, (len(means), 50_000)).ravel()
    truth = interquartile_mean(population) if interquartile else means.mean()
    studies = rng.normal(means, deviations, (300, len(means), seeds))
    low, high = np.array([estimate(list(study), interquartile).interval for study in studies]).T
    assert np.mean((low <= truth) & (truth <= high)) >= 0.9
    assert np.median(high - low) < 26 * deviations.max() / seeds**0.5


@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
def test_every_success_rate_is_covered(seeds):
    counts, rates = np.arange(seeds + 1), np.linspace(0.01, 0.99, 99)[:, None]
    low, high = np.array([interval_of_mean([[1] * n + [0] * (seeds - n)]) for n in counts]).T
    covered = (low <= rates) & (rates <= high)
    assert (stats.binom.pmf(counts, seeds, rates) * covered).sum(1).min() >= 0.95
