"""Keeps training in step with collecting, within a process or between a learner and actors."""

import math
import os
import time
from collections import Counter
from typing import Any, NamedTuple

from amago_like.engine.distributed.exchange import DiskWeights, LearnerStatus
from amago_like.engine.run.setup import RunSetup
from amago_like.envs import EnvPool
from amago_like.errors import ConfigError, warn
from amago_like.loading import TrajectoryWriter
from amago_like.loading.replay.arrivals import add_marks
from amago_like.settings import NonNegative, Positive, configurable

__all__ = ["Pacing"]

_POLL_SECONDS = 0.02
_IDLE_EPOCHS_BEFORE_WARNING = 50


class _Files(NamedTuple):
    """What an actor has written, and the time in the name of the last file."""

    time: float
    frames: int
    trajectories: int


@configurable("engine")
class Pacing:
    """The replay ratio is timesteps trained on, divided by steps in the actors' files.

    It is checked between epochs, so it can pass a bound by one epoch of each process. If neither
    bound is given, both are `Experiment.train_ratio`.

    Args:
        min_replay_ratio: Actors wait while the replay ratio is below this.
        max_replay_ratio: The learner waits while the replay ratio is above this.
        stale_seconds: Either side warns when the other has been silent this long.
        max_lag_epochs: Policy lag, in the learner's epochs, above which it warns.
        restart_seconds: An actor that starts in a finished run waits this long for a learner
            to take it up again.

    Attributes:
        weights: The file through which a learner's weights and status reach its actors.
        status: The status that came with the weights that this process last loaded.
        is_waiting: This learner needs more data before it can go on.
    """

    def __init__(
        self,
        experiment: RunSetup,
        min_replay_ratio: Positive | None = None,
        max_replay_ratio: Positive | None = None,
        stale_seconds: Positive = 60.0,
        max_lag_epochs: Positive = 50.0,
        restart_seconds: NonNegative = 15.0,
    ) -> None:
        if min_replay_ratio is None and max_replay_ratio is None:
            min_replay_ratio = max_replay_ratio = experiment.train_ratio
        self._min_ratio, self._max_ratio = min_replay_ratio or 0.0, max_replay_ratio or math.inf
        if self._min_ratio > self._max_ratio:
            raise ConfigError("Pacing.min_replay_ratio must not exceed max_replay_ratio.")
        self._run, self._stale_seconds = experiment, stale_seconds
        self._max_lag_epochs, self._restart_seconds = max_lag_epochs, restart_seconds
        self.weights, self.is_waiting = DiskWeights(experiment.folder.latest), False
        self.status: LearnerStatus | None = None
        self._heard_at = time.monotonic()
        self._saw_learner_at_work = False
        self._warned_of: set[str] = set()
        self._written, self._uncounted = _Files(0, 0, 0), list[_Files]()
        self._frames_counted: Counter[str] = Counter()
        self._idle_epochs = 0
        # In timesteps, so that a replay ratio changed on resume applies only to new data.
        self._replay_offset = 0.0

    # The learner's side

    @property
    def _steps_collected(self) -> int:
        return self._run.progress.frames.total() // self._run.action_repeat

    @property
    def _batch_timesteps(self) -> float:
        """The mean size of a batch so far, over all ranks. Short episodes make short windows."""
        run = self._run
        if run.progress.batches:
            return run.progress.trained_timesteps / run.progress.batches
        return run.size_of_batches.timesteps_at_most(run.max_seq_len) * run.ranks.count

    @property
    def _steps_replayed(self) -> int:
        """The timesteps that count towards the ratio. They are negative during pretraining."""
        run = self._run
        pretraining = run.pretrain_updates * run.batches_per_update * self._batch_timesteps
        return run.progress.trained_timesteps - round(pretraining + self._replay_offset)

    @property
    def _timesteps_owed(self) -> float:
        ratio = self._run.train_ratio
        return ratio * self._steps_collected - self._steps_replayed if ratio else 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"timesteps_owed": float(self._timesteps_owed)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Apply a changed ratio only from here on. `Progress` must be restored first."""
        self._replay_offset = 0.0
        if self._run.train_ratio and self._run.progress.batches:
            self._replay_offset = state["timesteps_owed"] - self._timesteps_owed

    def batches_due(self) -> int:
        """Return the batches left in this epoch. The counters decide, so a resume agrees."""
        run, progress = self._run, self._run.progress
        if run.paces_training:
            batches = max(0, int(self._timesteps_owed // self._batch_timesteps))
            return batches - batches % run.batches_per_update
        done = 0 if progress.epoch_finished else progress.batches_in_epoch
        is_first_epoch = progress.batches == done
        pretraining = run.pretrain_updates * run.batches_per_update if is_first_epoch else 0
        return max(0, run.train_batches_per_epoch + pretraining - done)

    @property
    def is_fed_by_actors(self) -> bool:
        return not self._run.collects and self._run.data.save_new_trajs_to is not None

    @property
    def learner_is_ahead(self) -> bool:
        allowed = self._max_ratio * self._steps_collected
        return self.is_fed_by_actors and self._steps_replayed > allowed

    def wait_for_actors(self) -> None:
        self._wait(f"No new data has come to {self._run.data.save_new_trajs_to}", "an actor")

    def own_status(self, finished: bool = False) -> LearnerStatus:
        run, progress = self._run, self._run.progress
        counts_files = run.data.arrivals is not None and not run.collects
        return LearnerStatus(
            updates=progress.updates,
            frames=self._steps_collected,
            trained_timesteps=max(0, self._steps_replayed),
            file_marks=(progress.file_marks or {}) if counts_files else None,
            waiting=self.is_waiting,
            finished=finished,
        )

    def count_only_later_files(self) -> None:
        """Skip the files up to a restored checkpoint, whose counters already hold their frames."""
        arrivals = self._run.data.arrivals
        if arrivals is not None:
            arrivals.counted_until = self._run.progress.files_counted_until
            arrivals.marks = arrivals.marks | (self._run.progress.file_marks or {})
            self._frames_counted = arrivals.frames.copy()

    def count_files_as_collected(self) -> None:
        """Mark a trainer's own files as counted, in case the run is resumed as a learner."""
        run, folder = self._run, self._run.data.save_new_trajs_to
        if run.collects and folder is not None and os.path.isdir(folder):
            run.progress.file_marks = add_marks({}, sorted(os.listdir(folder)))

    def count_arrivals(self) -> dict[str, float]:
        """Count the frames in the actors' new files, and return the policy lag and replay ratio."""
        run, progress = self._run, self._run.progress
        if not self.is_fed_by_actors or run.data.arrivals is None:
            return {}
        arrivals = run.ranks.from_main(run.data.arrivals)
        new_frames = arrivals.frames - self._frames_counted
        if new_frames:
            self._frames_counted = arrivals.frames.copy()
            progress.frames.update({name: n * run.action_repeat for name, n in new_frames.items()})
            self._note_contact()
        progress.file_marks = dict(arrivals.marks)
        if not arrivals.frames:  # a fixed dataset, or no actor yet
            return {}
        self._warn_of_silence("No new data has come", "an actor")
        lag = max(0, progress.updates - max(0, arrivals.latest_weights_version))
        updates_per_epoch = run.train_batches_per_epoch / run.batches_per_update
        if new_frames and lag > self._max_lag_epochs * updates_per_epoch:
            self._warn_once("lag", f"Policy lag: new data comes from weights {lag} updates old.")
        return {
            "Policy Lag (updates)": lag,
            "Replay Ratio": progress.trained_timesteps / max(1, self._steps_collected),
        }

    def note_idle_epoch(self) -> None:
        """Warn if a trainer has gone many epochs without enough data for its first batch."""
        self._idle_epochs += 1
        if self._idle_epochs >= min(_IDLE_EPOCHS_BEFORE_WARNING, self._run.epochs):
            self._warn_once(
                "idle",
                f"After {self._idle_epochs} epochs there is still too little to train on. If "
                "episodes are long, set DiskTrajDataset.sample_open_episodes = True; else lower "
                "dset_min_size.",
            )

    # An actor's side

    def on_learner_status(self, status: LearnerStatus, envs: EnvPool) -> None:
        """Take note of what came with freshly loaded weights. `envs` are the training envs."""
        if self._run.process_role.follows:
            if self.status is None:
                # A late joiner anneals as if it had collected all the frames so far itself.
                steps = status.frames // envs.num_envs
                envs.set_exploration_steps(max(steps, self._run.progress.steps_per_env))
            if envs.writer is not None:
                self._note_own_files(envs.writer)
                marks = status.file_marks
                counted = math.inf if marks is None else marks.get(envs.writer.token, 0.0)
                self._uncounted = [file for file in self._uncounted if file.time > counted]
        self.status = status
        self._saw_learner_at_work |= not status.finished
        self._note_contact()

    def _note_own_files(self, writer: TrajectoryWriter) -> None:
        _, frames, trajectories = self._written
        if writer.frames_written > frames:
            new = (writer.frames_written - frames, writer.trajectories_written - trajectories)
            self._uncounted.append(_Files(writer.last_file_time, *new))
            self._written = _Files(0, writer.frames_written, writer.trajectories_written)

    @property
    def learner_has_ended(self) -> bool:
        """Whether the learner has finished, and is not expected to take the run up again."""
        finished = self.status is not None and self.status.finished
        return finished and (self._saw_learner_at_work or self._silence > self._restart_seconds)

    def actor_must_wait(self, writer: TrajectoryWriter | None) -> bool:
        """Return whether the learner has no use yet for more of this actor's data."""
        if writer is not None:
            self._note_own_files(writer)
        status = self.status or LearnerStatus()
        buffer_size = getattr(self._run.data, "dset_max_size", math.inf)
        if status.finished or sum(file.trajectories for file in self._uncounted) >= buffer_size:
            return True  # nobody is evicting, so more would only fill the disk
        frames = status.frames + sum(file.frames for file in self._uncounted)
        is_wanted = status.waiting and not self._uncounted
        return status.trained_timesteps < self._min_ratio * frames and not is_wanted

    def wait_for_learner(self) -> None:
        self._wait("No new weights have been published", "the learner")

    def check_policy_age(self) -> float:
        """Return the seconds since new weights came, with a warning if that is too long."""
        self._warn_of_silence("Policy lag: no new weights have been published", "the learner")
        return self._silence

    # Both sides

    @property
    def _silence(self) -> float:
        return time.monotonic() - self._heard_at

    def _note_contact(self) -> None:
        self._heard_at = time.monotonic()
        self._warned_of.discard("silence")

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            warn(message)

    def _warn_of_silence(self, problem: str, other_side: str) -> None:
        if self._silence > self._stale_seconds:
            question = f"Is {other_side} running?"
            self._warn_once("silence", f"{problem} for {self._silence:.0f} seconds. {question}")

    def _wait(self, problem: str, other_side: str) -> None:
        self._warn_of_silence(problem, other_side)
        with self._run.progress.clock.timing("waiting"):
            time.sleep(_POLL_SECONDS)
