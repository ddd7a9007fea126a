"""The machinery that every learning method shares."""

from amago_like.engine.averaging import EMA, ParameterDrift
from amago_like.engine.callbacks import EpisodeVideos, ParameterHistograms, PredictionVideos
from amago_like.engine.collection import Collector
from amago_like.engine.evaluation import Evaluator
from amago_like.engine.media import Histogram, Picture, Video
from amago_like.engine.optimizers import AdamWRel, LaProp, Muon
from amago_like.engine.pacing import Pacing
from amago_like.engine.schedule import Callback
from amago_like.engine.speedups import Speedups
from amago_like.engine.suites import CheckpointEvaluation, EvaluationSuite
from amago_like.engine.uploads import HubUpload, WandbUpload

__all__ = [
    "EMA",
    "AdamWRel",
    "Callback",
    "CheckpointEvaluation",
    "Collector",
    "EpisodeVideos",
    "EvaluationSuite",
    "Evaluator",
    "Histogram",
    "HubUpload",
    "LaProp",
    "Muon",
    "Pacing",
    "ParameterDrift",
    "ParameterHistograms",
    "Picture",
    "PredictionVideos",
    "Speedups",
    "Video",
    "WandbUpload",
]
