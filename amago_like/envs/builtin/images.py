"""Resizing frames."""

import numpy as np

from amago_like.errors import import_extra

__all__: list[str] = []


def resize(frame: np.ndarray, height: int, width: int) -> np.ndarray:
    """A uint8 (H, W) or (H, W, 3) frame at a new size. Each pixel averages those it covers."""
    pillow = import_extra("PIL.Image", "envs")
    return np.array(pillow.fromarray(frame).resize((width, height), pillow.Resampling.BOX))
