"""BabyAI's instruction-following levels as one multi-task meta-RL env."""

import contextlib
import io
import re
from collections.abc import Sequence
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from amago_like.envs.attempts import AttemptLoop, Step
from amago_like.envs.builtin.drawing import resize
from amago_like.envs.makers import make_by_id
from amago_like.errors import ConfigError, import_extra, warn
from amago_like.settings import Count, Size, configurable
from amago_like.settings.checks import suggestion

__all__ = ["ALL_BABYAI_TASKS", "VOCABULARY", "MultitaskMetaBabyAI"]

# The ids of the levels whose missions fit in 9 words. Looked up on first use.
ALL_BABYAI_TASKS: list[str]

_PREFIX = "BabyAI-"
_LONG_MISSIONS = re.compile(
    "BossLevel|GoToSeq|MoveTwoAcross|OpenDoorsOrder|OpenRedBlueDoorsDebug|OpenTwoDoors|PutNext|Synth"
)

_WORDS = (
    "a ball behind blue box door front go green grey in key left next object of on open pick "
    "purple put red right the to up yellow you your"
)
_BLANK, _UNKNOWN = 0, 1
VOCABULARY = {word: token for token, word in enumerate(_WORDS.split(), start=2)}
_MISSION_LENGTH = 9

_IMAGE_SIDES = {"partial-grid": 7, "full-grid": 22, "partial-image": 63, "full-image": 63}
_TILE_PIXELS = 9


def __getattr__(name: str) -> list[str]:
    if name != "ALL_BABYAI_TASKS":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return [level for level in _levels() if not _LONG_MISSIONS.search(level)]


def _levels() -> list[str]:
    import_extra("minigrid", "envs")
    return [name for name in gym.registry if name.startswith(_PREFIX)]


@configurable("envs.builtin.babyai")
class MultitaskMetaBabyAI(AttemptLoop):
    """Draws a level and a layout, and gives `k_episodes` attempts with a reset step between.

    Observation keys:
        image: uint8, (7, 7, 3) or (22, 22, 3) for the grids and (63, 63, 3) for the images.
        mission: 9 tokens: 0 is blank, 1 an unknown word, and the rest are in `VOCABULARY`.
        extra: The direction, one-hot, and the share of attempts that have ended.

    Args:
        task_names: Level ids to sample from, such as "BabyAI-GoToLocal-v0".
        k_episodes: Attempts at each task in one meta-episode.
        seed_range: The first and last layout seed. Disjoint ranges give held-out layouts.
        observation_type: The egocentric view or the full map, as symbolic cells or RGB pixels.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    render_mode = "rgb_array"
    level: Any

    def __init__(
        self,
        task_names: Sequence[str],
        k_episodes: Size = 2,
        seed_range: Sequence[Count] = (0, 1_000_000),
        observation_type: Literal[
            "partial-grid", "full-grid", "partial-image", "full-image"
        ] = "partial-grid",
    ) -> None:
        super().__init__(k_episodes, reset_step=True)
        if len(seed_range) != 2 or seed_range[0] > seed_range[1]:
            raise ConfigError(f"seed_range is {seed_range}, but must be (first, last).")
        if not task_names:
            raise ConfigError("task_names is empty. Give at least one BabyAI id.")
        self.task_names = [_PREFIX + name.removeprefix(_PREFIX) for name in task_names]
        known = _levels()
        for name in self.task_names:
            if name not in known:
                raise ConfigError(f"There is no level '{name}'.{suggestion(name, known)}")
        self.seed_range, self.observation_type = seed_range, observation_type
        self._side = side = _IMAGE_SIDES[observation_type]
        self._wrappers = import_extra("minigrid.wrappers", "envs")
        self.action_space = spaces.Discrete(7)
        self.observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (side, side, 3), np.uint8),
            mission=spaces.Box(0, 31, (_MISSION_LENGTH,), np.int32),
            extra=spaces.Box(0, 1, (5,), np.float32),
        )
        self.reset()

    def begin_task(self) -> None:
        name = self.task_names[self.np_random.integers(len(self.task_names))]
        self.current_task = name.removeprefix(_PREFIX)
        first, last = self.seed_range
        self.layout_seed = int(self.np_random.integers(first, last, endpoint=True))

    def begin_attempt(self) -> dict:
        # Some levels carry state from one reset to the next, and a seed then gives a new layout.
        self.level = make_by_id(_PREFIX + self.current_task).unwrapped
        self._view = self.level
        if self.observation_type == "full-grid":
            self._view = self._wrappers.FullyObsWrapper(self.level)
        # The level generator prints a line for each layout that it rejects.
        with contextlib.redirect_stdout(io.StringIO()):
            observation, _ = self._view.reset(seed=self.layout_seed)
        self._mission = self._tokens(observation["mission"])
        return observation

    def step_attempt(self, action: Any) -> Step:
        return self._view.step(action)

    def succeeded(self, reward: float, info: dict) -> bool:
        return reward > 0

    def attempt_metrics(self) -> dict[str, float]:
        return {f"Episode {self.attempt + 1} Success": bool(self.attempt_success)}

    def observe(self, observation: dict) -> dict[str, np.ndarray]:
        extra = np.zeros(5, np.float32)
        extra[observation["direction"]], extra[4] = 1, self.attempt / self.k_episodes
        image = self._image(observation["image"])
        return {"image": image, "mission": self._mission.copy(), "extra": extra}

    def render(self) -> Any:
        return self.level.get_frame()

    def _image(self, grid: np.ndarray) -> np.ndarray:
        if self.observation_type == "partial-image":
            return self.level.get_frame(tile_size=_TILE_PIXELS, agent_pov=True)
        if self.observation_type == "full-image":
            return resize(self.level.get_frame(tile_size=_TILE_PIXELS), self._side, self._side)
        padded = np.zeros((self._side, self._side, 3), np.uint8)
        padded[: grid.shape[0], : grid.shape[1]] = grid
        return padded

    def _tokens(self, mission: str) -> np.ndarray:
        tokens = [VOCABULARY.get(word, _UNKNOWN) for word in mission.split()]
        if len(tokens) > _MISSION_LENGTH:
            warn(f"Missions of {self.current_task} are cut to {_MISSION_LENGTH} words.")
        return np.array((tokens + _MISSION_LENGTH * [_BLANK])[:_MISSION_LENGTH], np.int32)
