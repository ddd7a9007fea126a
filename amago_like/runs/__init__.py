"""Training a run, and opening or evaluating one that is saved."""

from amago_like.runs.run import Run, evaluate, record, train

__all__ = ["Run", "evaluate", "record", "train"]
