"""The phase of an epoch that gathers training data."""

import itertools
from collections import Counter, deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from amago_like.contract import State
from amago_like.engine.acting.pools import build_pool
from amago_like.engine.acting.predictions import predicted_and_real
from amago_like.engine.acting.worker import RolloutRequest
from amago_like.envs import EnvPool
from amago_like.envs.vector.histories import Histories
from amago_like.envs.vector.tally import OPENINGS_KEPT, Opening, StepSummary
from amago_like.loading import TrajectoryWriter

if TYPE_CHECKING:
    from amago_like.engine.run.setup import RunSetup
    from amago_like.experiment import Experiment

__all__ = ["Collector"]

_BATCHES_BETWEEN_COMPARISONS = 64  # of predicted and real returns
_RETURNS_KEPT = 32


def train_pool(
    run: "RunSetup", seed: int, writer: TrajectoryWriter | None, deferred: bool = False
) -> EnvPool:
    """Build envs that explore, and that record their trajectories for `writer`."""
    recording = (run.exploration_wrapper_type, writer, run.trajectory_lengths)
    makers, setting = run.train_makers, "make_train_env"
    envs = build_pool(
        run, makers, setting, seed, *recording, deferred=deferred, trains=run.collects
    )
    envs.truncated_is_done = run.truncated_is_done
    envs.is_as_configured = True
    return envs


def pooled_metrics(run: "Experiment", histories: Histories) -> dict[str, float]:
    """Summarize the episodes of all ranks, and note the longest. Every rank must call it."""
    by_rank = run.ranks.gather(histories)
    returns = [history for mine, _ in by_rank for history in mine]
    specials = [history for _, mine in by_rank for history in mine]
    lengths = [length for history in returns for length in getattr(history, "lengths", ())]
    run.progress.longest_episode = max([run.progress.longest_episode, *lengths])
    return run.policy_metrics(returns, specials)


class Collector:
    """Has the rollout worker take `train_timesteps_per_epoch` steps, and counts the frames.

    Attributes:
        latest_returns: The returns of this rank's latest training episodes.
    """

    def __init__(self, experiment: "Experiment") -> None:
        self.experiment = experiment
        self.latest_returns: deque[float] = deque(maxlen=_RETURNS_KEPT)
        self._summary: StepSummary | None = None
        self._openings: Sequence[Opening] = ()
        self._next_comparison = 1  # in batches

    @classmethod
    def make_envs(cls, run: "Experiment", seed: int, writer: TrajectoryWriter | None) -> EnvPool:
        """Build the training envs. `writer` is None in a process that does not collect."""
        # A lone env is built all the same, to find out whether a second copy can open beside it.
        second_core_steps = run.collects_ahead and run.parallel_actors > 1
        is_idle = second_core_steps or not run.collects or run.run_backends.collector is not None
        return train_pool(run, seed, writer, is_idle and run.env_mode != "already_vectorized")

    def collect(self) -> dict[str, float]:
        """Gather and save one epoch's data, count its frames, and return its metrics."""
        run, worker = self.experiment, self.experiment.rollout_worker
        request = self._request(run.epoch)
        result = worker.collect(run.train_envs, request, run.hidden_state, self._interact)
        self._summary = result.summary
        for history in result.histories[0]:
            self.latest_returns.extend(itertools.chain.from_iterable(history.data.values()))
        self._add_steps(*result.step_counts)
        for activity, seconds in result.seconds.items():
            run.progress.clock.by_activity[activity] += seconds
        worker.prefetch(run.train_envs, self._request(run.epoch + 1))
        return pooled_metrics(run, result.histories)

    def _request(self, epoch: int) -> RolloutRequest:
        run, period = self.experiment, self.experiment.force_reset_train_envs_every
        reset = bool(period and epoch % period == 0)
        steps = run.train_timesteps_per_epoch
        return RolloutRequest(steps, run.sample_actions_train, run.weights_version, reset)

    def _interact(
        self, envs: EnvPool, timesteps: int, hidden_state: State, sample: bool
    ) -> tuple[State, Histories]:
        """Step the envs within the dataset's hook, which may read the state on either side."""
        run = self.experiment
        run.hidden_state = hidden_state  # the worker drops it if it has reset the envs
        with run.data.while_collecting(run):
            run.hidden_state, histories = run.interact(
                envs, timesteps, hidden_state=run.hidden_state, sample=sample
            )
        return run.hidden_state, histories

    def take_step_metrics(self) -> dict[str, float]:
        """Return metrics of the steps that this process has collected since the last call."""
        run = self.experiment
        # There is no summary if a subclass has stepped the envs itself.
        metrics, openings = self._summary or run.train_envs.tally.take()
        self._summary = None
        self._openings = [*self._openings, *openings][-OPENINGS_KEPT:]
        if self._openings and run.progress.batches >= self._next_comparison:
            metrics |= predicted_and_real(run.policy, self._openings, run.DEVICE)
            self._openings = ()
            self._next_comparison = run.progress.batches + _BATCHES_BETWEEN_COMPARISONS
        return metrics

    def _add_steps(self, steps_by_name: Counter[str], steps_per_env: int) -> None:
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
