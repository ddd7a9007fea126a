"""Callbacks, which add periodic work to the epoch loop."""

from amago_like.engine.callbacks.visuals import EpisodeVideos, ParameterHistograms, PredictionVideos

__all__ = ["EpisodeVideos", "ParameterHistograms", "PredictionVideos"]
