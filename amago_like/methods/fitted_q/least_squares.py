"""Solves for the last layer of a fitted critic, and so for the evaluated policy's return.

Gradient steps reach the fixed point very slowly at states that the logs seldom visit, and those
often decide a policy's return. LSTD(λ) (Boyan, 2002) finds that point at once, as in Levine et al.
(2017). Shapes: n logged steps, E episodes, F features, A the action's stored width.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from amago_like.agent.steps import Steps
from amago_like.hindsight import FrozenTraj
from amago_like.loading import RLData, RLData_pad_collate
from amago_like.methods.fitted_q.agent import STEPS_LEFT, FittedQ, centred
from amago_like.trajectory import Trajectory

_WINDOWS_AT_ONCE = 128
_RIDGE = 1e-3


class Fit(NamedTuple):
    """What one critic makes of all the logged episodes.

    Attributes:
        returns: (E,) whose mean is the estimate, and whose spread gives its standard error.
        drift: How much the estimate rises from a shorter horizon to its own.
        step_weights: See `Solution`.
        bracket_logits, logged_actions: (n, 2A) and (n, A) predictions.
        is_held_out: (n,) marks of the steps that its network was not trained on.
    """

    returns: np.ndarray
    drift: float
    step_weights: np.ndarray
    bracket_logits: np.ndarray
    logged_actions: np.ndarray
    is_held_out: np.ndarray

    @property
    def extrapolation(self) -> float:
        """The mean negative part of the weights. An average of what was logged has none."""
        return float(np.maximum(-self.step_weights, 0).mean())


class Solution(NamedTuple):
    """What LSTD gives for one discount.

    Attributes:
        gains: (E,) what the policy would earn beyond each episode's return. Each includes that
            episode's sway on the solution, so their spread gives the standard error of their mean.
        step_weights: (n,) the weight of each reward in the estimate. Where the logs cover the
            policy, it is how much more often the policy takes that step.
    """

    gains: np.ndarray
    step_weights: np.ndarray


def fit_of(critic: FittedQ, episodes: Sequence[Trajectory], trained_on: np.ndarray) -> Fit:
    """Estimate the return with a critic whose network has seen the episodes `trained_on`."""
    of_logged, of_policy, logits, actions = _predictions(critic, episodes)
    lengths = np.array([len(one) for one in episodes])
    left = np.concatenate([one.obs[STEPS_LEFT][:-1] for one in episodes])
    mean, spread = of_logged.mean(0), of_logged.std(0).mean() or 1.0
    of_logged, of_policy = (
        np.hstack([(features - mean) / spread, left / left.max(), np.ones_like(left)])
        for features in (of_logged, of_policy)
    )
    rewards = torch.from_numpy(np.concatenate([one.rews for one in episodes]))
    is_last = torch.from_numpy(np.concatenate([one.dones for one in episodes]))

    def solved(gamma: float, td_lambda: float) -> Solution:
        paid = centred(rewards, is_last, torch.from_numpy(left), critic.trend, gamma)
        return solve(of_logged, of_policy, paid.numpy()[:, 0], lengths, gamma, td_lambda)

    # An exact solution stays stable with twice the horizons that gradient steps do.
    shorter = solved(critic.gamma, critic.td_lambda)
    longer = solved((1 + critic.gamma) / 2, (1 + critic.td_lambda) / 2)
    return Fit(
        returns=longer.gains + [one.rews.sum(dtype=np.float64) for one in episodes],
        drift=float(longer.gains.mean() - shorter.gains.mean()),
        step_weights=longer.step_weights,
        bracket_logits=logits,
        logged_actions=actions,
        is_held_out=np.repeat(~trained_on, lengths),
    )


def solve(
    of_logged: np.ndarray,
    of_policy: np.ndarray,
    rewards: np.ndarray,
    lengths: np.ndarray,
    gamma: float,
    td_lambda: float,
) -> Solution:
    """Fit values that are linear in (n, F) features, for episodes that are laid end to end.

    The policy's gain is minus the sum of the logged actions' advantages (Kakade and Langford,
    2002). Unlike the value of the first step, that hardly depends on the discount.
    """
    starts = np.cumsum(lengths) - lengths
    following = np.roll(of_policy, -1, axis=0)
    following[starts - 1] = 0  # nothing follows an episode's last step
    changes = of_logged - gamma * following
    traces = of_logged.copy()
    for time in range(1, lengths.max()):
        rows = starts[lengths > time] + time
        traces[rows] += gamma * td_lambda * traces[rows - 1]
    system = (traces.T @ changes).astype(np.float64)
    system += _RIDGE * len(rewards) * np.eye(len(system))
    weights = np.linalg.solve(system, traces.T @ rewards).astype(np.float32)

    differences = of_policy - of_logged
    direction = np.linalg.solve(system.T, differences.sum(0, dtype=np.float64))
    sways = traces @ direction.astype(np.float32)
    td_errors = rewards - changes @ weights
    gains = np.add.reduceat(differences @ weights + sways * td_errors, starts, dtype=np.float64)
    return Solution(gains, 1 + sways)


@torch.no_grad()
def _predictions(critic: FittedQ, episodes: Sequence[Trajectory]) -> list[np.ndarray]:
    """Return the (n, ...) fields of `Prediction`, from windows like those of its training."""
    critic.eval()
    burn_in, stride = critic.window_memory[0], critic.max_seq_len
    spans = [(one, start) for one in episodes for start in range(0, len(one), stride)]
    parts = []
    for first in range(0, len(spans), _WINDOWS_AT_ONCE):
        some = spans[first : first + _WINDOWS_AT_ONCE]
        windows = [_window(one, max(0, start - burn_in), start + stride) for one, start in some]
        batch = RLData_pad_collate(windows)
        batch.burn_in = np.array([min(burn_in, start) for _, start in some])
        batch.lengths = batch.lengths - batch.burn_in
        steps = Steps(batch.to(critic.gammas.device))
        acted = steps.acted.flatten()
        parts.append([values[0, acted].cpu().numpy() for values in critic.predict(steps)])
    return list(map(np.concatenate, zip(*parts, strict=True)))


def _window(episode: Trajectory, start: int, stop: int) -> RLData:
    obs = {key: array[start : stop + 1] for key, array in episode.obs.items()}
    part = Trajectory(obs, episode.rl2s[start : stop + 1], start_time=start)
    return RLData.from_frozen(FrozenTraj.copy_of(part))
