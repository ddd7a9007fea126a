"""Depth cameras, which LeRobot stores as raw images or as videos of 12-bit codes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

DEPTH_MODES = ("I;16", "I;16L", "I;16B", "I", "F")  # PIL's, of more than 8 bits
_HIGHEST_CODE = 4095


def is_marked_as_depth(feature: dict[str, Any]) -> bool:
    """Return whether a feature of `meta/info.json` is marked as depth, by any LeRobot release."""
    info = (feature.get("video_info") or {}) | (feature.get("info") or {})
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


@dataclass(frozen=True)
class DepthCoding:
    """How the stored values of a camera become metres.

    Attributes:
        nearest, farthest: The depths of a video's lowest and highest codes.
        shift, is_logarithmic: Whether the codes are evenly spaced in log(depth + shift).
        unit: "m" or "mm", of raw images. If it is None, whole numbers are millimetres.
    """

    nearest: float
    farthest: float
    shift: float
    is_logarithmic: bool
    unit: str | None

    @classmethod
    def of(cls, feature: dict[str, Any]) -> "DepthCoding":
        """Read a feature of `meta/info.json`, with LeRobot's defaults."""
        info = {key: one for key, one in (feature.get("info") or {}).items() if one is not None}
        return cls(
            nearest=float(info.get("video.depth_min", 0.01)),
            farthest=float(info.get("video.depth_max", 10.0)),
            shift=float(info.get("video.shift", 3.5)),
            is_logarithmic=bool(info.get("video.use_log", True)),
            unit=info.get("depth_unit"),
        )

    def of_frame(self, frame: Any) -> np.ndarray:
        """Return the (height, width) metres of a PyAV video frame."""
        plane = frame.reformat(format="gray12le").planes[0]
        padded = np.frombuffer(plane, "<u2").reshape(plane.height, -1)
        share = padded[:, : plane.width] / _HIGHEST_CODE
        if self.is_logarithmic:
            low, high = self.nearest + self.shift, self.farthest + self.shift
            metres = low * (high / low) ** share - self.shift
        else:
            metres = self.nearest + share * (self.farthest - self.nearest)
        return metres.astype(np.float32)

    def of_image(self, image: Any) -> np.ndarray:
        """Return the (height, width) metres of a PIL image. A pixel with no reading is 0."""
        values = np.asarray(image if image.mode in DEPTH_MODES else image.convert("L"))
        unit = self.unit or ("m" if image.mode == "F" else "mm")
        metres = values.astype(np.float32) / (1000 if unit == "mm" else 1)
        return np.nan_to_num(metres, posinf=0, neginf=0)
