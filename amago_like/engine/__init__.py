"""The machinery that every learning method shares."""

from amago_like.engine.collection import Collector
from amago_like.engine.evaluation import Evaluator
from amago_like.engine.optimizers import AdamWRel, Muon
from amago_like.engine.pacing import Pacing
from amago_like.engine.schedule import Callback
from amago_like.engine.speedups import Speedups

__all__ = ["AdamWRel", "Callback", "Collector", "Evaluator", "Muon", "Pacing", "Speedups"]
