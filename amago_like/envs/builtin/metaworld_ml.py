"""Meta-World's meta-learning benchmarks: several attempts at a robot task with a hidden goal."""

import functools
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from amago_like.envs.attempts import AttemptLoop, Step
from amago_like.envs.wrappers.base import AMAGOEnv
from amago_like.errors import ConfigError, import_extra
from amago_like.settings import Count, Size, configurable
from amago_like.settings.checks import suggestion

__all__ = ["KEpisodeMetaworld", "Metaworld"]

_LONGEST_ATTEMPT = 500


@functools.cache
def _benchmark(name: str, seed: int) -> Any:
    """Build a benchmark once in a process, since that simulates 50 resets of each of its tasks."""
    metaworld = import_extra("metaworld", "metaworld")
    if name.lower() in ("ml10", "ml45"):
        return getattr(metaworld, name.upper())(seed=seed)
    # Meta-World 3 renamed its tasks, and older scripts still ask for "reach-v2".
    task = name.replace("-v2", "-v3")
    if task not in metaworld.ML1.ENV_NAMES:
        hint = suggestion(task, ["ml10", "ml45", *metaworld.ML1.ENV_NAMES])
        raise ConfigError(
            f"benchmark_name is '{name}', but must be 'ml10', 'ml45' or a task's name.{hint}"
        )
    return metaworld.ML1(task, seed=seed)


@configurable("envs.builtin.metaworld_ml")
class KEpisodeMetaworld(AttemptLoop):
    """Samples a task and then one of its parametric variants, for `k_episodes` attempts.

    The observation is Meta-World's, and then 1 on an attempt's first observation.

    Args:
        benchmark: A Meta-World benchmark object, such as `metaworld.ML10()`.
        split: The meta-training or the meta-test tasks.
        k_episodes: Attempts at each variant in one meta-episode.
        max_episode_length: Time limit of one attempt, at most 500 steps.
    """

    ends_with_both_flags = True
    robot: Any = None

    def __init__(
        self,
        benchmark: Any,
        split: Literal["train", "test"],
        k_episodes: Size,
        max_episode_length: Size = _LONGEST_ATTEMPT,
    ) -> None:
        if max_episode_length > _LONGEST_ATTEMPT:
            raise ConfigError(
                f"max_episode_length is {max_episode_length}; Meta-World allows {_LONGEST_ATTEMPT}."
            )
        super().__init__(k_episodes, max_episode_length)
        self._families = getattr(benchmark, f"{split}_classes", None) or {}
        if not self._families:
            raise ConfigError(f"{benchmark!r} is no Meta-World benchmark with a {split} split.")
        self._variants = getattr(benchmark, f"{split}_tasks")
        self.task_name = ""
        observation, _ = self.reset()
        self.observation_space = spaces.Box(-np.inf, np.inf, observation.shape, np.float32)
        self.action_space = self.robot.action_space

    def begin_task(self) -> None:
        name = list(self._families)[self.np_random.integers(len(self._families))]
        if name != self.task_name:
            # One simulator at a time: keeping all 45 would multiply each actor's memory.
            self.close()
            self.task_name, self.robot = name, self._families[name]()
        variants = [task for task in self._variants if task.env_name == name]
        self.robot.set_task(variants[self.np_random.integers(len(variants))])
        self._successes = 0

    def begin_attempt(self) -> np.ndarray:
        return self.robot.reset()[0]

    def step_attempt(self, action: Any) -> Step:
        return self.robot.step(action)

    def attempt_metrics(self) -> dict[str, float]:
        self._successes += bool(self.attempt_success)
        metrics: dict[str, float] = {f"Trial {self.attempt} Success": bool(self.attempt_success)}
        if self.attempt + 1 == self.k_episodes:
            metrics["Total Successes"] = self._successes
        return metrics

    def observe(self, observation: np.ndarray) -> np.ndarray:
        return np.append(observation, self.attempt_steps == 0).astype(np.float32)

    def close(self) -> None:
        if self.robot is not None:
            self.robot.close()


@configurable("envs.builtin.metaworld_ml")
class Metaworld(AMAGOEnv):
    """`KEpisodeMetaworld` by name, with returns logged separately for each task.

    Args:
        benchmark_name: "ml10", "ml45", or one task such as "reach-v3" for ML1.
        split: The meta-training or the meta-test tasks.
        k_episodes: Attempts at each variant in one meta-episode.
        benchmark_seed: Seeds the variants, so that all actors share one train and test set.
    """

    def __init__(
        self,
        benchmark_name: str,
        split: Literal["train", "test"],
        k_episodes: Size,
        benchmark_seed: Count = 0,
    ) -> None:
        benchmark = _benchmark(benchmark_name, benchmark_seed)
        super().__init__(KEpisodeMetaworld(benchmark, split, k_episodes))

    @property  # type: ignore[misc]
    def env_name(self) -> str:
        return self.unwrapped.task_name
