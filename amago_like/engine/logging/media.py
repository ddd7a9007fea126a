"""The values other than numbers that `Experiment.log` takes."""

from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from amago_like.errors import import_extra
from amago_like.system.files import OUR_MARK, atomic_write

_SMALLEST_HEIGHT = 128


@dataclass
class Video:
    """A video to log. `frames` is (time, height, width, 1 or 3) uint8."""

    frames: np.ndarray
    frames_per_second: float = 16
    suffix = ".gif"

    def save(self, path: Path) -> None:
        """Write an .mp4 if the path ends so, and otherwise a GIF. Small frames are enlarged."""
        zoom = max(1, _SMALLEST_HEIGHT // self.frames.shape[1])
        coloured = np.broadcast_to(self.frames, (*self.frames.shape[:3], 3))
        frames = [one.repeat(zoom, 0).repeat(zoom, 1) for one in coloured]
        write = self._write_mp4 if path.suffix.lower() == ".mp4" else self._write_gif
        with atomic_write(path) as file:
            write(frames, file)

    def _write_gif(self, frames: list[np.ndarray], file: IO[bytes]) -> None:
        first, *rest = map(import_extra("PIL.Image", "report").fromarray, frames)
        timing = {"duration": 1000 / self.frames_per_second, "loop": 0}
        first.save(file, "GIF", save_all=True, append_images=rest, comment=OUR_MARK, **timing)

    def _write_mp4(self, frames: list[np.ndarray], file: IO[bytes]) -> None:
        av = import_extra("av", "report")
        with av.open(file, "w", format="mp4") as video:
            video.metadata["comment"] = OUR_MARK
            stream = video.add_stream("h264", round(self.frames_per_second))
            # H.264 needs even sides.
            stream.height, stream.width = (side + side % 2 for side in frames[0].shape[:2])
            for frame in frames:
                video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
            video.mux(stream.encode())


@dataclass
class Picture:
    """A picture to log. `pixels` is (height, width, 1 or 3) uint8."""

    pixels: np.ndarray
    suffix = ".png"

    def save(self, path: Path) -> None:
        coloured = np.broadcast_to(self.pixels, (*self.pixels.shape[:2], 3)).copy()
        with atomic_write(path) as file:
            import_extra("PIL.Image", "report").fromarray(coloured).save(file, "PNG")


@dataclass
class Histogram:
    """A histogram to log. `edges` has one more entry than `counts`."""

    counts: list[int]
    edges: list[float]
