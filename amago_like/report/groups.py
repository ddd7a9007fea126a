"""Groups the runs that differ only in their seed, and names each group's method."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeVar

from amago_like.report.naming import (
    INCIDENTAL,
    OFTEN_BY_TASK,
    describe_setting,
    method_settings,
    task_of,
)
from amago_like.report.runs import RunRecord

T = TypeVar("T")
K = TypeVar("K")
_MOST_VALUES_IN_A_NAME = 4
_TRIAL = re.compile(r"trial-\d+")


@dataclass(eq=False)
class Group:
    """The seeds of one method on one task.

    Attributes:
        name: A unique name, made from the runs' folders.
        method: The name that it shares with the groups of the same method on other tasks.
        legend: Its name in the charts' legends.
        colour: The index of its method among all methods, which gives its colour in every chart.
    """

    name: str
    runs: list[RunRecord]
    method: str = ""
    legend: str = ""
    colour: int = 0

    @property
    def task(self) -> str:
        return task_of(self.runs[0])

    @property
    def label(self) -> str:
        return self.name + self.describe_seeds(len(self.runs))

    def describe_seeds(self, averaged: int) -> str:
        """Return " (3 seeds)" or " (2 of 3 seeds)", or nothing for a single run."""
        if len(self.runs) == 1:
            return ""
        share = f"{averaged} of " if averaged < len(self.runs) else ""
        return f" ({share}{len(self.runs)} seeds)"

    @property
    def averaged(self) -> list[RunRecord]:
        """The runs behind the mean. Once two have finished, those that have not are left out."""
        finished = [run for run in self.runs if run.finished]
        return finished if len(finished) > 1 else self.runs


def _settings(run: RunRecord) -> dict[str, str]:
    kept = {key: text for key, text in run.settings.items() if not INCIDENTAL.fullmatch(key)}
    if "Experiment.make_train_env" not in kept and run.env_names:  # gin never saw a script's env
        kept["Envs"] = ", ".join(sorted(run.env_names))
    return kept


def split_by(items: list[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Return the items that share each key, in the order in which the keys first come."""
    parts = defaultdict(list)
    for item in items:
        parts[key(item)].append(item)
    return parts


def _split_repeated_seeds(runs: list[RunRecord]) -> list[list[RunRecord]]:
    """Split the runs by folder, and then singly, until no part has a seed twice.

    Two runs of one seed are either not independent, or differ in something that gin never saw.
    """
    seeds = [run.seed for run in runs if run.seed is not None]
    if len(set(seeds)) == len(seeds):
        return [runs]
    by_folder = split_by(runs, lambda run: run.path.parent).values()
    if len(by_folder) == 1:
        return [[run] for run in runs]
    return [part for neighbours in by_folder for part in _split_repeated_seeds(neighbours)]


def _shared_name(runs: list[RunRecord]) -> str:
    """Return the common start of the runs' names, without an ending such as "/seed-"."""
    if len(runs) == 1:
        return runs[0].name
    start = os.path.commonprefix([run.name for run in runs])
    return re.sub(r"([-_./ ]+s|[-_./ ]*seed)?[-_./ =]*\d*$", "", start)


def _differences(own: dict[str, str], peers: list[dict[str, str]]) -> list[str]:
    return [
        describe_setting(key, text)
        for key, text in sorted(own.items())
        if any(peer.get(key) != text for peer in peers) and not INCIDENTAL.fullmatch(key)
    ]


def _describe_trials(trials: list[Group]) -> None:
    """Add the values that a sweep varied to the names of its trials, which are only numbers."""
    chosen = [group.runs[0].chosen for group in trials]
    for group, own in zip(trials, chosen, strict=True):
        values = _differences(own, chosen)
        if 0 < len(values) <= _MOST_VALUES_IN_A_NAME:
            group.name += f": {', '.join(values)}"


def _name_methods(groups: list[Group], label: str | None) -> None:
    """Name the groups that have this label by the settings that set their methods apart."""
    by_task = split_by(groups, lambda group: group.task).values()
    if label is not None and len(by_task) == len(groups):  # the label names one method
        for group in groups:
            group.method = label
        return
    settings = {group: method_settings(group.runs[0]) for group in groups}
    keys = {key for own in settings.values() for key in own}
    for key in filter(OFTEN_BY_TASK.fullmatch, keys):
        values_by_task = [{settings[group].get(key) for group in rivals} for rivals in by_task]
        if all(len(values) == 1 for values in values_by_task):  # it varies only with the task
            for own in settings.values():
                own.pop(key, None)
    for alike in split_by(groups, lambda group: frozenset(settings[group].items())).values():
        apart = _differences(settings[alike[0]], list(settings.values()))
        name = ", ".join(apart) or "defaults"
        if len(apart) > _MOST_VALUES_IN_A_NAME:
            name = alike[0].name
        elif label is not None:
            name = f"{label}: {name}"
        for group in alike:
            group.method = name


def _assign_methods(groups: list[Group]) -> None:
    """Give each group its label, its method, its name in legends and its colour."""
    for label, labelled in split_by(groups, lambda group: group.runs[0].label).items():
        if label is not None:
            for group in labelled:
                group.name = label if len(labelled) == 1 else f"{label}: {group.name}"
        _name_methods(labelled, label)
    uses = Counter((group.method, group.task) for group in groups)
    several_tasks = len({group.task for group in groups}) > 1
    colours: dict[str, int] = {}
    for group in groups:
        if uses[group.method, group.task] > 1:  # they differ in something that gin never saw
            group.method = group.name
        group.legend = group.method if several_tasks or _TRIAL.match(group.name) else group.name
        group.colour = colours.setdefault(group.method, len(colours))


def group_runs(runs: list[RunRecord]) -> list[Group]:
    """Group the runs that have the same label and settings, apart from the incidental ones."""

    def identity(run: RunRecord) -> Hashable:
        return (run.label, frozenset(_settings(run).items())) if run.settings else run

    alike = split_by(runs, identity).values()
    parts = [part for same in alike for part in _split_repeated_seeds(same)]
    groups = [Group(_shared_name(part), part) for part in parts]
    uses = Counter(group.name for group in groups)
    for group in groups:
        if len(group.runs) > 1 and (not group.name or uses[group.name] > 1):
            group.name = f"{group.runs[0].name}, …"
    _describe_trials([group for group in groups if _TRIAL.fullmatch(group.name)])
    _assign_methods(groups)
    return groups


def differing_settings(groups: list[Group]) -> dict[str, list[str | None]]:
    """Return the settings that differ, with each group's value, or None where it has none."""
    settings = [_settings(group.runs[0]) for group in groups]
    known = [own for own, group in zip(settings, groups, strict=True) if group.runs[0].settings]
    return {
        key: [own.get(key) for own in settings]
        for key in sorted({key for own in known for key in own}, key=str.lower)
        if len({own.get(key) for own in known}) > 1
    }
