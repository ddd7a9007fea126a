"""Searches with Optuna. The study is rebuilt from the sweep's own record at each start."""

import math
from collections.abc import Sequence
from typing import Any

from amago_like.errors import import_extra
from amago_like.report.runs import RunRecord
from amago_like.report.series import SCORE
from amago_like.sweeps.axes import Axis

Settings = dict[str, str]
_RANDOM_TRIALS, _TRIALS_BEFORE_PRUNING = 6, 3
_PARSERS: dict[str, type] = {"int": int, "uniform": float, "loguniform": float}


def _rungs(run: RunRecord) -> dict[int, float]:
    """Return the run's latest score by rung. Rung k lies at 2^(k/2) updates.

    Runs validate at different moments, so the pruner compares them at these common steps.
    """
    rungs = {}
    last_rung = int(2 * math.log2(max(1, run.reached.gradient_steps)))
    for moment, score in run.series.get(SCORE, ()):
        if moment.gradient_steps:
            next_rung = math.ceil(2 * math.log2(moment.gradient_steps))
            # A score counts for two rungs only, or it would be set against much later ones.
            rungs[next_rung] = rungs[next_rung + 1] = score
    return {rung: score for rung, score in rungs.items() if rung <= last_rung}


class Search:
    """Picks trials by TPE (Bergstra et al., 2011), and prunes those below the median."""

    def __init__(self, axes: Sequence[Axis], seed: int) -> None:
        self._optuna = optuna = import_extra("optuna", "sweep")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        self._space = {axis.key: self._distribution(axis) for axis in axes}
        self._parsers = {axis.key: _PARSERS.get(axis.kind, str) for axis in axes}
        self._open: dict[int, Any] = {}  # Optuna's unfinished trials, by our number
        self._reported: dict[int, set[int]] = {}  # the rungs that each has reported
        self._last_rungs: list[int] = []  # of the finished trials

    def _distribution(self, axis: Axis) -> Any:
        kinds = self._optuna.distributions
        if axis.choices:
            return kinds.CategoricalDistribution(axis.choices)
        if axis.kind == "int":
            return kinds.IntDistribution(*axis.bounds)
        return kinds.FloatDistribution(*axis.bounds, log=axis.kind == "loguniform")

    def ask(self, number: int, earlier: Settings | None = None) -> Settings:
        """Open a trial and return its settings, which are `earlier` if it is on record."""
        if earlier is not None:
            values = {key: self._parsers[key](text) for key, text in earlier.items()}
            self._study.enqueue_trial(values)
        trial = self._study.ask(self._space)
        self._open[number] = trial
        self._reported[number] = set()
        return earlier or {
            key: str(value) if isinstance(value, str | int) else repr(float(f"{value:.6g}"))
            for key, value in trial.params.items()
        }

    def report(self, number: int, run: RunRecord) -> bool:
        """Give Optuna the trial's scores so far, and return whether any of them was new."""
        rungs = _rungs(run)
        new = sorted(rungs.keys() - self._reported[number])
        for rung in new:
            self._open[number].report(rungs[rung], rung)
        self._reported[number].update(new)
        return bool(new)

    def should_prune(self, number: int) -> bool:
        """Return whether a trial is below the median. Its first quarter, four rungs, is spared."""
        warm_up = max(0, min(self._last_rungs, default=0) - 4)
        pruner = self._optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, warm_up)
        trial = self._study.trials[self._open[number].number]
        return bool(pruner.prune(self._study, trial))  # it may be NumPy's, which JSON refuses

    def tell(self, number: int, score: float | None, pruned: bool) -> None:
        """Close a trial. One that has no score, and was not pruned, has failed."""
        trial = self._open.pop(number)
        states = self._optuna.trial.TrialState
        if pruned or score is None:
            self._study.tell(trial, state=states.PRUNED if pruned else states.FAIL)
            return
        self._study.tell(trial, score)
        if self._reported[number]:
            self._last_rungs.append(max(self._reported[number]))
