"""DAgger's settings, and the env wrapper that queries the oracle for labels."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from amago_like.envs.makers import EnvMaker, build_env
from amago_like.envs.oracle import Expert, FunctionOracle, as_trajectory, ask, make_oracle
from amago_like.envs.vector.group import EnvShape
from amago_like.envs.vector.pool import require_same_spaces
from amago_like.envs.wrappers.base import ForwardingWrapper
from amago_like.envs.wrappers.levels import RESERVED_LEVELS
from amago_like.errors import ConfigError
from amago_like.hindsight import Timestep
from amago_like.settings import Count, Fraction, Positive, Size, configurable
from amago_like.trajectory import Trajectory

LABEL = "label"  # the extra that holds the oracle's action, in stored form


@configurable("methods.dagger")
@dataclass
class DAgger:
    """Dataset aggregation: which states the oracle labels, and who acts.

    Args:
        oracle_type: The expert: a function or method from an observation to an action, or a
            subclass of `Oracle`, which is built once for each env. It may be named as
            "module:name". Offline cloning needs none.
        labels: "states": the oracle labels each state that the learner visits, as in classic
            DAgger. "episodes": it replays each of the learner's levels, and its episode is stored
            if it succeeded and the learner did worse.
        efficiency: With "episodes", a success in over this many times the oracle's steps is worse.
        beta: With "states", the initial probability that a step executes the oracle's action.
        beta_half_life: Gradient updates over which `beta` halves.
        demonstrations: Successful oracle episodes per task, recorded first and never evicted.
        max_steps: Time limit for the learner and the oracle. Reaching it counts as a failure.
    """

    oracle_type: Expert | None = None
    labels: Literal["episodes", "states"] = "episodes"
    efficiency: Positive = 1.5
    beta: Fraction = 0.5
    beta_half_life: Positive = 500
    demonstrations: Count = 3
    max_steps: Size = 500


class LevelResult(NamedTuple):
    """The outcome of one level, with its labelled trajectory if it gave one."""

    task: int
    env_name: str
    won: bool | None  # whether the learner won, if it played and a win is defined
    oracle_won: bool | None  # likewise, if the oracle played the level by itself
    oracle_steps: int
    trajectory: Trajectory | None
    wanted: bool  # there is a trajectory, and the learner did not do as well by itself


@dataclass
class _Episode:
    """The episode that is being played, with the oracle's labels in stored form."""

    timesteps: list[Timestep]
    labels: list[np.ndarray] = field(default_factory=list)
    won: bool = False
    total_reward: float = 0.0

    def __len__(self) -> int:
        return len(self.timesteps) - 1

    def as_labelled_trajectory(self, env_name: str) -> Trajectory:
        trajectory = as_trajectory(self.timesteps, env_name)
        trajectory.extras[LABEL] = np.concatenate(self.labels)
        return trajectory


