"""POPGym's memory games, one at a time or 27 behind one pair of spaces."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from amago_like.envs.attempts import AttemptLoop, Step
from amago_like.envs.makers import make_by_id
from amago_like.envs.wrappers.base import AMAGOEnv
from amago_like.errors import import_extra
from amago_like.settings import Count, configurable

__all__ = [
    "MULTI_DOMAIN_GAMES",
    "MultiDomainPOPGym",
    "MultiDomainPOPGymAMAGO",
    "POPGym",
    "POPGymAMAGO",
]

_STEPS_PER_UNIT = 1000
_PADDED_SIZE = 26

_IN_ALL_LEVELS = (
    "Autoencode",
    "CountRecall",
    "HigherLower",
    "NoisyPositionOnlyCartPole",
    "PositionOnlyCartPole",
    "RepeatFirst",
    "RepeatPrevious",
    "VelocityOnlyCartpole",
)
MULTI_DOMAIN_GAMES = (
    *(game + level for game in _IN_ALL_LEVELS for level in ("Easy", "Medium", "Hard")),
    "MineSweeperEasy",
    "MultiarmedBanditEasy",
    "MultiarmedBanditMedium",
)


@configurable("envs.builtin.popgym_envs")
class POPGym(gym.Wrapper):
    """A game with one flat observation that ends in steps/1000, and no MultiDiscrete actions.

    Args:
        env_name: Gymnasium id, such as "popgym-AutoencodeEasy-v0".
        truncated_is_done: Treat truncation as termination, so that values do not bootstrap there.
    """

    def __init__(self, env_name: str, truncated_is_done: bool = True) -> None:
        import_extra("popgym", "envs")
        super().__init__(make_by_id(env_name))
        self.truncated_is_done = truncated_is_done
        self._game_space: Any = self.env.observation_space
        flat: Any = spaces.flatten_space(self._game_space)
        low, high = np.append(flat.low, 0), np.append(flat.high, np.inf)
        self.observation_space = spaces.Box(low.astype(np.float32), high.astype(np.float32))
        self._size = len(low)
        self._moves = None
        if isinstance(actions := self.env.action_space, spaces.MultiDiscrete):
            self._moves = np.array(list(np.ndindex(*actions.nvec)))
            self.action_space = spaces.Discrete(len(self._moves))
        self._steps = 0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._steps = 0
        return self._observe(observation), info

    def step(self, action: Any) -> Step:
        move = action if self._moves is None else self._moves[action]
        observation, reward, terminated, truncated, info = self.env.step(move)
        self._steps += 1
        terminated = bool(terminated or (truncated and self.truncated_is_done))
        return self._observe(observation), float(reward), terminated, bool(truncated), info

    def _observe(self, observation: Any) -> np.ndarray:
        flat: Any = np.zeros(self._size, np.float32)
        if isinstance(self._game_space, spaces.Discrete):
            flat[observation] = 1
        else:
            flat[:-1] = spaces.flatten(self._game_space, observation)
        flat[-1] = self._steps / _STEPS_PER_UNIT
        return flat


@configurable("envs.builtin.popgym_envs")
class POPGymAMAGO(AMAGOEnv):
    """`POPGym`, with its id as the env name.

    Args:
        env_name: Gymnasium id, such as "popgym-AutoencodeEasy-v0".
        truncated_is_done: Treat truncation as termination, so that values do not bootstrap there.
    """

    def __init__(self, env_name: str, truncated_is_done: bool = True) -> None:
        super().__init__(POPGym(env_name, truncated_is_done), env_name=env_name)


@configurable("envs.builtin.popgym_envs")
class MultiDomainPOPGym(AttemptLoop):
    """Meta-RL over 27 games. The agent is not told which one it is playing.

    The observation is the game's, padded to 26 values, then steps/1000, episodes played over
    warm-up episodes, whether the last action exists in this game, and its true reward. An
    action that the game lacks is replaced at random. There are 26, so CountRecall's 27th, the
    count 26, cannot be played.

    Args:
        warmup_episodes: Unrewarded exploration episodes before the one that is scored.
    """

    def __init__(self, warmup_episodes: Count = 1) -> None:
        super().__init__(warmup_episodes + 1)
        self.warmup_episodes = warmup_episodes
        self.action_space = spaces.Discrete(_PADDED_SIZE)
        self.observation_space = spaces.Box(-np.inf, np.inf, (_PADDED_SIZE + 4,), np.float32)
        self._games: dict[str, Any] = {}
        self.reset()

    def begin_task(self) -> None:
        name = MULTI_DOMAIN_GAMES[self.np_random.integers(len(MULTI_DOMAIN_GAMES))]
        if name not in self._games:
            self._games[name] = POPGym(f"popgym-{name}-v0")
        self.current_game, self._game = name, self._games[name]
        self._was_valid, self._true_reward = True, 0.0

    def begin_attempt(self) -> np.ndarray:
        return self._game.reset(seed=int(self.np_random.integers(2**31)))[0]

    def step_attempt(self, action: Any) -> Step:
        choices = self._game.action_space.n
        self._was_valid = action < choices
        if not self._was_valid:
            action = int(self.np_random.integers(choices))
        observation, self._true_reward, terminated, truncated, _ = self._game.step(action)
        reward = self._true_reward if self.attempt >= self.warmup_episodes else 0.0
        return observation, reward, terminated, truncated, {}

    def attempt_metrics(self) -> dict[str, float]:
        return {}

    def observe(self, observation: np.ndarray) -> np.ndarray:
        padded = np.zeros(_PADDED_SIZE + 4, np.float32)
        padded[: len(observation) - 1] = observation[:-1]
        played = self.attempt / max(self.warmup_episodes, 1)
        padded[_PADDED_SIZE:] = observation[-1], played, self._was_valid, self._true_reward
        return padded

    def close(self) -> None:
        for game in self._games.values():
            game.close()


@configurable("envs.builtin.popgym_envs")
class MultiDomainPOPGymAMAGO(AMAGOEnv):
    """`MultiDomainPOPGym`, with returns logged separately for each game.

    Args:
        warmup_episodes: Unrewarded exploration episodes before the one that is scored.
    """

    def __init__(self, warmup_episodes: Count = 1) -> None:
        super().__init__(MultiDomainPOPGym(warmup_episodes))

    @property  # type: ignore[misc]
    def env_name(self) -> str:
        return f"MultiDomainPOPGym-{self.unwrapped.current_game}"
