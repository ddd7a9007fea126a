"""Atari games from the Arcade Learning Environment, all with the same spaces."""

from collections.abc import Sequence
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from amago_like.envs.attempts import Step
from amago_like.envs.builtin.drawing import resize
from amago_like.envs.makers import make_by_id
from amago_like.envs.wrappers.base import AMAGOEnv
from amago_like.errors import ConfigError, import_extra
from amago_like.settings import Fraction, Size, configurable
from amago_like.settings.checks import suggestion

__all__ = ["ALE", "AtariAMAGOWrapper", "AtariGame"]

_FULL_ACTION_SET = 18


def _env_id(game: str, version: str = "v5") -> str:
    import_extra("ale_py", "envs")
    env_id = f"ALE/{game}-{version}"
    if env_id not in gym.registry:
        raise ConfigError(f"There is no game '{env_id}'.{suggestion(env_id, gym.registry)}")
    return env_id


@configurable("envs.builtin.ale_retro")
class AtariGame(gym.Env):
    """One game, as single uint8 frames. Memory takes the place of frame stacking.

    Args:
        game: ROM name, such as "Pong".
        resolution: (height, width) of the observation, in pixels.
        grayscale: One channel, max-pooled over the last two emulator frames, instead of RGB.
        time_limit: Emulator frames after which the episode is truncated.
        frame_skip: Emulator frames per env step, for which the action is repeated.
        channels_last: Observe (height, width, channels) instead of (channels, height, width).
        action_space: The full set of 18 actions; the bits up, down, left, right and fire, of which
            opposites cancel; or the continuous ALE's radius, angle and fire.
        sticky_action_prob: Probability that an emulator frame repeats the previous frame's action.
        terminal_on_life_loss: End the episode at the first lost life. The game then starts over.
        version: Suffix of the Gymnasium id "ALE/<game>-<version>".
        continuous_action_threshold: Value from which a continuous action moves the stick or fires.
        clip_rewards: Clip each env step's reward to [-1, 1].
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}
    render_mode = "rgb_array"
    _console: Any

    def __init__(
        self,
        game: str,
        resolution: Sequence[Size] = (84, 84),
        grayscale: bool = False,
        time_limit: Size = 108_000,
        frame_skip: Size = 4,
        channels_last: bool = False,
        action_space: Literal["discrete", "multibinary", "continuous"] = "discrete",
        sticky_action_prob: Fraction = 0.25,
        terminal_on_life_loss: bool = False,
        version: str = "v5",
        continuous_action_threshold: Fraction = 0.5,
        clip_rewards: bool = False,
    ) -> None:
        if len(resolution) != 2:
            raise ConfigError(f"AtariGame.resolution is {resolution}, but must be (height, width).")
        self._console = make_by_id(
            _env_id(game, version),
            obs_type="ram",  # the cheapest; the screen is read only for frames that are shown
            frameskip=1,
            repeat_action_probability=float(sticky_action_prob),
            max_num_frames_per_episode=time_limit,
            continuous=action_space == "continuous",
            continuous_action_threshold=continuous_action_threshold,
        ).unwrapped
        self.ale = self._console.ale
        self._joystick = import_extra("ale_py", "envs").Action
        self.rom_name, self.resolution, self.frame_skip = game, resolution, frame_skip
        self.grayscale, self.channels_last = grayscale, channels_last
        self.terminal_on_life_loss, self.clip_rewards = terminal_on_life_loss, clip_rewards
        self._action_form = action_space
        self.action_space = {
            "discrete": spaces.Discrete(_FULL_ACTION_SET),
            "multibinary": spaces.MultiBinary(5),
            "continuous": self._console.action_space,
        }[action_space]
        channels = 1 if grayscale else 3
        shape = (*resolution, channels) if channels_last else (channels, *resolution)
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._console.reset(seed=seed)
        return self._observe(None), {}

    def step(self, action: Any) -> Step:
        ale, reward, earlier = self.ale, 0.0, None
        position = None if self._action_form == "continuous" else self._position(action)
        for frame in range(self.frame_skip):
            if self.grayscale and 0 < frame == self.frame_skip - 1:
                earlier = ale.getScreenGrayscale()
            lives = ale.lives()
            if position is None:
                reward += self._console.step(np.asarray(action, np.float32))[1]
            else:
                reward += ale.act(position)
            lost_life = self.terminal_on_life_loss and ale.lives() < lives
            terminated = bool(lost_life or ale.game_over(with_truncation=False))
            truncated = ale.game_truncated()
            if terminated or truncated:
                break
        if self.clip_rewards:
            reward = min(max(reward, -1.0), 1.0)
        return self._observe(earlier), reward, terminated, truncated, {}

    def render(self) -> Any:
        return self.ale.getScreenRGB()

    def close(self) -> None:
        self._console.close()

    def _position(self, action: Any) -> Any:
        if self._action_form == "discrete":
            return self._joystick(int(action))
        up, down, left, right, fire = map(int, action)
        vertical = {1: "UP", 0: "", -1: "DOWN"}[up - down]
        horizontal = {1: "LEFT", 0: "", -1: "RIGHT"}[left - right]
        name = vertical + horizontal + ("FIRE" if fire else "")
        return getattr(self._joystick, name or "NOOP")

    def _observe(self, earlier: np.ndarray | None) -> np.ndarray:
        screen = self.ale.getScreenGrayscale() if self.grayscale else self.ale.getScreenRGB()
        if earlier is not None:
            # Games draw some sprites only on every other frame.
            screen = np.maximum(screen, earlier)
        frame = np.atleast_3d(resize(screen, *self.resolution))
        return frame if self.channels_last else np.ascontiguousarray(frame.transpose(2, 0, 1))


@configurable("envs.builtin.ale_retro")
class ALE(gym.Env):
    """Multi-task Atari. Each game takes its settings from `AtariGame`'s bindings.

    Args:
        game_names: ROM names, one of which is sampled uniformly at each reset.
    """

    metadata = AtariGame.metadata
    render_mode = AtariGame.render_mode

    def __init__(self, game_names: Sequence[str]) -> None:
        if not game_names:
            raise ConfigError("ALE.game_names is empty. Give at least one game.")
        for name in game_names:
            _env_id(name)
        self.game_names = game_names
        self.game = AtariGame(game_names[0])
        self.observation_space = self.game.observation_space
        self.action_space = self.game.action_space

    @property
    def rom_name(self) -> str:
        return self.game.rom_name

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        name = self.game_names[int(self.np_random.integers(len(self.game_names)))]
        if name != self.rom_name:
            self.game.close()
            self.game = AtariGame(name)
        return self.game.reset(seed=int(self.np_random.integers(2**31)))

    def step(self, action: Any) -> Step:
        return self.game.step(action)

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()


@configurable("envs.builtin.ale_retro")
class AtariAMAGOWrapper(AMAGOEnv):
    """Logs returns separately for each game.

    Args:
        env: An `AtariGame` or an `ALE`.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        if not hasattr(self, "rom_name"):
            raise ConfigError(f"AtariAMAGOWrapper takes an AtariGame or an ALE, not {env!r}.")

    @property  # type: ignore[misc]
    def env_name(self) -> str:
        return self.rom_name
