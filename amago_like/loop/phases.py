"""The phases of an epoch, which `Experiment.learn` calls in order."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any

from amago_like.engine.learning.flat import FlatLearner
from amago_like.engine.learning.speedups import threads_for
from amago_like.engine.logging import summary
from amago_like.engine.logging.tracking import plain_metrics
from amago_like.engine.run.schedule import Interval
from amago_like.engine.run.stopping import Limits
from amago_like.loading import Batch
from amago_like.loop.validation import Validator
from amago_like.nets.layers.deferred import deferring_modules
from amago_like.system.files import write_json
from amago_like.system.seeding import seed_torch

if TYPE_CHECKING:
    from amago_like.experiment import Experiment

_HEARTBEAT_SECONDS = 2.0  # how often a waiting learner shows its actors that it is alive

# An update is given threads as if its batch were this many times smaller than an acting step's.
_UPDATE_WORK_DIVISOR = 8


class Phases:
    """Decides whether each phase is due, and calls the experiment's hooks for it.

    It lasts for one call of `learn`. It reads options as it needs them, so a callback may change
    them. Every rank goes through the same phases.
    """

    def __init__(self, run: "Experiment") -> None:
        self._run, self._progress, self._stopper = run, run.progress, run.stopper
        self._checkpoints = Interval(run.ckpt_interval)
        self._saved_at: tuple[int, ...] | None = None
        self._during_epochs = ExitStack()
        self._had_finished = False
        self._data_metrics: dict[str, Any] = {}

    @contextmanager
    def running(self, started_at: float) -> Iterator["Phases"]:
        """Enforce the run's limits on a block, and record an error of it in summary.json."""
        run = self._run
        run.ranks.on_main(run.claim.take)
        minutes = run.max_minutes and run.max_minutes - run.minutes_kept(run)
        limits = Limits(run.epochs, run.budget, minutes, run.steps_per_run, started_at)
        with ExitStack() as stack:
            stack.enter_context(run.tracker.watching())
            stack.enter_context(run.ranks.translate_distributed_errors())
            stack.enter_context(run.stopper.enforcing(limits))
            self._had_finished = self._load_outcome_if_finished()
            if run.owns_folder and not self._had_finished:
                run.folder.summary.unlink(missing_ok=True)  # a kill must not leave a stale one
                stack.enter_context(summary.noting_failure(run.folder, lambda _: self._outcome({})))
            stack.enter_context(self._during_epochs)
            if not self._had_finished:
                self._prepare_epochs()
            yield self

    def _load_outcome_if_finished(self) -> bool:
        run = self._run
        if not run.resumed:
            return False
        earlier = run.ranks.on_main(lambda: summary.summary_at(run.progress, run.folder))
        if not (earlier and summary.still_finished(earlier, run.stopper, run.target_score)):
            return False
        run.console.say(f"This run has already finished ({earlier['stopped_by']}).")
        run.outcome = earlier
        return True

    def _prepare_epochs(self) -> None:
        run, stack = self._run, self._during_epochs
        self._validator = Validator(run)
        stack.enter_context(run.console.showing_progress(lambda: run.stopper.share_done))
        stack.enter_context(run.progress.clock.running())
        stack.callback(self._validator.close)
        if run.learns and not run.collects:
            self.publish_weights()  # for actors to start from

    def begin_epoch(self) -> bool:
        """Move on to the next epoch. Return False if the run is over."""
        if self._had_finished or self._stopper.should_stop():
            return False
        self._progress.begin_epoch()
        return True

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """Save a checkpoint if the block fails. The block must not change the agent."""
        try:
            yield
        except Exception:
            if self._run.ckpt_interval:
                self._run.save_checkpoint()
            raise

    @property
    def _skips_to_training(self) -> bool:
        """Whether the run is stopping, or has resumed in the middle of an epoch's training."""
        return bool(self._stopper.reason or self._progress.batches_in_epoch)

    def load_latest_weights(self) -> None:
        """Load new weights. An actor also waits here while it is ahead, and stops when told."""
        run, pacing = self._run, self._run.pacing
        if not run.always_load_latest or self._skips_to_training:
            return
        while True:
            if run.ranks.any(pacing.weights.has_new_weights()):
                run.read_latest_policy()
            if not run.process_role.follows:
                return
            if run.ranks.any(pacing.learner_has_ended):
                self._stopper.stop("learner_finished")
            must_wait = pacing.actor_must_wait(run.train_envs.writer)
            if self._stopper.should_stop() or not run.ranks.any(must_wait):
                break
            pacing.wait_for_learner()
        run.log({"Policy Age (seconds)": pacing.check_policy_age()}, key="actor")

    def validate(self) -> None:
        if not self._skips_to_training:
            self._validator.validate_if_due()

    def should_collect(self) -> bool:
        has_begun = self._progress.epoch >= self._run.start_collecting_at_epoch
        return self._run.collects and has_begun and not self._skips_to_training

    def refresh_dataset(self) -> bool:
        """Take in the new data, waiting for actors if need be. Return whether there is enough."""
        run = self._run
        if self._stopper.should_stop(mid_epoch=True) or run.process_role.follows:
            return False
        is_ready = self._take_in_data()
        if run.learns and not is_ready:
            if run.pacing.is_fed_by_actors:
                is_ready = self._wait_for_actors()
            elif run.collects and not self._progress.batches:
                run.pacing.note_idle_epoch()
        run.log(self._data_metrics, key="dataset")
        return is_ready

    def _take_in_data(self) -> bool:
        run = self._run
        run.run_backends.supervise()
        self._data_metrics = dict(run.data.on_end_of_collection(experiment=run) or {})
        self._data_metrics |= run.pacing.count_arrivals()
        return not run.ranks.any(run.pacing.learner_is_ahead or not run.data.ready_for_training)

    def _wait_for_actors(self) -> bool:
        """Return True once there is data to train on, or False if the run stops first."""
        run, pacing = self._run, self._run.pacing
        if not self._progress.batches:
            run.console.say(f"Waiting for trajectories to train on in {run.data.save_new_trajs_to}")
        is_ready, published_at, published_frames = False, -math.inf, 0
        pacing.is_waiting = True
        while not (is_ready or self._stopper.should_stop()):
            frames, now = self._progress.frames.total(), time.monotonic()
            if frames != published_frames or now - published_at > _HEARTBEAT_SECONDS:
                published_at, published_frames = now, frames
                self.publish_weights()
            pacing.wait_for_actors()
            is_ready = self._take_in_data()
        pacing.is_waiting = False
        self.publish_weights()
        return is_ready

    def train(self) -> None:
        run = self._run
        if not run.learns or self._progress.epoch < run.start_learning_at_epoch:
            return
        with ExitStack() as stack:
            for callback in run.callbacks:
                stack.enter_context(callback.while_training(run))
            self._train_on_batches()
            run.learner.settle()
            for module in deferring_modules(run.policy):
                module.report()
            run.data.on_end_of_training(run)

    def _train_on_batches(self) -> None:
        run, clock = self._run, self._progress.clock
        count = run.pacing.batches_due()
        with clock.timing("loading"):
            run.log(run.data.on_start_of_training(run), key="dataset")
        if run.train_timesteps_per_epoch and self._progress.frames.total():  # or they are logs
            run.policy.on_collected_data()
        # Closing this generator stops the loader's workers, which a traceback would keep alive.
        batches = (batch for batch in run.init_dloaders())
        run.policy_aclr.train()
        timesteps = run.size_of_batches.timesteps_at_most(run.max_seq_len) // _UPDATE_WORK_DIVISOR
        with closing(batches), threads_for(run.policy.parameter_count, timesteps):
            for number in range(1, count + 1):
                with clock.timing("loading"):
                    batch = next(batches)
                self._train_on(batch, is_last=number == count)
                if number < count and self._stops_between_updates():
                    break

    def _train_on(self, batch: Batch, is_last: bool) -> None:
        run, progress = self._run, self._progress
        log_step = progress.batches % run.log_interval == 0
        seed_torch(run.seed_for("update", progress.batches))
        # No gradient may be left pending at an epoch's end, where checkpoints are made.
        run.learner.close_update = is_last
        with progress.clock.timing("update"):
            metrics = run.train_step(batch, log_step=log_step)
        progress.batches += 1
        progress.batches_in_epoch += 1
        if log_step:
            run.log(run.ranks.average(plain_metrics(metrics)), key="train-update")
        if not run.learner.mid_update:
            for callback in run.callbacks:
                callback.after_update(run)
        run.console.tick()

    def _stops_between_updates(self) -> bool:
        if self._run.learner.mid_update:
            return False
        if isinstance(self._run.learner, FlatLearner):  # it needs only one all-reduce an update
            return self._stopper.should_stop_seldom_asking()
        return self._stopper.should_stop(mid_epoch=True)

    def end_epoch(self) -> bool:
        """Mark the epoch as finished. Return False if a stop has cut it short."""
        if self._stopper.reason:
            return False
        self._progress.epoch_finished = True
        return True

    def run_callbacks(self) -> None:
        run = self._run
        for callback in run.callbacks:
            if callback.interval.due(run.progress, run.ranks):
                callback(run)
        run.log(summary.time_metrics(run.progress, run.DEVICE), key="time")

    def checkpoint(self) -> None:
        if self._checkpoints.due(self._progress, self._run.ranks):
            self._save()

    def _save(self) -> None:
        run = self._run
        if run.process_role.follows:
            return
        run.save_checkpoint()
        run.ranks.require_same_weights(run.policy.trainable_params)
        self._saved_at = self._progress.position
        for callback in sorted(run.callbacks, key=lambda one: one.reads_checkpoints):
            callback.after_checkpoint(run, run.folder.state_of(self._progress.epoch))

    def publish_weights(self) -> None:
        if self._run.always_save_latest:
            self._run.write_latest_policy()

    def finish(self) -> None:
        """Save the run, evaluate its final policy, and write summary.json."""
        run, stopper = self._run, self._stopper
        if self._had_finished:
            return
        self._during_epochs.close()
        run.flush_trajectories()
        if run.process_role.follows:
            return
        if stopper.paused or (run.ckpt_interval and self._saved_at != self._progress.position):
            self._save()
        self.publish_weights()
        final_metrics = self._evaluate_final_policy()
        for callback in run.callbacks:
            if callback.at_end and not stopper.paused:
                callback(run)
        stopper.notice_late_signal()
        run.outcome = self._outcome(final_metrics)
        if run.owns_folder:
            write_json(run.folder.summary, run.outcome)
            run.report_unused_bindings()

    def _evaluate_final_policy(self) -> dict[str, float]:
        run, stopper = self._run, self._stopper
        if not (run.validates or (run.always_score and run.val_timesteps_per_epoch != 0)):
            return {}
        if stopper.reason == "steps_per_run":  # the long evaluation waits for the real end
            self._validator.validate()
        if stopper.paused:
            return {}
        if stopper.reason != "target_score" and self._validator.choose_final_policy():
            if run.ckpt_interval:
                self._save()
            self.publish_weights()
        return self._validator.evaluate_final()

    def _outcome(self, final_metrics: dict[str, float]) -> dict[str, Any]:
        run = self._run
        logged_bytes = run.tracker.state_dict()["bytes"]
        return summary.summarize_run(run, run.stopper, run.evaluator, final_metrics, logged_bytes)
