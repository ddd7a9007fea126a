"""XLand-MiniGrid (Nikulin et al., 2024) as one batched env of meta-episodes."""

import os
import zipfile
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from amago_like.envs.builtin.gymnax_envs import import_jax
from amago_like.envs.wrappers.logged import as_info
from amago_like.errors import ConfigError, FormatError, import_extra
from amago_like.settings import Count, Fraction, Size, configurable
from amago_like.settings.checks import suggestion

__all__ = ["XLandMinigridVectorizedGym"]

_HIGHEST_ID = 14
_RULESET_ARRAYS = ("goals", "rules", "init_tiles", "num_rules")


@configurable("envs.builtin.xland_minigrid")
class XLandMinigridVectorizedGym(VectorEnv):
    """Each slot keeps a rule set for `k_episodes` attempts. Use `env_mode = "already_vectorized"`.

    A step that ignores its action follows each attempt. After the last, that step sets both flags
    and starts on another rule set. The spaces are those of one slot.

    Args:
        parallel_envs: Slots that are stepped together under `jax.vmap`.
        k_episodes: Attempts at each rule set.
        rooms, grid_size: Choose `XLand-MiniGrid-R<rooms>-<grid_size>x<grid_size>`.
        ruleset_benchmark: One of XLand's names, which it downloads; an `xminigrid` `Benchmark`; or
            an npz file of such a one's four arrays.
        train_test_split: Which part of the rule sets to draw from.
        train_test_split_key: Seed of the shuffle before the split.
        train_test_split_pct: Fraction of the rule sets in the training part.
        k_shots: The earlier name of `k_episodes`.

    Attributes:
        suggested_max_seq_len: The most steps of a meta-episode.
    """

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(
        self,
        parallel_envs: Size,
        k_episodes: Size = 25,
        rooms: Size = 4,
        grid_size: Size = 13,
        ruleset_benchmark: Any = "small-1m",
        train_test_split: Literal["train", "test"] = "train",
        train_test_split_key: Count = 0,
        train_test_split_pct: Fraction = 0.8,
        k_shots: Size | None = None,
    ) -> None:
        self._jax = jax = import_jax("xland")
        xminigrid = import_extra("xminigrid", "xland")
        name = f"XLand-MiniGrid-R{rooms}-{grid_size}x{grid_size}"
        if name not in (known := xminigrid.registered_environments()):
            raise ConfigError(f"There is no {name}.{suggestion(name, known)}")
        self._env, self._params = xminigrid.make(name)
        everything = _load(ruleset_benchmark).shuffle(jax.random.key(train_test_split_key))
        training, test = everything.split(train_test_split_pct)
        self.rulesets = test if train_test_split == "test" else training
        if not self.rulesets.num_rulesets():
            raise ConfigError(f"The '{train_test_split}' part of the rule sets is empty.")

        self.num_envs = self.parallel_envs = parallel_envs
        self.k_episodes = self.k_shots = k_shots or k_episodes
        self.rooms, self.grid_size, self.ruleset_benchmark = rooms, grid_size, ruleset_benchmark
        self.max_steps_per_episode = self._params.max_steps
        self.suggested_max_seq_len = (self.max_steps_per_episode + 1) * self.k_episodes
        view, goal = self._env.observation_shape(self._params), self.rulesets.goals.shape[1:]
        self.observation_space = self.single_observation_space = spaces.Dict(
            grid=spaces.Box(0, _HIGHEST_ID, view, np.uint8),
            direction_done=spaces.Box(0, 1, (5,), np.uint8),
            goal=spaces.Box(0, _HIGHEST_ID, goal, np.uint8),
        )
        actions = spaces.Discrete(self._env.num_actions(self._params))
        self.action_space = self.single_action_space = actions
        self._start = jax.jit(jax.vmap(self._start_one, (None, 0, 0)))
        self._step = jax.jit(jax.vmap(self._step_one, (None, 0, 0, 0, 0)))

    def _start_one(self, rulesets: Any, task: Any, seed: Any) -> Any:
        params = self._params.replace(ruleset=rulesets.get_ruleset(task))
        return self._env.reset(params, self._jax.random.key(seed))

    def _step_one(self, rulesets: Any, task: Any, seed: Any, now: Any, action: Any) -> Any:
        jax, stepped = self._jax, self._env.step(self._params, now, action)
        fresh = self._start_one(rulesets, task, seed)
        return jax.tree.map(lambda a, b: jax.numpy.where(now.last(), a, b), fresh, stepped)

    def _draw(self, below: int) -> np.ndarray:
        return self.np_random.integers(below, size=self.num_envs, dtype=np.int32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.tasks = self._draw(self.rulesets.num_rulesets())
        self._attempts, self._returns = np.zeros(self.num_envs, int), np.zeros(self.num_envs)
        self._now = self._start(self.rulesets, self.tasks, self._draw(2**31))
        return self._observe(), {}

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict]:
        before, resets = self._seen, self._seen["direction_done"][:, -1] == 1
        logged = {
            f"Ep {attempt} Return": self._returns[resets & (self._attempts == attempt)].tolist()
            for attempt in np.unique(self._attempts[resets])
        }
        self._attempts += resets
        over = self._attempts == self.k_episodes
        self._attempts[over], self._returns[resets] = 0, 0
        self.tasks = np.where(over, self._draw(self.rulesets.num_rulesets()), self.tasks)
        chosen = np.asarray(actions, np.int32).reshape(self.num_envs)
        self._now = self._step(self.rulesets, self.tasks, self._draw(2**31), self._now, chosen)
        rewards = np.array(self._now.reward)
        self._returns += rewards
        info = as_info(logged)
        if over.any():
            info["final_obs"] = [
                {key: rows[slot] for key, rows in before.items()} if ended else None
                for slot, ended in enumerate(over)
            ]
        return self._observe(), rewards, over, over.copy(), info

    def _observe(self) -> dict[str, np.ndarray]:
        now = self._now
        direction = np.eye(4, dtype=np.uint8)[np.asarray(now.state.agent.direction)]
        self._seen = {
            "grid": np.array(now.observation, np.uint8),
            "direction_done": np.column_stack([direction, np.array(now.last(), np.uint8)]),
            "goal": np.array(now.state.goal_encoding, np.uint8),
        }
        return self._seen


def _load(source: Any) -> Any:
    benchmarks = import_extra("xminigrid.benchmarks", "xland")
    if isinstance(source, benchmarks.Benchmark):
        return source
    if source in (names := benchmarks.registered_benchmarks()):
        try:
            return benchmarks.load_benchmark(source)
        except (EOFError, OSError) as error:
            raise ConfigError(
                f"XLand cannot download or read '{source}', in {benchmarks.DATA_PATH}: {error}"
            ) from error
    if not (isinstance(source, str | os.PathLike) and os.path.isfile(source)):
        raise ConfigError(f"ruleset_benchmark must be an npz file or one of {names}: {source!r}.")
    as_array = import_jax("xland").numpy.asarray
    try:
        with np.load(source, allow_pickle=False) as file:
            return benchmarks.Benchmark(**{name: as_array(file[name]) for name in _RULESET_ARRAYS})
    except (EOFError, KeyError, OSError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise FormatError(f"{source} is no npz file of {_RULESET_ARRAYS}: {error}") from error
