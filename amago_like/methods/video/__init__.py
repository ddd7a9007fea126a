"""An offline world model over frozen patch features, which plans (DINO-WM: Zhou et al., 2024)."""

from amago_like.methods.video.agent import VideoWorldModel
from amago_like.methods.video.dataset import ClipDataset
from amago_like.methods.video.encoders import DinoEncoder, PatchEncoder, PixelEncoder
from amago_like.methods.video.keypoints import Keypoints
from amago_like.methods.video.lerobot import LeRobotClips, LeRobotStream
from amago_like.methods.video.networks import FrameDecoder, FramePredictor
from amago_like.methods.video.planning import CEM, MPC, GradientDescent
from amago_like.methods.video.sources import (
    Clip,
    ClipSource,
    MinariClips,
    RecordedClips,
    TrajectoryClips,
    VideoClips,
)
from amago_like.methods.video.stream import ClipStream

__all__ = [
    "CEM",
    "MPC",
    "Clip",
    "ClipDataset",
    "ClipSource",
    "ClipStream",
    "DinoEncoder",
    "FrameDecoder",
    "FramePredictor",
    "GradientDescent",
    "Keypoints",
    "LeRobotClips",
    "LeRobotStream",
    "MinariClips",
    "PatchEncoder",
    "PixelEncoder",
    "RecordedClips",
    "TrajectoryClips",
    "VideoClips",
    "VideoWorldModel",
]
