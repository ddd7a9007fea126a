"""Rendering: grid worlds as text, and resized frames."""

from collections.abc import Iterable

import gymnasium as gym
import numpy as np

from amago_like.errors import import_extra

Cell = tuple[int, int]


class TextRendered(gym.Env):
    """An env whose `render` returns text."""

    metadata = {"render_modes": ["ansi"], "render_fps": 4}
    render_mode = "ansi"


def draw(blocked: np.ndarray, marks: Iterable[tuple[Cell, str]]) -> str:
    """Return a grid as text, with "#" where it is blocked. Later marks cover earlier ones."""
    canvas = np.where(blocked, "#", ".")
    for cell, mark in marks:
        canvas[cell] = mark
    return "\n".join(map("".join, canvas))


def resize(frame: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize a uint8 (H, W) or (H, W, 3) frame by area interpolation."""
    pillow = import_extra("PIL.Image", "envs")
    return np.array(pillow.fromarray(frame).resize((width, height), pillow.Resampling.BOX))
