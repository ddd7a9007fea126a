"""Exploration noise on the policy's actions, in training envs."""

from abc import ABC, abstractmethod
from collections import deque
from types import SimpleNamespace
from typing import Any

import numpy as np

from amago_like.envs.wrappers.base import ForwardingWrapper
from amago_like.errors import ConfigError
from amago_like.loading.goals import DESIRED
from amago_like.registry import register_exploration
from amago_like.settings import (
    Count,
    CountOrInf,
    Fraction,
    NonNegative,
    Size,
    SizeOrInf,
    configurable,
)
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
        explorer_action: What the agent's `Explorer` would do at this step, in stored form.
    """

    explorer_action: np.ndarray | None = None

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
    """εz-greedy exploration (Dabney et al., 2021), in which an `Explorer` takes turns too.

    Epsilon follows the gin bindings of `EpsilonGreedy`. Half of the envs hold each random action
    for n steps, with P(n) proportional to 1 / n², which finds goals that take momentum. An agent
    with an explorer holds them for at most 10 steps while an eighth of the steps pay.

    In the explorer's envs, it and the policy hand over to each other at random, every 2 to 256
    steps on average (Pislar et al., 2022). So it starts from where the policy gets to, and the
    policy learns what to do with what it has found.

    Args:
        longest_hold: The largest n.
        explorer_share: The share of envs in which the agent's explorer plays, if it has one. It
            falls to a hundredth of this as a quarter of the steps come to pay a positive reward.
        rare_reward_share: That share while none of the latest episodes beats the worst
            ever. It falls as more do, and has no effect once half of them do, or in an env with
            a `desired_goal`.
        explorer_eps: The mean epsilon during its turns is at least this.
    """

    _JUDGED_EPISODES, _JUDGED_STEPS = 32, 100
    _DENSE_SHARE = 0.25  # of steps that pay, from which rewards lead the way by themselves
    _LONGEST_DENSE_HOLD = 10  # steps: enough for a stride, and too few to wreck a good episode
    _LONGEST_ROLE = 1000  # steps, since an episode may never end
    _SHORTEST_TURN, _LONGEST_TURN = 2, 256

    def __init__(
        self,
        amago_env: _Explored,
        longest_hold: Size = 100,
        explorer_share: Fraction = 0.25,
        rare_reward_share: Fraction = 1.0,
        explorer_eps: Fraction = 0.1,
    ) -> None:
        super().__init__(amago_env)
        self.explorer_share, self.rare_reward_share = explorer_share, rare_reward_share
        self.explorer_eps = explorer_eps
        self._cumulative_weights = np.cumsum(1 / np.arange(1, longest_hold + 1) ** 2)
        self._holds = np.arange(self.batched_envs) % 2 == 0
        self._steps_left = np.zeros(self.batched_envs, np.int64)
        self._held: np.ndarray | None = None
        self._explores = np.zeros(self.batched_envs, bool)  # in this episode
        self._explorers_turn = np.zeros(self.batched_envs, bool)
        self._mean_turn = np.ones(self.batched_envs)
        self._latest_returns: deque[float] = deque(maxlen=self._JUDGED_EPISODES)
        self._worst_return = np.inf
        self._has_goals = DESIRED in getattr(self.env.observation_space, "spaces", ())
        self._returns_so_far = np.zeros(self.batched_envs)
        self._paying_share = 0.0  # of recent steps

    def begin_episodes(self, rows: np.ndarray) -> None:
        super().begin_episodes(rows)
        self._steps_left[rows] = 0
        ended = rows & (self.env.step_count > 0)
        if ended.any():
            self._latest_returns.extend(self.env.running_returns[ended].tolist())
            self._worst_return = min(self._worst_return, *self._latest_returns)
        self._assign_roles(rows)

    def _assign_roles(self, rows: np.ndarray) -> None:
        """Decide in which of the marked envs the explorer plays, and how long its turns are."""
        place, first_turn, turn_length = self.rng.random((3, np.count_nonzero(rows)))
        # The first envs always explore. Chance decides only for the one at the boundary.
        place += np.flatnonzero(rows)
        self._explores[rows] = place < self.current_share() * self.batched_envs
        self._explorers_turn[rows] = first_turn < 2 / 3
        ratio = self._LONGEST_TURN / self._SHORTEST_TURN
        self._mean_turn[rows] = self._SHORTEST_TURN * ratio**turn_length

    def current_share(self) -> float:
        """Return the share of envs that the explorer gets as episodes begin."""
        # Where rewards lead the way, the explorer's detours would only distort the values' scale.
        usual = self.explorer_share * max(0.01, 1 - self._paying_share / self._DENSE_SHARE)
        # With goals, relabeling makes a reward of whatever the policy itself achieves.
        if not self._latest_returns or self._has_goals:
            return usual
        better = float(np.mean(np.array(self._latest_returns) > self._worst_return))
        return max(usual, self.rare_reward_share * (1 - 2 * better))

    def _note_rewards(self, local_step: np.ndarray) -> None:
        """Follow the share of steps that pay. A reward that ends an episode is not counted."""
        paid = (self.env.running_returns > self._returns_so_far) & (local_step > 0)
        self._paying_share += (paid.mean() - self._paying_share) / self._JUDGED_STEPS
        self._returns_so_far[:] = self.env.running_returns

    def add_exploration_noise(self, action: np.ndarray, local_step: np.ndarray) -> np.ndarray:
        eps = self.current_eps(local_step)
        if self.explorer_action is not None and self.global_step < FULLY_ANNEALED:
            self._note_rewards(local_step)
            overdue = (local_step > 0) & (local_step % self._LONGEST_ROLE == 0)
            if overdue.any():
                self._assign_roles(overdue)
            explores = self._explores & self._explorers_turn
            self._explorers_turn ^= self.rng.random(self.batched_envs) * self._mean_turn < 1
            novel = self.env.action_codec.from_stored(self.explorer_action)
            action = np.where(explores[:, None], novel, action)
            # The multiplier averages a half.
            eps = np.maximum(eps, 2 * self.explorer_eps * self.global_multiplier * explores)
        return self._with_held_actions(action, np.minimum(eps, 1))

    def _with_held_actions(self, action: np.ndarray, eps: np.ndarray) -> np.ndarray:
        if self._held is None:
            self._held = np.zeros_like(action)
        draws = self.rng.random((2, self.batched_envs))
        weights = self._cumulative_weights
        if self.explorer_action is not None and self._paying_share > self._DENSE_SHARE / 2:
            weights = weights[: self._LONGEST_DENSE_HOLD]
        cumulative = weights / weights[-1]
        mean_hold = 1 + self._holds * (1 - cumulative).sum()
        # A hold begins less often than eps, so that eps stays the share of random steps.
        begins = (self._steps_left <= 0) & (draws[0] * (eps + mean_hold * (1 - eps)) < eps)
        if begins.any():
            lengths = 1 + self._holds * cumulative.searchsorted(draws[1])
            fresh = self.env.action_codec.draw(action, self.rng)
            self._steps_left[begins], self._held[begins] = lengths[begins], fresh[begins]
        self._steps_left -= 1
        return np.where((self._steps_left >= 0)[:, None], self._held, action)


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
