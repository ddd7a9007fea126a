"""Procgen (Cobbe et al., 2020) as AMAGO-2's meta-RL task, through EnvPool's port of it."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import gymnasium as gym
import numpy as np

from amago_like.envs.attempts import AttemptLoop, Step
from amago_like.envs.builtin import envpool_envs
from amago_like.envs.wrappers.base import AMAGOEnv
from amago_like.errors import ConfigError
from amago_like.settings import configurable
from amago_like.settings.checks import suggestion

__all__ = ["ALL_PROCGEN_GAMES", "ProcgenAMAGO", "TwoAttemptMTProcgen", "TwoShotMTProcgen"]

ALL_PROCGEN_GAMES = [
    *("bigfish", "bossfight", "caveflyer", "chaser", "climber", "coinrun", "dodgeball"),
    *("fruitbot", "heist", "jumper", "leaper", "maze", "miner", "ninja", "plunder", "starpilot"),
]
_HAVE_MEMORY_MODE = ("caveflyer", "dodgeball", "heist", "jumper", "maze", "miner")


@configurable("envs.builtin.procgen_envs")
class TwoAttemptMTProcgen(AttemptLoop):
    """Each episode draws a game and a level, and plays that level twice.

    One step between the attempts ignores its action. From the end of the first attempt, a black
    square marks the top left of the frame.

    Args:
        games: Names from `ALL_PROCGEN_GAMES`.
        distribution_mode: "memory-hard" is Procgen's memory mode where a game has one, else hard.
        reward_scales: Reward multipliers, by game.
        seed_range: The lowest and the highest level.

    Attributes:
        current_game, current_level: Of the episode under way.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}
    render_mode = "rgb_array"
    ends_with_both_flags = True

    def __init__(
        self,
        games: Sequence[str],
        distribution_mode: Literal["easy", "hard", "memory-hard"],
        reward_scales: Mapping[str, float] | None = None,
        seed_range: Sequence[int] = (0, 2000),
    ) -> None:
        super().__init__(k_episodes=2, reset_step=True)
        if isinstance(games, str) or not games:
            raise ConfigError(f"games must be a list of Procgen's games, not {games!r}.")
        self.games, self.reward_scales = list(games), dict(reward_scales or {})
        for game in [*self.games, *self.reward_scales]:
            if game not in ALL_PROCGEN_GAMES:
                hint = suggestion(game, ALL_PROCGEN_GAMES)
                raise ConfigError(f"Procgen has no game '{game}'.{hint}")
        if len(seed_range) != 2 or not 0 <= seed_range[0] <= seed_range[1] < 2**31 - 1:
            raise ConfigError(f"seed_range must be (lowest, highest) levels, not {seed_range}.")
        self.distribution_mode, self.seed_range = distribution_mode, seed_range
        self.observation_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
        self.action_space = gym.spaces.Discrete(15)
        self.begin_task()

    def begin_task(self) -> None:
        self.current_game = game = str(self.np_random.choice(self.games))
        self.current_level = int(
            self.np_random.integers(self.seed_range[0], self.seed_range[1] + 1)
        )
        mode: str = self.distribution_mode
        if mode == "memory-hard":
            mode = "memory" if game in _HAVE_MEMORY_MODE else "hard"
        self._level = envpool_envs.make(
            f"{game.title()}{mode.title()}-v0",
            start_level=self.current_level,
            num_levels=1,
            channel_first=False,
        )

    def begin_attempt(self) -> Any:
        return self._level.reset()[0]

    def step_attempt(self, action: Any) -> Step:
        frame, reward, terminated, truncated, _ = self._level.step(action)
        scale = self.reward_scales.get(self.current_game, 1)
        return frame, scale * float(reward), bool(terminated), bool(truncated), {}

    def observe(self, observation: Any) -> np.ndarray:
        self._frame = np.array(observation)
        if self.attempt:
            self._frame[1:5, 1:5] = 0
        return self._frame

    def render(self) -> Any:
        return self._frame

    def close(self) -> None:
        self._level.close()


TwoShotMTProcgen = TwoAttemptMTProcgen


@configurable("envs.builtin.procgen_envs")
class ProcgenAMAGO(AMAGOEnv):
    """Logs returns under the name of each game.

    Args:
        env: A `TwoAttemptMTProcgen`.
    """

    def __init__(self, env: TwoAttemptMTProcgen) -> None:
        super().__init__(env)

    @property  # type: ignore[misc]
    def env_name(self) -> str:
        return self.unwrapped.current_game
