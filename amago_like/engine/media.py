"""Logged values that are not numbers."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from amago_like.errors import import_extra
from amago_like.files import atomic_write

__all__ = ["Histogram", "Picture", "Video"]

_SMALLEST_HEIGHT = 128


@dataclass
class Video:
    """`frames` is (time, height, width, 1 or 3) uint8."""

    frames: np.ndarray
    frames_per_second: float = 16
    suffix = ".gif"

    def save(self, path: Path) -> None:
        """As a GIF, which opens anywhere. Small pictures are enlarged without smoothing."""
        image = import_extra("PIL.Image", "report")
        zoom = max(1, _SMALLEST_HEIGHT // self.frames.shape[1])
        coloured = np.broadcast_to(self.frames, (*self.frames.shape[:3], 3))
        first, *rest = (image.fromarray(one.repeat(zoom, 0).repeat(zoom, 1)) for one in coloured)
        timing = {"duration": 1000 / self.frames_per_second, "loop": 0}
        with atomic_write(path) as file:
            first.save(file, "GIF", save_all=True, append_images=rest, **timing)


@dataclass
class Picture:
    """`pixels` is (height, width, 1 or 3) uint8."""

    pixels: np.ndarray
    suffix = ".png"

    def save(self, path: Path) -> None:
        coloured = np.broadcast_to(self.pixels, (*self.pixels.shape[:2], 3)).copy()
        with atomic_write(path) as file:
            import_extra("PIL.Image", "report").fromarray(coloured).save(file, "PNG")


@dataclass
class Histogram:
    """`edges` has one more entry than `counts`."""

    counts: list[int]
    edges: list[float]