class OracleLabelWrapper(ForwardingWrapper):
    """Holds an env and an oracle for each task, and labels the episodes that are played in it.

    Each reset picks a task and a level, and each episode's end gives a `LevelResult`.
    """

    def __init__(self, makers: Sequence[EnvMaker], settings: DAgger) -> None:
        oracle_type = settings.oracle_type
        if oracle_type is None:
            raise ConfigError("DAgger needs an oracle. Set DAgger.oracle_type.")
        self._settings = settings
        with ExitStack() as stack:
            self._tasks = [stack.enter_context(build_env(maker)) for maker in makers]
            shapes = [EnvShape.of(env) for env in self._tasks]
            for env, shape in zip(self._tasks, shapes, strict=True):
                require_same_spaces(shapes[0], shape)
                if env.resets_itself:
                    raise ConfigError("DAgger seeds each level, so it cannot use a batched env.")
            self._oracles = [make_oracle(oracle_type, env.unwrapped) for env in self._tasks]
            self._cleanup = stack.pop_all()
        super().__init__(self._tasks[0])
        self._defines_wins = not isinstance(self._oracles[0], FunctionOracle)
        self._rng = np.random.default_rng()
        self._shares, self._beta = np.full(len(makers), 1 / len(makers)), 0.0
        self._results: list[LevelResult] = []

    def set_task_weights(self, shares: np.ndarray, beta: float) -> None:
        """Set the probability of sampling each task, and that of executing the oracle's action."""
        self._shares, self._beta = shares, beta

    def take_results(self) -> list[LevelResult]:
        taken, self._results = self._results, []
        return taken

    def demonstrate(self, task: int, seed: int) -> LevelResult:
        """Have the oracle play one level by itself."""
        self._rng = np.random.default_rng(seed)
        self._begin(task)
        return self._oracle_rollout(learner=None)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self._begin(int(self._rng.choice(len(self._tasks), p=self._shares)))
        if self._settings.labels == "states":
            self._label = self._query_oracle()
        return self._episode.timesteps[0], {}

    def _begin(self, task: int) -> None:
        self._task, self.env, self._oracle = task, self._tasks[task], self._oracles[task]
        self._level = int(self._rng.integers(RESERVED_LEVELS, 2**31))
        self._restart()

    def _restart(self) -> None:
        self._episode = _Episode([self.env.reset(seed=self._level)[0]])
        self._oracle.reset()

    def _query_oracle(self) -> np.ndarray | None:
        return ask(self._oracle, self.env, self._episode.timesteps[-1])

    def _advance(self, action: Any, label: np.ndarray | None) -> tuple[Any, ...]:
        """Step the env, record the step with its label, and apply `DAgger.max_steps`."""
        timestep, reward, terminated, truncated, info = self.env.step(action)
        episode = self._episode
        episode.timesteps.append(timestep)
        episode.total_reward += float(reward[0])
        if label is not None:
            episode.labels.append(self.env.action_codec.to_stored(label))
        if terminated[0] or truncated[0]:
            episode.won = bool(self._oracle.won(float(reward[0]), bool(terminated[0]), info))
        elif len(episode) >= self._settings.max_steps:
            truncated = np.ones(1, bool)
        return timestep, reward, terminated, truncated, info

    def step(self, action: Any) -> Any:
        if self._settings.labels == "states":
            return self._step_with_label(action)
        result = self._advance(action, None)
        _, _, terminated, truncated, _ = result
        if terminated[0] or truncated[0]:
            learner = self._episode
            self._restart()
            self._require_same_level(learner.timesteps[0])
            self._results.append(self._oracle_rollout(learner))
        return result

    def _step_with_label(self, action: Any) -> Any:
        """Take a step of classic DAgger, which executes the label with probability beta."""
        label, episode, name = self._label, self._episode, str(self.env.env_name)
        use_oracle = label is not None and self._rng.random() < self._beta
        executed = label if use_oracle else action
        timestep, reward, terminated, truncated, info = self._advance(executed, label)
        over = terminated[0] or truncated[0] or label is None
        if not over:
            self._label = self._query_oracle()
        if over or self._label is None:  # without labels, there is no use in going on
            truncated = ~terminated
            trajectory = None if label is None else episode.as_labelled_trajectory(name)
            won = episode.won if self._defines_wins else None
            wanted = trajectory is not None
            self._results.append(LevelResult(self._task, name, won, None, 0, trajectory, wanted))
        return timestep, reward, terminated, truncated, info

    def _require_same_level(self, first: Timestep) -> None:
        again = self._episode.timesteps[0]
        if not all(np.array_equal(first.obs[key], again.obs[key]) for key in first.obs):
            raise ConfigError(
                f"{self.env.env_name} began differently after the same reset(seed=...), so the "
                "oracle cannot play the learner's level. Draw the level from self.np_random, or "
                "set DAgger.labels = 'states'."
            )

    def _oracle_rollout(self, learner: _Episode | None) -> LevelResult:
        """Have the oracle play the level, and compare its episode with the learner's, if any."""
        episode, name = self._episode, str(self.env.env_name)
        while (action := self._query_oracle()) is not None:
            _, _, terminated, truncated, _ = self._advance(action, action)
            if terminated[0] or truncated[0]:
                break
        won = oracle_won = None
        if self._defines_wins:
            succeeded = oracle_won = episode.won
            if learner is not None:
                won = learner.won
        else:  # a plain function is trusted unless it gives up, and the learner must earn as much
            succeeded = action is not None
            if learner is not None and succeeded:
                won = learner.total_reward >= episode.total_reward
        trajectory = episode.as_labelled_trajectory(name) if succeeded else None
        as_good = learner and won and len(learner) <= self._settings.efficiency * len(episode)
        wanted = succeeded and not as_good
        return LevelResult(self._task, name, won, oracle_won, len(episode), trajectory, wanted)

    def close(self) -> None:
        self._cleanup.close()
