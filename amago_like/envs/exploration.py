"""Exploration noise on the policy's actions, in training envs."""

from abc import ABC, abstractmethod
from types import SimpleNamespace
from typing import Any

import numpy as np

from amago_like.envs.wrappers.base import ForwardingWrapper
from amago_like.errors import ConfigError
from amago_like.registry import register_exploration
from amago_like.settings import Count, CountOrInf, NonNegative, Size, SizeOrInf, configurable

__all__ = ["BilevelEpsilonGreedy", "EpsilonGreedy", "ExplorationWrapper", "QuietEpsilonGreedy"]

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
            noisy = np.asarray(noisy, np.int64).reshape(actions.shape)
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


def works_on_whole_batches(wrapper_type: object) -> bool:
    """Subclasses may treat `local_step` as a scalar, so they get an instance per env."""
    return wrapper_type in (EpsilonGreedy, BilevelEpsilonGreedy, QuietEpsilonGreedy)
