"""The machinery that every learning method shares."""

from amago_like.engine.callbacks import EpisodeVideos, ParameterHistograms, PredictionVideos
from amago_like.engine.collection import Collector
from amago_like.engine.evaluation import Evaluator
from amago_like.engine.media import Histogram, Video
from amago_like.engine.optimizers import AdamWRel, LaProp, Muon
from amago_like.engine.pacing import Pacing
from amago_like.engine.schedule import Callback
from amago_like.engine.speedups import Speedups

__all__ = [
    "AdamWRel",
    "Callback",
    "Collector",
    "EpisodeVideos",
    "Evaluator",
    "Histogram",
    "LaProp",
    "Muon",
    "Pacing",
    "ParameterHistograms",
    "PredictionVideos",
    "Speedups",
    "Video",
]
