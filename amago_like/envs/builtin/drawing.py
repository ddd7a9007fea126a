"""Text pictures of grid worlds."""

from collections.abc import Iterable

import gymnasium as gym
import numpy as np

__all__: list[str] = []

Cell = tuple[int, int]


class TextRendered(gym.Env):
    """An env whose `render` returns text."""

    metadata = {"render_modes": ["ansi"], "render_fps": 4}
    render_mode = "ansi"


def draw(blocked: np.ndarray, marks: Iterable[tuple[Cell, str]]) -> str:
    """A line a row, with "#" where `blocked` is true. Later marks cover earlier ones."""
    canvas = np.where(blocked, "#", ".")
    for cell, mark in marks:
        canvas[cell] = mark
    return "\n".join(map("".join, canvas))
