"""Optuna's side of a sweep. The study is rebuilt from the sweep's own record at each start."""

import math
from collections.abc import Sequence
from typing import Any

from amago_like.errors import import_extra
from amago_like.report.runs import Run
from amago_like.report.series import SCORE
from amago_like.sweeps.axes import Axis

__all__: list[str] = []

Settings = dict[str, str]
_RANDOM_TRIALS, _TRIALS_BEFORE_PRUNING = 6, 3


def _rungs(run: Run) -> dict[int, float]:
    """Its latest score at each 1.41-fold of updates. Runs validate at moments of their own."""
    rungs: dict[int, float] = {}
    points = [(moment.gradient_steps, y) for moment, y in run.series.get(SCORE, ())]
    for rung in range(int(2 * math.log2(max(1, run.reached.gradient_steps))) + 1):
        # An older one would set a run that validates seldom against others' later scores.
        if near := [y for updates, y in points if rung - 2 < 2 * math.log2(updates + 1e-9) <= rung]:
            rungs[rung] = near[-1]
    return rungs


class Search:
    """TPE (Bergstra et al., 2011), with trials pruned when they fall below the median."""

    def __init__(self, axes: Sequence[Axis], seed: int) -> None:
        self._optuna = optuna = import_extra("optuna", "sweep")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
        self._study = optuna.create_study(direction="maximize", sampler=self._sampler)
        self._axes, self._space = axes, {axis.key: self._distribution(axis) for axis in axes}
        self._open: dict[int, Any] = {}
        self._reported: dict[int, set[int]] = {}
        self._last_rungs: list[int] = []

    def _distribution(self, axis: Axis) -> Any:
        kinds = self._optuna.distributions
        if axis.choices:
            return kinds.CategoricalDistribution(axis.choices)
        if axis.kind == "int":
            return kinds.IntDistribution(*axis.bounds)
        return kinds.FloatDistribution(*axis.bounds, log=axis.kind == "loguniform")

    def ask(self, number: int, earlier: Settings | None = None) -> Settings:
        """The settings of a new trial, or again those of one that is on record."""
        if earlier is not None:
            kinds: dict[str, type] = {
                axis.key: str if axis.choices else float for axis in self._axes
            }
            kinds |= {axis.key: int for axis in self._axes if axis.kind == "int"}
            self._study.enqueue_trial({key: kinds[key](text) for key, text in earlier.items()})
        self._open[number], self._reported[number] = self._study.ask(self._space), set()
        values = self._open[number].params
        return earlier or {
            key: str(value) if isinstance(value, str | int) else repr(float(f"{value:.6g}"))
            for key, value in values.items()
        }

    def should_prune(self, number: int, run: Run) -> bool:
        """Not before a quarter of the updates that finished trials took."""
        trial, reported = self._open[number], self._reported[number]
        if not (new := {k: y for k, y in _rungs(run).items() if k not in reported}):
            return False
        for rung, score in new.items():
            trial.report(score, rung)
        reported.update(new)
        warm_up = max(0, min(self._last_rungs, default=0) - 4)
        pruner = self._optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, warm_up)
        return pruner.prune(self._study, self._study.trials[trial.number])

    def tell(self, number: int, score: float | None, pruned: bool) -> None:
        states, trial = self._optuna.trial.TrialState, self._open.pop(number)
        if pruned or score is None:
            self._study.tell(trial, state=states.PRUNED if pruned else states.FAIL)
        else:
            self._study.tell(trial, score)
            self._last_rungs += sorted(self._reported[number])[-1:]
