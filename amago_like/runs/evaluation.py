"""Scores a policy: in an env, against another on the same levels, or from logs."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from amago_like.engine import EpisodeVideos
from amago_like.engine.games.lineup import castings_of
from amago_like.engine.games.self_play import outcome_shares
from amago_like.engine.run.folder import RunFolder
from amago_like.envs.oracle import GivenPolicy, find_policy
from amago_like.errors import ConfigError, import_extra
from amago_like.report.drawing import check_chart_file, draw_attention
from amago_like.runs.arena import Arena, EnvFlags, Replay
from amago_like.runs.estimation import estimate_from_logs
from amago_like.runs.memory_use import ShortMemory, attention_by_lag
from amago_like.settings.checks import Count, Size, checked
from amago_like.system.files import PathLike, require_replaceable, require_writable
from amago_like.system.intervals import half_width_of_means, interval_of_mean

FORMAT_VERSION = 1
_VIDEO_WRITERS = {".gif": "PIL", ".mp4": "av"}
Scores = dict[str, list[float]]  # of each episode, by env name


def evaluate_policy(
    policy: GivenPolicy,
    *,
    checkpoint: int | str = "latest",
    against: GivenPolicy | None = None,
    data: PathLike | None = None,
    episodes: int | None = None,
    first_level: int = 0,
    video: PathLike | None = None,
    memory: int | None = None,
    attention: PathLike | None = None,
    **env_flags: Any,
) -> dict[str, Any]:
    """Return what `amago-like evaluate --json` prints. This replaces gin's bindings."""
    checked("--memory", memory, Count | None)
    checked("--episodes", episodes, Size | None)
    checked("--first-level", first_level, Count)
    if attention is not None:
        check_chart_file("--attention", Path(attention))
    if video is not None:
        _check_video(Path(video))
    found, flags = find_policy(policy), EnvFlags(**env_flags)
    if not isinstance(found, Path):
        _refuse("a policy that has no network", memory=memory, attention=attention)
    if data is not None:
        played = {
            "against": against,
            "opponent": flags.opponent,
            "episodes": episodes,
            "first_level": first_level or None,
        }
        _refuse("--data", **played, video=video, memory=memory, attention=attention)
        estimate = estimate_from_logs(found, checkpoint, Path(data).expanduser(), flags)
        return {"format_version": FORMAT_VERSION, "metric": "Return", **estimate}

    rival = None if against is None else find_policy(against)
    folders = [one for one in (found, rival) if isinstance(one, Path)]
    # A run names its env, and an export does not.
    arena = Arena(
        max(folders, key=lambda one: RunFolder(one).settings.exists(), default=None), flags
    )
    more: dict[str, Any] = {}
    with arena.playing(found, checkpoint) as run:
        evaluator = run.evaluator
        if video is not None:
            camera = EpisodeVideos(max_steps=evaluator.max_episode_steps)
            camera.film(run, training=False).save(Path(video))
        if attention is not None:
            by_lag = attention_by_lag(run, run.makers[0], first_level, evaluator.max_episode_steps)
            draw_attention(by_lag, Path(attention))
            more["attention_by_lag"] = by_lag.mean((0, 1)).tolist()
        if memory is not None:
            run.rollouts.agent = ShortMemory(run.policy, memory)
            more["memory"] = memory
        levels = range(first_level, first_level + (episodes or evaluator.final_episodes or 100))
        metrics, scores = _play(run, levels)
        more |= outcome_shares(metrics) if castings_of(run.train_envs) else {}
    if rival is not None:
        with arena.playing(rival) as other:
            more |= _compared(scores, _play(other, levels)[1])
    return {
        "format_version": FORMAT_VERSION,
        "metric": evaluator.metric or "Return",
        "sampled_actions": run.sample_actions_val,
        **_scored(list(scores.values())),
        "by_env": {name: _scored([own]) for name, own in scores.items()},
        "metrics": metrics,
        **more,
    }


def _refuse(cause: str, **flags: object) -> None:
    for name, value in flags.items():
        if value is not None:
            raise ConfigError(f"--{name.replace('_', '-')} cannot go with {cause}. Drop it.")


def _check_video(path: Path) -> None:
    if path.suffix.lower() not in _VIDEO_WRITERS:
        raise ConfigError(f"--video {path} must end in .gif or .mp4.")
    import_extra(_VIDEO_WRITERS[path.suffix.lower()], "report")
    require_replaceable("--video", path)
    require_writable(path.parent)


def _play(run: Replay, levels: range) -> tuple[dict[str, float], Scores]:
    evaluator = run.evaluator
    if run.env_mode == "already_vectorized":  # such an env takes no seed for each episode
        metrics = evaluator.play(run.train_envs, levels.start, None, len(levels))
    else:
        metrics = evaluator.play_levels(run.makers, levels)
    evaluator.score_of_episodes(metrics)  # refuses a metric that is not logged
    return metrics, evaluator.episode_scores


def _scored(groups: Sequence[Sequence[float]]) -> dict[str, Any]:
    score = statistics.fmean(map(statistics.fmean, groups))
    return {"score": score, "interval": interval_of_mean(groups), "episodes": sum(map(len, groups))}


def _compared(ours: Scores, theirs: Scores) -> dict[str, Any]:
    """Return the rival's score, and the mean of the differences on each level with its interval."""
    counts = [{name: len(own) for name, own in scores.items()} for scores in (ours, theirs)]
    if counts[0] != counts[1]:
        raise ConfigError(
            f"The two policies cannot be paired, since they have {counts[0]} and {counts[1]} "
            "scores. Each level must give one score, under a name that its seed decides."
        )
    differences = [np.subtract(own, theirs[name]).tolist() for name, own in ours.items()]
    mean, margin = _scored(differences)["score"], half_width_of_means(differences)
    return {
        "against": _scored(list(theirs.values())),
        "difference": mean,
        "difference_interval": None if margin is None else (mean - margin, mean + margin),
    }
