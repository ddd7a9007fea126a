"""The machinery that every learning method shares."""

from amago_like.engine.acting.collection import Collector
from amago_like.engine.acting.evaluation import Evaluator
from amago_like.engine.callbacks.averaging import EMA, ParameterDrift
from amago_like.engine.callbacks.base import Callback
from amago_like.engine.callbacks.suites import CheckpointEvaluation, EvaluationSuite
from amago_like.engine.callbacks.uploads import HubUpload, WandbUpload
from amago_like.engine.callbacks.visuals import EpisodeVideos, ParameterHistograms, PredictionVideos
from amago_like.engine.distributed.pacing import Pacing
from amago_like.engine.games.lineup import Game
from amago_like.engine.learning.optimizers import AdamWRel, LaProp, Muon
from amago_like.engine.learning.speedups import Speedups
from amago_like.engine.logging.media import Histogram, Picture, Video

__all__ = [
    "EMA",
    "AdamWRel",
    "Callback",
    "CheckpointEvaluation",
    "Collector",
    "EpisodeVideos",
    "EvaluationSuite",
    "Evaluator",
    "Game",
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
