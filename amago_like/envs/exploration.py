"""Exploration noise on the policy's actions, in training envs."""

from abc import ABC, abstractmethod
from collections import deque
from types import SimpleNamespace
from typing import Any

import numpy as np

from amago_like.envs.wrappers.base import ForwardingWrapper
from amago_like.errors import ConfigError
from amago_like.registry import register_exploration
from amago_like.settings import Count, CountOrInf, NonNegative, Size, SizeOrInf, configurable
from amago_like.system.overrides import overrides

__all__ = [
    "BilevelEpsilonGreedy",
    "EpsilonGreedy",
    "ExplorationWrapper",
    "HeldEpsilonGreedy",
    "QuietEpsilonGreedy",
]

FULLY_ANNEALED = 2**50  # a `global_step` by which every schedule has reached its end
_Explored = ForwardingWrapper | SimpleNamespace  # the latter stands for a whole `EnvPool`


class ExplorationWrapper(ForwardingWrapper, ABC):
    """Wraps an `AMAGOEnv`. The recorded action is the one that comes out of the noise.

    Args:
        amago_env: The env to explore in. The library passes it.

    Attributes:
        rng: Draw from it to keep runs repeatable.
        global_step: Steps that each env has taken, over the whole run.
    """

    def __init__(self, amago_env: _Explored) -> None:
        super().__init__(amago_env)
        self.batched_envs: int = amago_env.batched_envs
        self.rng = np.random.default_rng()
        self.global_step = 0

    @abstractmethod
    def add_exploration_noise(self, action: np.ndarray, local_step: np.ndarray) -> np.ndarray:
        """Return noisy actions (N, width) in policy form; `local_step` (N,) is episode time."""

    def begin_episodes(self, rows: np.ndarray) -> None:
        """Called when the envs marked in `rows` (N,) start an episode."""

    def reseed(self, seed: int) -> None:
        # The spawn key keeps this stream apart from that of an env with the same seed.
        self.rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(1,)))

    def action(self, action: np.ndarray) -> np.ndarray:
        actions = np.array(action).reshape(self.batched_envs, -1)
        noisy = self.add_exploration_noise(actions, self.env.step_count.copy())
        self.global_step += 1
        if self.env.action_mask is not None:  # whatever the noise, and whoever wrote it
            noisy = np.asarray(noisy, self.env.action_codec.dtype).reshape(actions.shape)
            noisy = self.env.action_codec.make_legal(noisy, self.env.action_mask, self.rng)
        return noisy

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        if seed is not None:
            self.reseed(seed)
        self.begin_episodes(np.ones(self.batched_envs, bool))
        return self.env.reset(seed=seed, options=options)

    def step(self, action: np.ndarray) -> Any:
        timestep, reward, terminated, truncated, info = self.env.step(self.action(action))
        if self.env.resets_itself and (terminated | truncated).any():
            self.begin_episodes(terminated | truncated)
        return timestep, reward, terminated, truncated, info


@register_exploration("bilevel")
@configurable("envs.exploration")
class BilevelEpsilonGreedy(ExplorationWrapper):
    """Epsilon-greedy that anneals over training and also within each episode.

    Discrete actions are replaced by uniform ones with probability epsilon. Continuous actions,
    scaled to [-1, 1], get Gaussian noise with standard deviation epsilon.

    Args:
        rollout_horizon: Steps into an episode over which epsilon anneals to its `eps_end_*` value.
        eps_start_start, eps_start_end: Epsilon at an episode's start: initially, and once annealed.
        eps_end_start, eps_end_end: Epsilon at `rollout_horizon`: initially, and once annealed.
        steps_anneal: Length of the linear annealing over training, in steps of *each* env.
        randomize_eps: Scale each episode's epsilon by a uniform draw from [0, 1), so that
            near-greedy and noisy episodes are collected side by side.
    """

    def __init__(
        self,
        amago_env: _Explored,
        rollout_horizon: SizeOrInf,
        eps_start_start: NonNegative = 1.0,
        eps_start_end: NonNegative = 0.05,
        eps_end_start: NonNegative = 0.8,
        eps_end_end: NonNegative = 0.01,
        steps_anneal: CountOrInf = 1_000_000,
        randomize_eps: bool = True,
    ) -> None:
        super().__init__(amago_env)
        self.rollout_horizon = rollout_horizon
        self.eps_start_start, self.eps_start_end = eps_start_start, eps_start_end
        self.eps_end_start, self.eps_end_end = eps_end_start, eps_end_end
        self.steps_anneal = steps_anneal
        self.randomize_eps = randomize_eps
        self.global_multiplier = np.ones(self.batched_envs)

    def begin_episodes(self, rows: np.ndarray) -> None:
        if self.randomize_eps:
            self.global_multiplier[rows] = self.rng.random(np.count_nonzero(rows))

    def current_eps(self, local_step: np.ndarray) -> np.ndarray:
        """A new (N,) array of each env's epsilon."""
        trained = min(1.0, self.global_step / self.steps_anneal) if self.steps_anneal else 1.0
        return self.global_multiplier * self.scheduled_eps(trained, local_step)

    def scheduled_eps(self, trained: float, local_step: np.ndarray) -> np.ndarray | float:
        first = self.eps_start_start + trained * (self.eps_start_end - self.eps_start_start)
        last = self.eps_end_start + trained * (self.eps_end_end - self.eps_end_start)
        played = np.minimum(1.0, np.reshape(local_step, -1) / self.rollout_horizon)
        return first + played * (last - first)

    def add_exploration_noise(self, action: np.ndarray, local_step: np.ndarray) -> np.ndarray:
        eps = np.reshape(self.current_eps(local_step), -1)
        return self.env.action_codec.perturb(action, eps, self.rng)


