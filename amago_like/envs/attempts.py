"""Meta-episodes, as in RL²: several attempts at one task, with memory kept across them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from amago_like.envs.makers import make_by_id
from amago_like.envs.wrappers.logged import as_info
from amago_like.errors import ConfigError
from amago_like.settings import Size, configurable
from amago_like.system.seeding import borrowed_globals

__all__ = ["AttemptLoop", "KAttempts"]

Step = tuple[Any, float, bool, bool, dict]


class AttemptLoop(gym.Env, ABC):
    """An env whose episode is `k_episodes` attempts. Subclasses say what a task is.

    Args:
        k_episodes: Attempts at each task in one meta-episode.
        max_episode_steps: Time limit of one attempt, on top of any that the task has.
        reset_step: Show an attempt's last observation, then reset in a step that ignores its action
            and has no reward. Otherwise the next attempt starts at once.

    Attributes:
        attempt: How many attempts have ended.
        attempt_steps, attempt_return, attempt_success: These describe the attempt under way.
            Success is None until `succeeded` returns a bool.
    """

    # Whether the episode's last step sets `truncated` beside `terminated`.
    ends_with_both_flags = False

    attempt_success: bool | None
    _between_attempts: bool

    def __init__(
        self, k_episodes: int, max_episode_steps: int | None = None, reset_step: bool = False
    ) -> None:
        self.k_episodes = k_episodes
        self.max_episode_steps = max_episode_steps
        self.reset_step = reset_step
        self.attempt = 0
        self.reset_info: dict[str, Any] = {}  # goes with an attempt's first observation
        self._clear_attempt()

    @abstractmethod
    def begin_task(self) -> None:
        """Draw what stays the same for all attempts."""

    @abstractmethod
    def begin_attempt(self) -> Any:
        """Return to the task's start, and give the input of `observe`."""

    @abstractmethod
    def step_attempt(self, action: Any) -> Step:
        """Step as Gymnasium does, except that either flag ends only the attempt."""

    @abstractmethod
    def observe(self, observation: Any) -> Any:
        """Return what the agent sees. `attempt_steps` is 0 on an attempt's first observation."""

    def succeeded(self, reward: float, info: dict) -> bool | None:
        """Return whether this step solved the task, or None if that is unknown."""
        verdict = info.get("success", info.get("is_success"))
        return None if verdict is None else bool(verdict)

    def attempt_metrics(self) -> dict[str, float]:
        """Return what to log as an attempt ends, before `attempt` counts it."""
        metrics = {f"Attempt {self.attempt} Return": self.attempt_return}
        if self.attempt_success is not None:
            metrics[f"Attempt {self.attempt} Success"] = self.attempt_success
        return metrics

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        self._reseed(seed)
        self.attempt = 0
        self.reset_options = options
        self.begin_task()
        return self._first_observation(), dict(self.reset_info)

    def step(self, action: Any) -> Step:
        if self._between_attempts:
            return self._first_observation(), 0.0, False, False, dict(self.reset_info)
        observation, reward, terminated, truncated, info = self.step_attempt(action)
        reward = float(reward)
        self.attempt_steps += 1
        self.attempt_return += reward
        if (verdict := self.succeeded(reward, info)) is not None:
            self.attempt_success = self.attempt_success or verdict
        if not (terminated or truncated or self.attempt_steps == self.max_episode_steps):
            return self.observe(observation), reward, False, False, info

        info = {**info, **as_info(self.attempt_metrics())}
        self.attempt += 1
        if self.attempt >= self.k_episodes:
            return self.observe(observation), reward, True, self.ends_with_both_flags, info
        if self.reset_step:
            self._between_attempts = True
            return self.observe(observation), reward, False, False, info
        return self._first_observation(), reward, False, False, info | self.reset_info

    def _reseed(self, seed: int | None) -> None:
        gym.Env.reset(self, seed=seed)

    def _clear_attempt(self) -> None:
        self.attempt_steps, self.attempt_return = 0, 0.0
        self.attempt_success = None
        self._between_attempts = False

    def _first_observation(self) -> Any:
        self._clear_attempt()
        return self.observe(self.begin_attempt())


@configurable("envs.attempts")
class KAttempts(AttemptLoop, gym.Wrapper):
    """Makes any env a meta-RL task: `k_episodes` attempts at whatever its `reset` draws.

    Every attempt resets the env with the same seed, which also seeds the global generators.
    The observation gains the key "attempt": (1 on an attempt's first observation, the share of
    attempts that have ended). One that is not a dictionary moves under the key "observation".

    Args:
        env: A Gymnasium env, or an id.
        success: Predicate on each step's (reward, info); one True makes the attempt a success.
            The default reads `info["success"]` or `info["is_success"]`.
        repeat_noise: Replay the env's stochastic transitions too, not only its initial state.
    """

    def __init__(
        self,
        env: gym.Env | str,
        k_episodes: Size = 2,
        max_episode_steps: Size | None = None,
        reset_step: bool = False,
        success: Callable[[float, dict], bool] | None = None,
        repeat_noise: bool = False,
    ) -> None:
        env = make_by_id(env) if isinstance(env, str) else env
        if not isinstance(env, gym.Env) or hasattr(env, "observation_codec"):
            raise ConfigError(
                f"KAttempts takes one plain Gymnasium env or an id, not {env!r}. "
                "Vector envs and AMAGOEnv go around it."
            )
        gym.Wrapper.__init__(self, env)
        AttemptLoop.__init__(self, k_episodes, max_episode_steps, reset_step)
        self._success, self._repeat_noise = success, repeat_noise
        # A wrapper's `np_random` is the inner env's, which every attempt rewinds.
        self._rng = np.random.default_rng()

        inner = env.observation_space
        self._has_keys = isinstance(inner, spaces.Dict)
        parts = dict(inner.items()) if isinstance(inner, spaces.Dict) else {"observation": inner}
        if "attempt" in parts:
            raise ConfigError("KAttempts adds the observation key 'attempt'; the env has one.")
        self.observation_space = spaces.Dict({**parts, "attempt": spaces.Box(0, 1, (2,))})

    def _reseed(self, seed: int | None) -> None:
        if seed is not None:
            self._rng = np.random.default_rng(seed)

    def begin_task(self) -> None:
        self.task_seed = int(self._rng.integers(2**31))

    def begin_attempt(self) -> Any:
        with borrowed_globals(self.task_seed):
            observation, self.reset_info = self.env.reset(
                seed=self.task_seed, options=self.reset_options
            )
        if not self._repeat_noise:
            # Otherwise an agent could learn a bandit's next payouts by heart.
            self.env.np_random = np.random.default_rng(self._rng.integers(2**63))
        return observation

    def step_attempt(self, action: Any) -> Any:
        return self.env.step(action)

    def succeeded(self, reward: float, info: dict) -> bool | None:
        if self._success is None:
            return super().succeeded(reward, info)
        return bool(self._success(reward, info))

    def observe(self, observation: Any) -> dict[str, Any]:
        progress = np.array([self.attempt_steps == 0, self.attempt / self.k_episodes], np.float32)
        parts = observation if self._has_keys else {"observation": observation}
        return {**parts, "attempt": progress}
