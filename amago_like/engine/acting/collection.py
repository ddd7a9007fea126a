"""The phase of an epoch that gathers training data."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from amago_like.engine.acting.pools import build_pool, pooled_metrics
from amago_like.engine.acting.predictions import predicted_and_real
from amago_like.engine.acting.worker import RolloutRequest
from amago_like.envs import EnvPool
from amago_like.envs.vector.tally import OPENINGS_KEPT, Opening
from amago_like.loading import TrajectoryWriter

if TYPE_CHECKING:
    from amago_like.engine.run.setup import RunSetup
    from amago_like.experiment import Experiment

__all__ = ["Collector"]

_BATCHES_BETWEEN_COMPARISONS = 64  # of predicted and real returns


def train_pool(
    run: "RunSetup", seed: int, writer: TrajectoryWriter | None, deferred: bool = False
) -> EnvPool:
    """Build envs that explore, and that record their trajectories for `writer`."""
    recording = (run.exploration_wrapper_type, writer, run.trajectory_lengths)
    envs = build_pool(run, run.train_makers, "make_train_env", seed, *recording, deferred=deferred)
    envs.truncated_is_done = run.truncated_is_done
    return envs


class Collector:
    """Has the rollout worker take `train_timesteps_per_epoch` steps, and counts the frames."""

    def __init__(self, experiment: "Experiment") -> None:
        self.experiment = experiment
        self._openings: Sequence[Opening] = ()
        self._next_comparison = 1  # in batches

    @classmethod
    def make_envs(cls, run: "Experiment", seed: int, writer: TrajectoryWriter | None) -> EnvPool:
        """Build the training envs. `writer` is None in a process that does not collect."""
        return train_pool(run, seed, writer, deferred=run.defers_train_envs)

    def collect(self) -> dict[str, float]:
        """Gather and save one epoch's data, count its frames, and return its metrics."""
        run, worker = self.experiment, self.experiment.rollout_worker
        request = self._request(run.progress.epoch)
        worker.prefetch(request)  # in the first epoch, nothing has been announced yet
        result = worker.collect(request, run.interact, lambda: run.data.while_collecting(run))
        self.count_frames()
        histories = ([], []) if result is None else result.histories
        if result is not None:
            for activity, seconds in result.seconds.items():
                run.progress.clock.by_activity[activity] += seconds
            worker.prefetch(self._request(run.progress.epoch + 1))
        return pooled_metrics(run, histories)

    def _request(self, epoch: int) -> RolloutRequest:
        run, period = self.experiment, self.experiment.force_reset_train_envs_every
        reset = bool(period and epoch % period == 0)
        steps = run.train_timesteps_per_epoch
        return RolloutRequest(steps, run.sample_actions_train, run.weights_version, reset)

    def take_step_metrics(self) -> dict[str, float]:
        """Return metrics of the steps that this process has collected since the last call."""
        run = self.experiment
        metrics, openings = run.rollout_worker.take_step_summary()
        self._openings = [*self._openings, *openings][-OPENINGS_KEPT:]
        if self._openings and run.progress.batches >= self._next_comparison:
            metrics |= predicted_and_real(run.policy, self._openings, run.DEVICE)
            self._openings = ()
            self._next_comparison = run.progress.batches + _BATCHES_BETWEEN_COMPARISONS
        return metrics

    def count_frames(self) -> None:
        """Add the rollout worker's new steps to the run's counters. Every rank must call it."""
        steps_by_name, steps_per_env = self.experiment.rollout_worker.take_step_counts()
        repeat = self.experiment.action_repeat
        frames = Counter({name: steps * repeat for name, steps in steps_by_name.items()})
        self.add_frames(frames, steps_per_env)

    def add_frames(self, frames: Counter[str], steps_per_env: int) -> None:
        """Add frames to the run's counters. Every rank must call it, with its own."""
        run = self.experiment
        by_rank = run.ranks.gather((frames, steps_per_env))
        for new_frames, _ in by_rank:
            run.progress.frames.update(new_frames)
        run.progress.steps_per_env += by_rank[0][1]