@register_exploration("egreedy")
@configurable("envs.exploration")
class EpsilonGreedy(BilevelEpsilonGreedy):
    """Epsilon-greedy, or Gaussian action noise, with a linear schedule.

    Args:
        eps_start, eps_end: Epsilon at the start of training, and from `steps_anneal` on.
    """

    def __init__(
        self,
        amago_env: _Explored,
        eps_start: NonNegative = 1.0,
        eps_end: NonNegative = 0.05,
        steps_anneal: CountOrInf = 1_000_000,
        randomize_eps: bool = True,
    ) -> None:
        super().__init__(
            amago_env, np.inf, eps_start, eps_end, eps_start, eps_end, steps_anneal, randomize_eps
        )
        self.eps_start, self.eps_end = eps_start, eps_end

    def scheduled_eps(self, trained: float, local_step: np.ndarray) -> np.ndarray | float:
        return self.eps_start + trained * (self.eps_end - self.eps_start)


@register_exploration("quiet")
@configurable("envs.exploration")
class QuietEpsilonGreedy(EpsilonGreedy):
    """Lowers epsilon in a span of each episode where any mistake is fatal, such as a corridor.

    Epsilon itself follows the gin bindings of `EpsilonGreedy`.

    Args:
        quiet_from, quiet_until: The span's first step in the episode, and the first step after it.
        quiet_mistakes: Expected number of random actions in the whole span, when epsilon is 1.
    """

    def __init__(
        self,
        amago_env: _Explored,
        quiet_from: Count,
        quiet_until: Size,
        quiet_mistakes: NonNegative = 0.5,
    ) -> None:
        if quiet_until <= quiet_from:
            raise ConfigError("QuietEpsilonGreedy.quiet_until must be above quiet_from.")
        super().__init__(amago_env)
        self.quiet_from, self.quiet_until = quiet_from, quiet_until
        self._quiet_factor = min(1.0, quiet_mistakes / (quiet_until - quiet_from))

    def current_eps(self, local_step: np.ndarray) -> np.ndarray:
        steps = np.reshape(local_step, -1)
        quiet = (self.quiet_from <= steps) & (steps < self.quiet_until)
        return super().current_eps(local_step) * np.where(quiet, self._quiet_factor, 1)


