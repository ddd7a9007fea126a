"""Building env pools, and the phase that gathers training data."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from amago_like.envs import EnvPool, WorkerProcesses
from amago_like.envs.exploration import works_on_whole_batches
from amago_like.envs.makers import EnvMaker, one_maker_each
from amago_like.envs.vector.group import EnvGroup, Stepper
from amago_like.envs.vector.histories import Histories
from amago_like.envs.vector.pool import UNCUT
from amago_like.envs.wrappers.levels import FixedLevels
from amago_like.envs.wrappers.repeat import ActionRepeat
from amago_like.errors import ConfigError
from amago_like.loading import TrajectoryWriter
from amago_like.seeding import seed_torch

__all__ = ["Collector"]


def _wrapped(wrapper_type: Callable[..., Any], maker: Callable[[], Any], *arguments: Any) -> Any:
    return wrapper_type(maker(), *arguments)


def build_pool(
    experiment: Any,
    makers: EnvMaker | Sequence[EnvMaker],
    setting: str,
    seed: int,
    exploration: Callable[[Any], Any] | None = None,
    writer: TrajectoryWriter | None = None,
    length_range: tuple[int, int] = UNCUT,
    first_only: bool = False,
    levels: range | None = None,
) -> EnvPool:
    """Envs in the experiment's `env_mode`, or with `first_only`, one env in this process.

    `setting` names the makers in error messages. `levels` are the seeds of the episodes to play,
    which are dealt out over the envs of all ranks.
    """
    vectorized = experiment.env_mode == "already_vectorized"
    count, ranks = 1 if vectorized else experiment.parallel_actors, experiment.ranks
    if levels is not None:
        count = min(count, math.ceil(len(levels) / ranks.count))
    each = one_maker_each(makers, count, setting)
    each = each[:1] if first_only else each
    if levels is not None:
        firsts = (levels.start + ranks.rank + row * ranks.count for row in range(count))
        each = [
            functools.partial(_wrapped, FixedLevels, maker, first, count * ranks.count)
            for maker, first in zip(each, firsts, strict=False)
        ]
    if (repeat := experiment.action_repeat) > 1:
        each = [functools.partial(_wrapped, ActionRepeat, maker, repeat) for maker in each]
    if exploration is not None and not works_on_whole_batches(exploration):
        each = [functools.partial(_wrapped, exploration, maker) for maker in each]
        exploration = None
    stepper: Stepper
    if experiment.env_mode == "async" and not first_only:
        stepper = WorkerProcesses(each, seed, experiment.async_env_mp_context)
    else:
        stepper = EnvGroup(each)
    if not vectorized and (rows := max(shape.rows for shape in stepper.shapes)) > 1:
        stepper.close()
        raise ConfigError(
            f"{setting} makes {rows} envs at once. Set Experiment.env_mode = 'already_vectorized'."
        )
    return EnvPool(stepper, seed, exploration, writer, length_range)


def pooled_metrics(experiment: Any, histories: Histories) -> dict[str, float]:
    """Over the episodes of all ranks. Every rank must call it."""
    returns, specials = zip(*experiment.ranks.gather(histories), strict=True)
    return experiment.policy_metrics(
        [history for mine in returns for history in mine],
        [history for mine in specials for history in mine],
    )


class Collector:
    """Takes `train_timesteps_per_epoch` steps in each training env. Episodes carry over."""

    def __init__(self, experiment: Any) -> None:
        self.experiment = experiment
        self._frames_counted: Counter[str] = Counter()
        self._steps_counted = 0

    @classmethod
    def make_envs(cls, run: Any, seed: int, writer: TrajectoryWriter | None) -> EnvPool:
        """The training envs. `writer` is None in a process that does not collect."""
        recording = (writer, run.trajectory_lengths)
        exploration = run.exploration_wrapper_type
        return build_pool(run, run.train_makers, "make_train_env", seed, exploration, *recording)

    def collect(self) -> dict[str, float]:
        """Gather and save one epoch's data, count its frames, and return its metrics."""
        run = self.experiment
        envs: EnvPool = run.train_envs
        if run.force_reset_train_envs_every and run.epoch % run.force_reset_train_envs_every == 0:
            envs.reset()
            run.hidden_state = None
        envs.weights_version = run.weights_version
        seed_torch(run.seed_for("collect", run.start_number, envs.steps))
        run.rollouts.seconds.clear()
        try:
            with run.dataset.while_collecting(run):
                run.hidden_state, histories = run.interact(
                    envs,
                    run.train_timesteps_per_epoch,
                    hidden_state=run.hidden_state,
                    sample=run.sample_actions_train,
                )
        finally:  # what was finished before a fault is good data
            envs.save_finished_trajs()
        for activity, seconds in run.rollouts.seconds.items():
            run.progress.clock.by_activity[activity] += seconds
        self.count_frames()
        return pooled_metrics(run, histories)

    def count_frames(self) -> None:
        run = self.experiment
        frames, steps = run.train_envs.frames_by_env_name(), run.train_envs.steps
        new = frames - self._frames_counted
        self.add_frames(
            Counter({k: n * run.action_repeat for k, n in new.items()}), steps - self._steps_counted
        )
        self._frames_counted, self._steps_counted = frames, steps

    def add_frames(self, frames: Counter[str], steps_per_env: int) -> None:
        """Every rank must call it, with its own new frames."""
        run = self.experiment
        news = run.ranks.gather((frames, steps_per_env))
        for new_frames, _ in news:
            run.progress.frames.update(new_frames)
        run.progress.steps_per_env += news[0][1]
