"""Estimates a policy's return from logs, by training `FittedQ` critics on them."""

import functools
import itertools
import math
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from amago_like.envs.makers import SpacesOnly
from amago_like.envs.oracle import FoundPolicy
from amago_like.errors import ConfigError
from amago_like.experiment import Experiment
from amago_like.loading import DiskTrajDataset, TrajectoryWriter
from amago_like.loading.logged_actions import space_as_text
from amago_like.methods.fitted_q.agent import POLICY_ACTION, STEPS_LEFT
from amago_like.methods.fitted_q.departures import departures
from amago_like.methods.fitted_q.least_squares import Fit, fit_of
from amago_like.methods.fitted_q.verdict import score_and_interval, why_unreliable
from amago_like.runs.arena import EnvFlags
from amago_like.runs.logged_play import LoggedPlay, play_along
from amago_like.settings import gin_state
from amago_like.settings.config_files import ConfigReader, install_checked
from amago_like.settings.layers import Layer
from amago_like.spaces import action_codec
from amago_like.trajectory import Trajectory

_CRITICS = 4
_BATCHES_IN_THE_LOG, _LEAST_BATCH, _LARGEST_BATCH = 24, 192, 1024  # the last two in timesteps
_USUAL_HORIZON = 32  # steps, over which rewards are summed to measure a value's size
_MOST_BEYOND = 0.005  # the share of steps at which a policy may leave the logs' range of actions


class NothingToEstimateError(ConfigError):
    """The logs have no rewards, or a single episode."""


def estimate_from_logs(
    policy: FoundPolicy,
    checkpoint: int | str,
    data: Path,
    flags: EnvFlags,
    deadline: float = math.inf,
) -> dict[str, Any]:
    """Return the estimate, and whether to trust it. This replaces gin's bindings.

    Args:
        deadline: When the critics must have been trained, by `time.monotonic`.
    """
    reader = ConfigReader([flags.env])
    configured, typed = flags.read(reader)
    install_checked(configured | typed)
    play = play_along(policy, checkpoint, data, flags)
    episodes = _with_policy_and_time(play)
    returns = [float(one.rews.sum(dtype=np.float64)) for one in episodes]
    if len(episodes) < 2 or not any(one.rews.any() for one in episodes):
        raise NothingToEstimateError(
            f"An estimate needs whole episodes with rewards, and {data} has too few."
        )

    settings = reader.read_recipe("popgym", ["fitted_q"])
    settings |= reader.read_values(_measured_settings(episodes), "implied by the logs")
    settings |= configured | typed
    fits, is_hurried = _fit_critics(play, episodes, settings, deadline)
    score, interval = score_and_interval(fits, statistics.fmean(returns))
    problem = why_unreliable(episodes, fits, score, interval)
    if play.share_beyond > _MOST_BEYOND:
        problem = "the policy takes actions beyond the range of the logged ones"
    elif is_hurried:
        problem = "the time limit cut the fitting short"
    codec = action_codec(play.action_space)
    return {
        "score": score,
        "interval": interval,
        "episodes": len(returns),
        "logged_score": play.logged_score,
        "reliable": problem is None,
        "reason": problem,
        "sampled_actions": play.sampled_actions,
        "departures": departures(episodes, play.observation_space, codec, play.labels),
    }


def _with_policy_and_time(play: LoggedPlay) -> list[Trajectory]:
    """Add the observations that `FittedQ` needs, and make the end of each episode a real one."""
    longest = max(map(len, play.episodes), default=0)
    episodes = []
    for episode, actions in zip(play.episodes, play.policy_actions, strict=True):
        left = (longest - episode.time_idxs).astype(np.float32)
        added = {POLICY_ACTION: actions, STEPS_LEFT: left}
        episodes.append(replace(episode, obs=episode.obs | added, terminated=True, truncated=False))
    return episodes


def _measured_settings(episodes: Sequence[Trajectory]) -> dict[str, object]:
    """Return the critics' scales, and a batch that suits this much data."""
    longest = max(map(len, episodes))
    trend = statistics.fmean(one.rews.sum() for one in episodes) / longest
    span = min(_USUAL_HORIZON, longest)
    starts = np.arange(0, longest, span)
    padded = (np.pad(one.rews[:, 0], (0, longest - len(one))) for one in episodes)
    value_scale = float(np.std([np.add.reduceat(one - trend, starts) for one in padded])) or 1.0
    batch = min(max(sum(map(len, episodes)) // _BATCHES_IN_THE_LOG, _LEAST_BATCH), _LARGEST_BATCH)
    return {
        "FittedQ.trend": trend,
        "FittedQ.value_scale": value_scale,
        "FittedQ.advantage_scale": value_scale / math.sqrt(span),
        "Experiment.batch_timesteps": batch,
    }


def _fit_critics(
    play: LoggedPlay, episodes: Sequence[Trajectory], settings: Layer, deadline: float
) -> tuple[list[Fit], bool]:
    """Train each critic on half of the episodes. Also return whether any ran out of time."""
    added = {key: episodes[0].obs[key].shape[1:] for key in (POLICY_ACTION, STEPS_LEFT)}
    boxes = {key: spaces.Box(-np.inf, np.inf, shape) for key, shape in added.items()}
    observed = spaces.Dict(play.observation_space.spaces | boxes)
    maker = functools.partial(SpacesOnly, observed, play.action_space)
    fits, is_hurried = [], False
    for number in range(_CRITICS):
        # Each pair of critics has the two halves of one split.
        ranks = np.random.default_rng(number // 2).permutation(len(episodes))
        trained_on = ranks % 2 == number % 2
        seconds = max(0.1, deadline - time.monotonic()) / (_CRITICS - number)
        with gin_state.isolated(), tempfile.TemporaryDirectory() as scratch:
            install_checked(settings)
            data = DiskTrajDataset(scratch, "critic")
            with TrajectoryWriter(data.protected_path) as writer:
                writer.action_space = space_as_text(play.action_space)
                writer.write(list(itertools.compress(episodes, trained_on)))
            data.dset_min_size = 0
            with Experiment(make_train_env=maker, dataset=data, ckpt_base_dir=scratch) as run:
                run.run_name, run.seed, run.epochs = "critic", (run.seed or 0) + number, math.inf
                run.max_minutes = seconds / 60 if seconds < math.inf else None
                run.learn()
                is_hurried |= run.outcome["stopped_by"] == "max_minutes"
                fits.append(fit_of(run.policy, episodes, trained_on))  # type: ignore[arg-type]
    return fits, is_hurried