@configurable("envs.exploration")
class HeldEpsilonGreedy(EpsilonGreedy):
    """Plays at random until two episodes have had different returns, and anneals as they rise.

    Epsilon follows the gin bindings of `EpsilonGreedy`, but its clock runs only while more than a
    quarter of the latest episodes beat the worst one ever: a rare reward keeps it high. Half of
    the envs hold each random action for n steps, with P(n) proportional to 1 / n², which finds
    goals that take momentum (Dabney et al., 2021).

    Args:
        longest_hold: The largest n.
        count_visits: For Discrete actions and observations that recur: take an action that has
            been tried less than sqrt(visits) / 4 times at this observation. It needs a pool's
            observations, and starts its counts afresh on a resume.
    """

    _LONGEST_EPISODE = 1000  # steps: one that goes on is judged in pieces
    _MOST_COUNTED = 200_000  # observations

    def __init__(
        self, amago_env: _Explored, longest_hold: Size = 100, count_visits: bool = False
    ) -> None:
        super().__init__(amago_env)
        self._tries: dict[int, np.ndarray] | None = {} if count_visits else None
        weights = 1 / np.arange(1, longest_hold + 1) ** 2
        self._cumulative = weights.cumsum() / weights.sum()
        self._holds = np.arange(self.batched_envs) % 2 == 0
        self._mean_hold = np.where(self._holds, 1 + (1 - self._cumulative).sum(), 1)
        self._steps_left = np.zeros(self.batched_envs, np.int64)
        self._held: np.ndarray | None = None
        self._judged = np.zeros(self.batched_envs)  # of each running return
        self._latest: deque[float] = deque(maxlen=32)
        self._worst, self._returns_differ, self._clock_runs, self._waited = np.inf, False, False, 0
        self._clock_has_run = self._just_resumed = False

    def begin_episodes(self, rows: np.ndarray) -> None:
        super().begin_episodes(rows)
        self._steps_left[rows] = 0
        self._judge(rows & (self.env.step_count > 0))
        self._judged[rows] = 0

    def _judge(self, rows: np.ndarray) -> None:
        if rows.any():
            self._latest.extend((self.env.running_returns - self._judged)[rows].tolist())
            self._judged[rows] = self.env.running_returns[rows]
            self._worst = min(self._worst, *self._latest)
            better = sum(one > self._worst for one in self._latest)
            self._returns_differ |= better > 0
            self._clock_runs = 4 * better > len(self._latest)
            self._clock_has_run |= self._clock_runs
            self._just_resumed &= len(self._latest) < min(32, self.batched_envs)

    def current_eps(self, local_step: np.ndarray) -> np.ndarray:
        self._clock_has_run |= self.global_step >= FULLY_ANNEALED
        # A resumed run's steps count as annealing only once its returns show that they were.
        steps = (self.global_step - self._waited) * (self._clock_has_run or self._just_resumed)
        trained = min(1.0, max(0, steps) / max(1, self.steps_anneal))
        eps = np.full(self.batched_envs, self.scheduled_eps(trained, local_step))
        varies = self._returns_differ or self._just_resumed
        return np.minimum(1, eps * self.global_multiplier if varies else eps)

    def add_exploration_noise(self, action: np.ndarray, local_step: np.ndarray) -> np.ndarray:
        if self._held is None:
            self._held = np.zeros_like(action)
            self._just_resumed = self.global_step > 0
        self._judge((local_step > 0) & (local_step % self._LONGEST_EPISODE == 0))
        self._waited += not self._clock_runs
        eps, draws = self.current_eps(local_step), self.rng.random((2, self.batched_envs))
        # A hold begins less often than eps, so that eps stays the share of random steps.
        begins = (self._steps_left <= 0) & (draws[0] * (eps + self._mean_hold * (1 - eps)) < eps)
        if begins.any():
            lengths = 1 + self._holds * self._cumulative.searchsorted(draws[1])
            fresh = self.env.action_codec.draw(action, self.rng)
            self._steps_left[begins], self._held[begins] = lengths[begins], fresh[begins]
        self._steps_left -= 1
        action = np.where((self._steps_left >= 0)[:, None], self._held, action)
        if self._tries is None or self.global_step >= FULLY_ANNEALED:
            return action
        return self._with_neglected(action, self._tries)

    def _with_neglected(self, action: np.ndarray, tries: dict[int, np.ndarray]) -> np.ndarray:
        if len(tries) > self._MOST_COUNTED:
            tries.clear()
        actions = int(self.env.action_space.n)
        for row, parts in enumerate(zip(*self.env.obs.values(), strict=True)):
            key = hash(b"".join(part.tobytes() for part in parts))
            if (counts := tries.get(key)) is None:
                counts = tries[key] = np.zeros(actions, np.int32)
            visits, fewest = counts.sum(), counts.min()
            if visits >= actions and 16 * int(fewest) ** 2 < visits:
                action[row] = self.rng.choice(np.flatnonzero(counts == fewest))
            counts[action[row]] += 1
        return action


def works_on_whole_batches(wrapper_type: object) -> bool:
    """Return whether one instance can explore for all envs.

    A subclass with code of its own may treat `local_step` as a scalar, so each env gets one.
    """
    if not isinstance(wrapper_type, type):
        return False
    return issubclass(wrapper_type, HeldEpsilonGreedy) or any(
        issubclass(wrapper_type, built_in)
        and not (overrides(wrapper_type, built_in) or overrides(wrapper_type, built_in, "__init__"))
        for built_in in (EpsilonGreedy, BilevelEpsilonGreedy, QuietEpsilonGreedy)
    )
