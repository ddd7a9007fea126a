"""Gathers the runs that differ only in their seed."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from amago_like.report.runs import Run

__all__: list[str] = []

# They say where a run is stored and how it is logged, not what it does.
INCIDENTAL = re.compile(
    r"Experiment\.(seed|run_name|ckpt_base_dir|resume|steps_per_run|verbose|log_to_\w+|wandb_\w+)"
    r"|Evaluator\.(random|reference)_score"
)
_MOST_VALUES_IN_A_NAME = 3


@dataclass(eq=False)
class Group:
    name: str
    runs: list[Run]

    @property
    def label(self) -> str:
        return self.label_for(len(self.runs))

    def label_for(self, averaged: int) -> str:
        share = f"{averaged} of " * (averaged < len(self.runs))
        return self.name + (f" ({share}{len(self.runs)} seeds)" if len(self.runs) > 1 else "")

    @property
    def averaged(self) -> list[Run]:
        """A seed that has only just begun must not cut short the mean of those that are done."""
        finished = [run for run in self.runs if run.finished]
        return finished if len(finished) > 1 else self.runs


def _settings(run: Run) -> dict[str, str]:
    kept = {key: text for key, text in run.settings.items() if not INCIDENTAL.fullmatch(key)}
    if "Experiment.make_train_env" not in kept and run.env_names:  # gin never saw a script's env
        kept["Envs"] = ", ".join(sorted(run.env_names))
    return kept


def _split(runs: list[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    parts = defaultdict(list)
    for run in runs:
        parts[key(run)].append(run)
    return list(parts.values())


def _without_repeats(runs: list[Run]) -> list[list[Run]]:
    """Two runs of one seed are not independent, or they differ in something that gin never saw."""
    seeds = [run.seed for run in runs if run.seed is not None]
    if len(set(seeds)) == len(seeds):
        return [runs]
    by_folder = _split(runs, lambda run: run.path.parent)
    if len(by_folder) == 1:
        return [[run] for run in runs]
    return [part for neighbours in by_folder for part in _without_repeats(neighbours)]


def _shared_name(runs: list[Run]) -> str:
    if len(runs) == 1:
        return runs[0].name
    start = os.path.commonprefix([run.name for run in runs])
    return re.sub(r"([-_./ ]+s|[-_./ ]*seed)?[-_./ =]*\d*$", "", start)


def _describe_trials(trials: list[Group]) -> None:
    """A sweep's folders are only numbered, so their names get the values that it varied."""
    chosen = [group.runs[0].chosen for group in trials]
    varied = [
        key
        for key in sorted({key for own in chosen for key in own})
        if len({own.get(key) for own in chosen}) > 1 and not INCIDENTAL.fullmatch(key)
    ]
    for group, own in zip(trials, chosen, strict=True):
        values = [
            re.sub(r"^@([a-z_]+\.)*", "", text)
            if (text := own.get(key, "unset")).startswith("@")
            else f"{key.rpartition('.')[2]}={text}"
            for key in varied
        ]
        group.name += f": {', '.join(values)}" * (0 < len(values) <= _MOST_VALUES_IN_A_NAME)


def group_runs(runs: list[Run]) -> list[Group]:
    def identity(run: Run) -> Hashable:
        return (run.label, frozenset(_settings(run).items())) if run.settings else run

    alike = _split(runs, identity)
    parts = [part for same in alike for part in _without_repeats(same)]
    groups = [Group(_shared_name(part), part) for part in parts]
    uses = Counter(group.name for group in groups)
    for group in groups:
        if len(group.runs) > 1 and (not group.name or uses[group.name] > 1):
            group.name = f"{group.runs[0].name}, …"
    _describe_trials([group for group in groups if re.fullmatch(r"trial-\d+", group.name)])
    labels = Counter(group.runs[0].label for group in groups)
    for group in groups:
        if (label := group.runs[0].label) is not None:
            group.name = label if labels[label] == 1 else f"{label}: {group.name}"
    return groups


def differing_settings(groups: list[Group]) -> dict[str, list[str | None]]:
    """Each group's value, or None where it has none. Groups with no settings add no rows."""
    settings = [_settings(group.runs[0]) for group in groups]
    known = [own for own, group in zip(settings, groups, strict=True) if group.runs[0].settings]
    return {
        key: [own.get(key) for own in settings]
        for key in sorted({key for own in known for key in own}, key=str.lower)
        if len({own.get(key) for own in known}) > 1
    }
