"""Turns fitted critics into an estimate with its interval, and judges whether to trust it."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from amago_like.methods.fitted_q.agent import POLICY_ACTION, SAME_ACTION, brackets
from amago_like.methods.fitted_q.least_squares import Fit
from amago_like.system.intervals import Interval, half_width_of_means
from amago_like.trajectory import Trajectory

FEWEST_EPISODES = 10
# Of the change from the logs' score: errors that all the critics make alike.
_SHARED_BIAS, _BIAS_OF_EXTRAPOLATING = 0.15, 0.3
_LEAST_RANDOMNESS = 0.08  # the share of the logged actions' variance that no history explains
_RAREST_SHARE, _FEWEST_RAREST = 0.01, 100  # of the steps, whose coverage is checked
_SLIGHT_EXTRAPOLATION, _MOST_EXTRAPOLATION, _STEPS_TO_DRIFT = 0.15, 1.2, 32
_LEAST_AGREEMENT = 0.55  # the mean correlation between two critics' weights for the logged steps
_LEAST_COVERAGE, _FEWEST_HITS = 0.004, 2


def score_and_interval(fits: Sequence[Fit], logged_score: float) -> tuple[float, Interval]:
    """Return the median of the critics' estimates, since one may be far off, and its interval."""
    estimates = np.array([fit.returns.mean() for fit in fits])
    score = float(np.median(estimates))
    by_episodes = np.median([half_width_of_means([fit.returns.tolist()]) or 0 for fit in fits])
    by_critics = 2 * np.median(np.abs(estimates - score))
    by_horizon = 2 * np.median([fit.drift for fit in fits])
    bias = _SHARED_BIAS + _BIAS_OF_EXTRAPOLATING * np.median([fit.extrapolation for fit in fits])
    margin = math.hypot(by_episodes, by_critics, by_horizon, bias * (score - logged_score))
    return score, (score - margin, score + margin)


def why_unreliable(
    episodes: Sequence[Trajectory], fits: Sequence[Fit], score: float, interval: Interval
) -> str | None:
    """Return why the logs cannot tell the policy's return, or None if they can."""
    logged = np.concatenate([one.actions for one in episodes])
    wanted = np.concatenate([one.obs[POLICY_ACTION][:-1] for one in episodes])
    departs = (np.abs(logged - wanted) > SAME_ACTION).any(0)  # in each entry of the action
    if not departs.any():
        return None
    if len(episodes) < FEWEST_EPISODES:
        return f"the log has fewer than {FEWEST_EPISODES} episodes"
    expected = _held_out_mean([fit.logged_actions for fit in fits], fits)
    unexplained, variance = np.square(logged - expected).mean(0), logged.var(0)
    if ((unexplained <= _LEAST_RANDOMNESS * variance) | (variance == 0))[departs].any():
        return "the logged actions hardly vary by chance, and the policy departs from them"
    hits = brackets(torch.from_numpy(logged), torch.from_numpy(wanted)).numpy().ravel()
    logits = _held_out_mean([fit.bracket_logits for fit in fits], fits).ravel()
    if not _covers_the_rarest(hits, logits, len(logged)):
        return "some of the policy's actions were almost never tried where it takes them"
    extrapolation = np.median([fit.extrapolation for fit in fits])
    if extrapolation > _MOST_EXTRAPOLATION:
        return "the policy would reach situations that the log seldom holds"
    # Small departures add up over a long episode. Critics that all miss where they lead may still
    # agree on the return, but they then weigh different steps.
    may_drift = extrapolation > _SLIGHT_EXTRAPOLATION and max(map(len, episodes)) > _STEPS_TO_DRIFT
    if may_drift and _agreement(fits) < _LEAST_AGREEMENT:
        return "the log leaves in doubt which situations the policy would reach"
    returns = [one.rews.sum() for one in episodes]
    if not min(returns) <= score <= max(returns):
        return "no logged episode has a return near the estimate"
    if interval[1] - interval[0] > max(returns) - min(returns):
        return "the interval is wider than the whole range of the logged returns"
    return None


def _agreement(fits: Sequence[Fit]) -> float:
    correlations = np.corrcoef([fit.step_weights for fit in fits])
    return float(correlations[np.triu_indices(len(fits), 1)].mean())


def _held_out_mean(predictions: Sequence[np.ndarray], fits: Sequence[Fit]) -> np.ndarray:
    weights = np.stack([fit.is_held_out for fit in fits])[..., None]
    return (np.stack(predictions) * weights).sum(0) / weights.sum(0)


def _covers_the_rarest(hits: np.ndarray, logits: np.ndarray, steps: int) -> bool:
    """Count how often the logs held the policy's action where that was predicted least likely.

    Only the order of the predictions is used, since a network is never sure enough of a zero.
    """
    misses = int((~hits).sum())
    count = min(misses // 2, max(_FEWEST_RAREST, int(_RAREST_SHARE * steps)))
    rarest = np.argpartition(logits, count)[:count]
    return hits[rarest].sum() >= max(_FEWEST_HITS, _LEAST_COVERAGE * count)
