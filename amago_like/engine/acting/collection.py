"""The phase that gathers training data."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from amago_like.engine.acting.pools import ActingHost, build_pool, pooled_metrics
from amago_like.engine.acting.predictions import predicted_and_real
from amago_like.engine.acting.worker import RolloutWorker
from amago_like.engine.run.role import Backends
from amago_like.envs import EnvPool
from amago_like.envs.makers import EnvMaker
from amago_like.envs.vector.tally import OPENINGS_KEPT, Opening, StepSummary
from amago_like.loading import TrajectoryWriter

__all__ = ["Collector"]

_BATCHES_BETWEEN = 64  # comparisons of predicted and real returns


class CollectorHost(ActingHost, Protocol):
    """The `Experiment`, as far as the built-in collectors use it."""

    train_timesteps_per_epoch: int
    sample_actions_train: bool
    force_reset_train_envs_every: int | None
    exploration_wrapper_type: Callable[..., Any] | None
    start_number: int
    train_envs: EnvPool
    rollout_worker: RolloutWorker
    run_backends: Backends
    defers_train_envs: bool

    @property
    def backends(self) -> Backends: ...
    @property
    def train_makers(self) -> EnvMaker | Sequence[EnvMaker]: ...
    @property
    def trajectory_lengths(self) -> tuple[int, int]: ...


def train_pool(
    run: CollectorHost, seed: int, writer: TrajectoryWriter | None, deferred: bool = False
) -> EnvPool:
    recording = (run.exploration_wrapper_type, writer, run.trajectory_lengths)
    return build_pool(run, run.train_makers, "make_train_env", seed, *recording, deferred=deferred)


class Collector:
    """Has the rollout worker take `train_timesteps_per_epoch` steps, and counts the frames."""

    _openings: Sequence[Opening] = ()
    _next_comparison = 1  # in batches

    def __init__(self, experiment: CollectorHost) -> None:
        self.experiment = experiment
        self._frames_counted: Counter[str] = Counter()
        self._steps_counted = 0

    @classmethod
    def make_envs(cls, run: CollectorHost, seed: int, writer: TrajectoryWriter | None) -> EnvPool:
        """The training envs. `writer` is None in a process that does not collect."""
        return train_pool(run, seed, writer, deferred=run.defers_train_envs)

    def collect(self) -> dict[str, float]:
        """Gather and save one epoch's data, count its frames, and return its metrics."""
        run, period = self.experiment, self.experiment.force_reset_train_envs_every
        if period and run.progress.epoch % period == 0:
            run.rollout_worker.reset()
        steps, sample = run.train_timesteps_per_epoch, run.sample_actions_train
        try:
            rollout = run.rollout_worker.collect(
                steps,
                sample,
                run.weights_version,
                run.interact,
                lambda: run.data.while_collecting(run),
            )
        finally:  # what was finished before a fault is good data
            run.train_envs.save_finished_trajs()
        for activity, seconds in rollout.seconds.items():
            run.progress.clock.by_activity[activity] += seconds
        self.count_frames()
        return pooled_metrics(run, rollout.histories)

    def take_step_metrics(self) -> dict[str, float]:
        """Of this process's steps since the last call."""
        run = self.experiment
        metrics, openings = self._take_steps()
        self._openings = [*self._openings, *openings][-OPENINGS_KEPT:]
        if self._openings and run.progress.batches >= self._next_comparison:
            metrics |= predicted_and_real(run.policy, self._openings, run.DEVICE)
            self._openings, self._next_comparison = (), run.progress.batches + _BATCHES_BETWEEN
        return metrics

    def _take_steps(self) -> StepSummary:
        return self.experiment.train_envs.tally.take()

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
        by_rank = run.ranks.gather((frames, steps_per_env))
        for new_frames, _ in by_rank:
            run.progress.frames.update(new_frames)
        run.progress.steps_per_env += by_rank[0][1]
