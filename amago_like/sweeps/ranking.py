"""Says which trial of a sweep did best. Scores are compared only within a task."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from amago_like.report.naming import task_of
from amago_like.report.runs import RunRecord
from amago_like.report.text import describe_interval, figure
from amago_like.system.intervals import interval_of_mean


def describe_best(trials: Mapping[str, Sequence[RunRecord]]) -> list[str]:
    """Return a line for each task, given the finished seeds of each trial by its description."""
    by_task: dict[str, dict[str, list[float]]] = defaultdict(dict)
    for name, runs in trials.items():
        scores = [run.final_score for run in runs if run.final_score is not None]
        if scores:
            by_task[task_of(runs[0])][name] = scores
    if len(by_task) > 1 and all(len(rivals) == 1 for rivals in by_task.values()):
        return ["Each trial has a task of its own, so their scores are not ranked."]
    lines = []
    for task, rivals in by_task.items():
        means = {name: statistics.fmean(scores) for name, scores in rivals.items()}
        best = max(means, key=means.__getitem__)
        score = figure(means[best])
        interval = interval_of_mean([rivals[best]])
        if interval is not None:
            score += f" {describe_interval(means[best], interval)} (95% interval)"
        heading = "Best" if len(by_task) == 1 else f"Best on {task}"
        lines.append(f"{heading}: {best}, with a mean of {score}.")
    return lines
