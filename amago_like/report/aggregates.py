"""Methods compared over tasks and seeds, as Agarwal et al. (2021) recommend."""

import ast
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from amago_like.errors import ConfigError
from amago_like.report.groups import INCIDENTAL, Group
from amago_like.report.runs import Run
from amago_like.report.series import SCORE

__all__: list[str] = []

RESAMPLES = 10_000
_OF_THE_TASK = re.compile(
    r"Experiment\.(make_\w+_env|env_kwargs|data_from|epochs|budget|max_minutes|target_score)"
)


class Estimate(NamedTuple):
    """`interval` is the 95% one. There is none unless some task has several runs."""

    value: float
    interval: tuple[float, float] | None
    runs: int


@dataclass
class Comparison:
    """Scores by method and task.

    Attributes:
        overall: Each method's interquartile mean over all its runs, if it has every task.
    """

    measure: str
    tasks: list[str]
    means: dict[str, dict[str, Estimate]]
    overall: dict[str, Estimate]
    normalized: bool


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Along the last axis, of what is left without the lowest and the highest quarter."""
    cut = scores.shape[-1] // 4
    return np.sort(scores)[..., cut : scores.shape[-1] - cut].mean(-1)


def estimate(by_task: list[np.ndarray], interquartile: bool) -> Estimate:
    """With a stratified bootstrap: each task's runs are resampled among themselves."""
    statistic = interquartile_mean if interquartile else lambda scores: scores.mean(-1)
    scores, rng, interval = np.concatenate(by_task), np.random.default_rng(0), None
    if len(scores) > len(by_task):
        drawn = np.hstack([rng.choice(np.sort(own), (RESAMPLES, len(own))) for own in by_task])
        low, high = np.percentile(statistic(drawn), [2.5, 97.5]).tolist()
        interval = low, high
    return Estimate(float(statistic(scores)), interval, len(scores))


def _env_of(run: Run) -> str:
    named = run.settings.get("Experiment.make_train_env", "None")
    return ", ".join(sorted(run.env_names)) if named == "None" else named.strip("'@")


def _is_envs(run: Run, key: str) -> bool:
    return key.rpartition(".")[0] == re.split("[:.]", _env_of(run))[-1]


def task_of(run: Run) -> str:
    """The env, with the arguments that the user gave it."""
    given = {k.rpartition(".")[2]: text for k, text in run.chosen.items() if _is_envs(run, k)}
    kwargs = run.settings.get("Experiment.env_kwargs", "None")
    try:
        given |= {key: repr(value) for key, value in (ast.literal_eval(kwargs) or {}).items()}
    except (AttributeError, SyntaxError, TypeError, ValueError):  # it has references of gin's
        given["env_kwargs"] = kwargs
    arguments = [f"{key}={given[key]}" for key in sorted(given, key=str)]
    return (_env_of(run) or "no env") + (f" ({', '.join(arguments)})" if arguments else "")


def _method_names(groups: list[Group]) -> dict[Group, str]:
    """A label, and the settings that set a group apart from others with that label."""
    own = {
        group: {
            key: text
            for key, text in (run.chosen or run.settings).items()
            if not (INCIDENTAL.fullmatch(key) or _OF_THE_TASK.fullmatch(key) or _is_envs(run, key))
        }
        for group in groups
        for run in group.runs[:1]
    }
    names = {}
    for group in groups:
        label = group.runs[0].label
        peers = [one for one in groups if one.runs[0].label == label]
        tasks = [task_of(one.runs[0]) for one in peers]
        if label is not None and len(set(tasks)) == len(tasks):  # its user says that it is one
            names[group] = label
            continue
        apart = [
            f"{key.removeprefix('Experiment.')}={re.sub(r'^@([a-z_]+[.])*', '', text)}"
            for key, text in sorted(own[group].items())
            if any(own[peer].get(key) != text for peer in peers)
        ]
        told = group.name if len(apart) > 4 else ", ".join(apart) or "defaults"
        names[group] = told if label is None else f"{label}: {told}"
    uses = Counter((name, task_of(group.runs[0])) for group, name in names.items())
    return {g: name if uses[name, task_of(g.runs[0])] == 1 else g.name for g, name in names.items()}


def key_of(run: Run, metric: str | None) -> str | None:
    """`metric` is a logged key, one of `val/` without its panel, or one that the env logs."""
    if metric is None:
        return SCORE
    of_envs = sorted(key for key in run.series if key.startswith(f"val/Average {metric} in "))
    if len(of_envs) > 1:
        raise ConfigError(f"{run.name} has '{metric}' for several envs. Name one: {of_envs}.")
    return next((key for key in (metric, f"val/{metric}", *of_envs) if key in run.series), None)


def compare(groups: list[Group], metric: str | None, normalize: bool) -> Comparison:
    """Of the finished runs: their final scores, or the last values of `metric`."""
    scores: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    marks: dict[str, list[float | None]] = {}
    for group, method in _method_names(groups).items():
        values = [
            run.final_score if metric is None else run.latest(key_of(run, metric) or "")
            for run in group.runs
            if run.finished
        ]
        if found := [value for value in values if value is not None]:
            scores[method][task := task_of(run := group.runs[0])] = np.array(found)
            own = [run.setting(f"Evaluator.{end}_score") for end in ("random", "reference")]
            if task not in marks or marks[task].count(None) > own.count(None):
                marks[task] = [None, None] if metric else own
    ranges = {
        task: _range(task, scores, *ends) if normalize else (0, 1) for task, ends in marks.items()
    }
    means = {m: {t: estimate([x], False) for t, x in own.items()} for m, own in scores.items()}
    overall = {
        method: estimate([(own[t] - low) / span for t, (low, span) in ranges.items()], True)
        for method, own in scores.items()
        if len(own) == len(ranges)
    }
    return Comparison(metric or "Score", list(ranges), means, overall, normalize)


def _range(
    task: str, scores: dict[str, dict[str, np.ndarray]], low: float | None, high: float | None
) -> tuple[float, float]:
    """Where 0 lies, and how far from it 1 does."""
    everyone = np.concatenate([own[task] for own in scores.values() if task in own])
    low = float(everyone.min()) if low is None else low
    return low, abs((float(everyone.max()) if high is None else high) - low) or 1.0
