"""MiniHack's navigation tasks (Samvelyan et al., 2021), seen as terrain."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from amago_like.envs.attempts import Step
from amago_like.envs.builtin.terrain import KICK, MOVES, Terrain, around, terrain_space, visit
from amago_like.envs.makers import make_by_id
from amago_like.envs.wrappers.logged import as_info
from amago_like.errors import ConfigError, import_extra
from amago_like.settings import Size, configurable
from amago_like.system.seeding import short_seed

__all__ = ["MiniHack", "minihack_tasks"]

_DIRECTIONS = (*MOVES, (-1, 1), (1, 1), (1, -1), (-1, -1))
# Counted from NetHack's first glyph of the dungeon itself. Whatever else is seen can be walked on.
_SYMBOLS = {
    Terrain.UNSEEN: [0],
    Terrain.WALL: [*range(1, 12), 17, 18],
    Terrain.DOOR: [15, 16],
    Terrain.CORRIDOR: [21, 22],
    Terrain.GOAL: [24],
}
_COLOURS = np.array(
    [
        *((0, 0, 0), (60, 200, 90), (200, 200, 190), (50, 45, 40)),
        *((120, 110, 100), (150, 150, 170), (190, 130, 40), (250, 200, 0)),
    ],
    np.uint8,
)


@configurable("envs.builtin.minihack_envs")
class MiniHack(gym.Env):
    """One task, with the same spaces as all the others. It logs `Success` and `Steps`.

    `reset(seed=n)` gives level n. The actions are the eight moves, then open, kick and search.
    The observation is what a player would remember:

    - `map`: glyphs as kinds of terrain. A blank that has been beside the player is rock. A door
      that was found locked is marked, and a boulder that would not move is a wall.
    - `visits`, `position`: the steps spent on each cell, and (row, column).
    - `aiming`: the game is asking in which direction to kick.

    Args:
        env_id: Gymnasium id, such as "MiniHack-Room-5x5-v0".
        max_steps: Time limit, which truncates. A lower limit of the task's own still applies.
        options: Keyword arguments for MiniHack's constructor, such as `des_file`.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 16}
    render_mode = "rgb_array"

    def __init__(self, env_id: str, max_steps: Size = 500, options: dict | None = None) -> None:
        package = import_extra("minihack", "minihack")
        if " " in str(package.__file__):
            raise ConfigError(
                f"MiniHack makes levels without a goal if its path has a space: {package.__file__}"
            )
        nethack = import_extra("nle.nethack", "minihack")
        commands = (nethack.Command.OPEN, nethack.Command.KICK, nethack.Command.SEARCH)
        self._game: Any = make_by_id(
            env_id,
            observation_keys=("glyphs", "blstats", "message"),
            actions=(*nethack.CompassDirection, *commands),
            **options or {},
        )
        self.spec, self.action_space = self._game.spec, self._game.action_space
        self.max_steps, shape = max_steps, nethack.DUNGEON_SHAPE
        self.observation_space = spaces.Dict(terrain_space(shape) | {"aiming": spaces.Discrete(2)})
        self._kinds = np.full(nethack.MAX_GLYPH + 1, Terrain.FLOOR, np.uint8)
        for kind, symbols in _SYMBOLS.items():
            self._kinds[nethack.GLYPH_CMAP_OFF + np.array(symbols)] = kind

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        level = short_seed(int(self.np_random.integers(2**31)) if seed is None else seed)
        self._game.unwrapped.seed(core=level, disp=level, reseed=False)  # its reset takes none
        raw, _ = self._game.reset()
        self._map, self._visits = np.zeros((2, *raw["glyphs"].shape), np.uint8)
        self._near, self._locked, self._stuck = np.zeros((3, *raw["glyphs"].shape), bool)
        self._steps, self._aiming = 0, False
        self._look(raw)
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        raw, reward, ended, timed_out, info = self._game.step(action)
        self._steps += 1
        if not ended:  # the last screen is blank
            self._read(bytes(raw["message"]), action)
            self._look(raw)
        # NetHack reports its own time limit as an end of the game.
        status = self._game.unwrapped.StepStatus
        won = info["end_status"] == status.TASK_SUCCESSFUL
        terminated = ended and info["end_status"] != status.ABORTED
        truncated = not terminated and (ended or timed_out or self._steps >= self.max_steps)
        info = as_info({"Success": won, "Steps": self._steps}) if terminated or truncated else {}
        return self._observe(), reward, terminated, truncated, info

    def _read(self, message: bytes, action: int) -> None:
        self._aiming = action == KICK and b"In what direction" in message
        if action < len(_DIRECTIONS):
            ahead = tuple(np.add(self._cell, _DIRECTIONS[action]))
            if b"is locked" in message:
                self._locked[ahead] = True
            elif b"but in vain" in message:
                self._stuck[ahead] = True

    def _look(self, raw: dict[str, np.ndarray]) -> None:
        self._cell = int(raw["blstats"][1]), int(raw["blstats"][0])
        self._near[around(self._cell)] = True
        visit(self._visits, self._cell)
        terrain = self._kinds[raw["glyphs"]]
        if self._map[self._cell] == Terrain.CORRIDOR:  # the player's glyph hides it
            terrain[self._cell] = Terrain.CORRIDOR
        terrain[self._near & (terrain == Terrain.UNSEEN)] = Terrain.ROCK
        terrain[self._locked & (terrain == Terrain.DOOR)] = Terrain.LOCKED_DOOR
        terrain[self._stuck & (terrain == Terrain.FLOOR)] = Terrain.WALL
        self._map = terrain

    def _observe(self) -> dict[str, Any]:
        return {
            "map": self._map.copy(),
            "visits": self._visits.copy(),
            "position": np.array(self._cell),
            "aiming": np.int64(self._aiming),
        }

    def render(self) -> Any:
        image = _COLOURS[self._map]
        image[self._cell] = (220, 60, 50)
        return image

    def close(self) -> None:
        self._game.close()


@configurable("envs.builtin.minihack_envs")
def minihack_tasks(env_ids: Sequence[str]) -> list[Callable[[], MiniHack]]:
    """Return a list of env makers, for multi-task training.

    Args:
        env_ids: The Gymnasium id of each `MiniHack` task.
    """
    return [functools.partial(MiniHack, env_id) for env_id in env_ids]
