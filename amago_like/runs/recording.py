"""Plays a policy, and writes its episodes as data for `--data`."""

import statistics
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from gymnasium import spaces

from amago_like.engine.acting.pools import build_pool
from amago_like.envs.oracle import GivenPolicy, find_policy
from amago_like.errors import ConfigError
from amago_like.loading import TrajectoryWriter
from amago_like.loading.logged_actions import space_as_text
from amago_like.loading.origin import Origin
from amago_like.runs.arena import Arena, EnvFlags
from amago_like.settings.checks import Count, Fraction, Size, checked
from amago_like.system.files import PathLike, require_writable
from amago_like.system.seeding import derive_seed


def record_policy(
    policy: GivenPolicy,
    out: PathLike,
    *,
    episodes: int = 100,
    noise: float = 0.0,
    seed: int = 0,
    action_labels: Sequence[str] | None = None,
    checkpoint: int | str = "latest",
    **env_flags: Any,
) -> float:
    """Do what `amago-like record` does, and return the mean return. It replaces gin's bindings."""
    checked("--episodes", episodes, Size)
    checked("--noise", noise, Fraction)
    checked("--seed", seed, Count)
    folder, found = Path(out).expanduser(), find_policy(policy)
    if folder.is_dir() and any(folder.iterdir()):
        raise ConfigError(
            f"{folder} is not empty, and nothing is overwritten. Choose a new folder."
        )
    arena = Arena(found if isinstance(found, Path) else None, EnvFlags(**env_flags))
    with arena.playing(found, checkpoint, noise, seed) as run:
        shape, labels = run.train_envs.shape, run.blueprint.labels
        if action_labels is not None:
            labels.actions = [_checked_words(action_labels, shape.action_space)]
        require_writable(folder)
        writer = TrajectoryWriter(folder / "buffer" / "protected")
        writer.action_space = space_as_text(shape.action_space)
        returns = []
        for number, maker in enumerate(run.makers):
            # These seeds give none of the levels that `evaluate` plays.
            own_seed = derive_seed(seed, "record", number)
            with closing(build_pool(run, maker, "The env", own_seed, writer=writer)) as envs:
                run.evaluator.metric = None
                played = run.evaluator.play(envs, own_seed, None, episodes, save_on_done=True)
            if played["Unfinished Episodes"]:
                raise ConfigError(
                    "Some episodes did not end, and only whole ones are recorded. Give the env a "
                    "time limit, or raise Evaluator.max_episode_steps."
                )
            returns += [one for own in run.evaluator.episode_scores.values() for one in own]
    played_in = shape.observation_space, shape.action_space
    # The record comes last, so that a folder which has one is whole.
    Origin(*played_in, labels, is_recording=True, own_keys=shape.own_keys).write(folder)
    return statistics.fmean(returns)


def _checked_words(words: Sequence[str], space: spaces.Space) -> list[str]:
    if not isinstance(space, spaces.Discrete) or not len(words) == len(set(words)) == space.n:
        raise ConfigError(f"--action-labels needs a different word for each action of {space}.")
    return list(words)
