"""The epoch loop, which every method shares."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from amago_like.engine.acting.second_core import BackgroundValidator, Parts, Validation
from amago_like.engine.callbacks.base import CallbackHost
from amago_like.engine.checkpoints.checkpointer import Checkpointer
from amago_like.engine.checkpoints.reading import CheckpointReader
from amago_like.engine.checkpoints.weights import load_weights
from amago_like.engine.distributed.exchange import LearnerStatus, Snapshot
from amago_like.engine.distributed.pacing import Pacing, PacingHost
from amago_like.engine.learning.flat import FlatLearner
from amago_like.engine.learning.learner import Learner
from amago_like.engine.learning.speedups import threads_for
from amago_like.engine.logging.reporting import MARGIN, SCORE, with_score
from amago_like.engine.logging.summary import time_metrics
from amago_like.engine.logging.tracking import plain_metrics
from amago_like.engine.run.budget import EvaluationBudget
from amago_like.engine.run.options import Options
from amago_like.engine.run.schedule import Interval
from amago_like.envs.vector.stand_ins import BorrowedEnvs
from amago_like.errors import warn
from amago_like.loading import Batch
from amago_like.system.seeding import seed_torch

__all__: list[str] = []

Metrics = dict[str, float]


class Phases(CallbackHost, PacingHost, Protocol):
    """The parts that the loop drives, and the methods of `Experiment` that a subclass overrides."""

    pacing: Pacing
    learner: Learner
    checkpointer: Checkpointer
    policy_aclr: nn.Module

    @property
    def run_seed(self) -> int: ...
    @property
    def is_sole_reader(self) -> bool: ...

    def evaluate_val(self) -> Metrics | None: ...
    def evaluate_final(self) -> Metrics: ...
    def collect_new_training_data(self) -> None: ...
    def init_dloaders(self) -> Iterable[Batch]: ...
    def train_step(self, batch: Batch, log_step: bool) -> dict[str, Any]: ...
    def save_checkpoint(self) -> None: ...
    def load_checkpoint_from_path(self, path: Path, is_accelerate_state: bool) -> None: ...
    def flush_trajectories(self) -> None: ...


class EpochLoop:
    """One call of `learn`. Options are read as they are needed, so a callback may change them."""

    def __init__(
        self, run: Phases, options: Options, may_fork_validation: Callable[[], bool]
    ) -> None:
        self._run, self._options, self._may_fork_validation = run, options, may_fork_validation
        self._background: BackgroundValidator | None = None
        self._progress, self._stopper, self._ranks = run.progress, run.stopper, run.ranks
        self._validations = Interval(options.val_interval if options.validates else None)
        self._checkpoints = Interval(options.ckpt_interval)
        self._budget = EvaluationBudget(run.evaluator, run.stopper)
        self._saved_at: tuple[int, ...] | None = None
        self._has_tried_to_confirm = False
        self._warned_of_override = self._fork_was_stuck = False

    def run(self, always_score: bool) -> Metrics:
        """Returns the final evaluation, which is empty if there was none."""
        run, stopper = self._run, self._stopper
        progress_bar = run.console.showing_progress(lambda: stopper.share_done)
        with progress_bar, self._progress.clock.running(), ExitStack() as self._helpers:
            if self._options.learns and not run.process_role.collects:
                self._publish()  # for actors to start from
            while not stopper.should_stop():
                self._progress.begin_epoch()
                self._epoch()
        run.flush_trajectories()
        return {} if run.process_role.follows else self._finish(always_score)

    def _epoch(self) -> None:
        run, options, progress, stopper = self._run, self._options, self._progress, self._stopper
        with self._saving_on_fault():
            if not progress.batches_in_epoch:  # otherwise a resumed run is already past these
                if options.always_load_latest:
                    run.pacing.follow_learner()
                if not stopper.reason:
                    self._validate_if_due()
                if not stopper.reason and progress.epoch >= options.start_collecting_at_epoch:
                    self._collect()
            if stopper.should_stop(mid_epoch=True):
                return
            ready = not run.process_role.follows and run.pacing.refresh_dataset()
        if ready and options.learns and progress.epoch >= options.start_learning_at_epoch:
            with ExitStack() as surroundings:
                for callback in run.callbacks:
                    surroundings.enter_context(callback.while_training(run))
                self._train()
        if not stopper.reason:
            self._end_epoch()

    @contextmanager
    def _saving_on_fault(self) -> Iterator[None]:
        """For phases that leave the agent alone, so that it is whole whatever goes wrong."""
        try:
            yield
        except Exception:
            if self._options.ckpt_interval:
                self._run.save_checkpoint()
            raise

    def _collect(self) -> None:
        run = self._run
        if self._options.collects:
            with run.rollout_worker.batching_writes(run.is_sole_reader):
                run.collect_new_training_data()

    def _train(self) -> None:
        run, options, progress, learner = (
            self._run,
            self._options,
            self._progress,
            self._run.learner,
        )
        clock, count = progress.clock, progress.batches_in_epoch + run.pacing.batches_due()
        with clock.timing("loading"):
            run.log(run.data.on_start_of_training(run), key="dataset")
        # Closing it stops the loader's workers, which a traceback would otherwise keep alive.
        batches = (batch for batch in run.init_dloaders())
        run.policy_aclr.train()
        timesteps = run.size_of_batches.timesteps_at_most(options.max_seq_len)
        with closing(batches), threads_for(run.policy.parameter_count, timesteps // 8):
            for index in range(progress.batches_in_epoch, count):
                with clock.timing("loading"):
                    batch = next(batches)
                log_step = progress.batches % options.log_interval == 0
                seed_torch(run.seed_for("update", progress.batches))
                # No gradient is left pending at an epoch's end, where checkpoints are made.
                learner.close_update = last = index + 1 == count
                with clock.timing("update"):
                    metrics = run.train_step(batch, log_step=log_step)
                progress.batches, progress.batches_in_epoch = progress.batches + 1, index + 1
                if log_step:
                    run.log(self._ranks.average(plain_metrics(metrics)), key="train-update")
                for callback in () if learner.mid_update else run.callbacks:
                    callback.after_update(run)
                run.console.tick()
                if not (last or learner.mid_update) and self._stops_between_updates():
                    break
        learner.settle()
        run.data.on_end_of_training(run)

    def _stops_between_updates(self) -> bool:
        if isinstance(self._run.learner, FlatLearner):  # its all-reduce is an update's only one
            return self._stopper.should_stop_seldom_asking()
        return self._stopper.should_stop(mid_epoch=True)

    def _end_epoch(self) -> None:
        run, progress = self._run, self._progress
        progress.epoch_finished = True
        for callback in run.callbacks:
            if callback.interval.due(progress, self._ranks):
                callback(run)
        run.log(time_metrics(progress, run.DEVICE), key="time")
        if self._checkpoints.due(progress, self._ranks):
            self._checkpoint()
        self._publish()

    def _finish(self, always_score: bool) -> Metrics:
        run, options, stopper, final = self._run, self._options, self._stopper, Metrics()
        if stopper.paused or (options.ckpt_interval and self._saved_at != self._progress.position):
            self._checkpoint()
        self._publish()
        scored = options.validates or (always_score and options.val_timesteps_per_epoch != 0)
        if scored and stopper.reason == "steps_per_run":  # the long evaluation waits for the end
            self._validate()
        if scored and not stopper.paused:
            if stopper.reason != "target_score" and run.has_env and run.evaluator.final_episodes:
                self._settle_policy()
            # The policy is fixed by now, so these episodes play no part in choosing it.
            with self._budget.until_time_is_up():
                final = run.evaluate_final()
            run.evaluator.final_scores = run.evaluator.episode_scores
            if not self._progress.has_own_scores:
                self._keep_if_best(run.evaluator.score(final))
        for callback in run.callbacks:
            if callback.at_end and not stopper.paused:
                callback(run)
        stopper.notice_late_signal()
        return final

    def _settle_policy(self) -> None:
        """Choose the weights that the run ends with, and whether their actions are sampled."""
        evaluator, progress, stopper = self._run.evaluator, self._progress, self._stopper
        sampled_before, trial = evaluator.samples_actions, Metrics()
        in_time = self._budget.until_time_is_up()
        with progress.clock.evaluating(), stopper.ignoring_deadline(), in_time:
            if evaluator.is_choice_stale or stopper.max_seconds == math.inf:
                trial = evaluator.choose_actions()
            took_best = self._has_earlier_best() and self._take_best(trial or evaluator.trial())
        if took_best or evaluator.samples_actions != sampled_before:
            if self._options.ckpt_interval:
                self._checkpoint()
            self._publish()

    def _has_earlier_best(self) -> bool:
        progress = self._progress
        exists = progress.best_score > -math.inf and not progress.has_own_scores
        return self._run.evaluator.end_with_best and self._ranks.from_main(exists)

    def _take_best(self, latest_trial: Metrics) -> bool:
        """Load the best checkpoint if it wins a fresh trial, since its score may have been luck."""
        run, progress, evaluator = self._run, self._progress, self._run.evaluator
        score = evaluator.score(latest_trial)
        margin = latest_trial.get(MARGIN, math.inf)
        if score is None or not self._ranks.from_main(progress.best_score > score + margin):
            return False
        path = run.folder.best / "policy.pt"
        latest, sampled = copy.deepcopy(run.policy.state_dict()), progress.sampling_is_better
        load_weights(run.policy, CheckpointReader(run.folder, self._ranks).weights_at(path), path)
        rival = evaluator.score(evaluator.choose_actions() or evaluator.trial())
        run.policy.load_state_dict(latest)
        if not self._ranks.from_main(rival is not None and rival > score + margin):
            progress.sampling_is_better = sampled
            return False
        run.console.say("The policy has fallen behind the best one, which takes its place.")
        run.load_checkpoint_from_path(path, False)
        return True

    def _validate_if_due(self) -> None:
        if self._background is None and not self._fork_was_stuck and self._may_fork_validation():
            self._background = BackgroundValidator(self._run.evaluator)
            self._helpers.callback(self._background.close)
        if (background := self._background) is None:
            if self._validation_due():
                self._validate()
            return
        if validation := background.finished():
            self._take(validation)
        if self._stopper.reason:
            return
        if background.is_stuck:
            warn("The process that validates is stuck, so this one validates from now on.")
            background.close()
            self._background, self._fork_was_stuck = None, True
        wanted = background.is_free and self._progress.updates
        if wanted and self._validations.due(self._progress, self._ranks):
            background.begin(copy.deepcopy(self._run.checkpointer.parts()))

    def _take(self, validation: Validation) -> None:
        """It is logged, and its policy kept if best, as of the moment that it began."""
        run, progress = self._run, self._progress
        run.evaluator.last_validation = validation.metrics
        run.evaluator.episode_scores = validation.episode_scores
        progress.sampling_is_better, progress.actions_compared_at = validation.choice_of_actions
        score = run.evaluator.score(validation.metrics)
        self._budget.note_background_validation(
            validation.seconds, validation.expected_final_seconds
        )
        with progress.clock.evaluating():
            latest = Snapshot.of(run.policy, LearnerStatus())
            with progress.as_of(validation.parts["progress"]):
                validation.weights.load_into(run.policy)
                try:
                    run.log(with_score(validation.metrics, score), key="val")
                    self._keep_if_best(score, validation.parts)
                finally:
                    latest.load_into(run.policy)
            self._confirm(score)

    def _validation_due(self) -> bool:
        affordable = self._budget.allows_validation(self._progress.updates)
        if self._options.validates:
            if isinstance(envs := getattr(self._run.val_envs, "stepper", None), BorrowedEnvs):
                affordable &= envs.may_interrupt(self._run.evaluator.max_episode_steps)
            affordable = self._ranks.from_main(affordable)  # ranks differ in clocks and episodes
        return affordable and self._validations.due(self._progress, self._ranks)

    def _validate(self) -> None:
        with self._progress.clock.evaluating():
            with self._budget.validation():
                score = self._validation_score()
            self._keep_if_best(score)
            self._confirm(score)

    def _confirm(self, score: float | None) -> None:
        """Stop the run if a validation has reached the target, and more episodes bear that out."""
        run, target = self._run, self._options.target_score
        if score is None or target is None or score < target:
            return
        margin = 0.0
        with self._budget.confirmation(), run.evaluator.deciding():
            if self._progress.has_own_scores:
                score = self._validation_score()
            elif run.evaluator.final_episodes:
                metrics = run.evaluate_final()
                score, margin = run.evaluator.score(metrics), metrics.get(MARGIN, 0.0)
        # The final score should bear this out, and with tries enough luck alone would pass. So the
        # first try must clear the target by half of its 95% margin, and later ones by all of it.
        lead = margin if self._has_tried_to_confirm else margin / 2
        if score is not None and score >= target + lead:
            self._stopper.stop("target_score")
        self._has_tried_to_confirm = True

    def _validation_score(self) -> float | None:
        """The built-in validation's; or else what an override of `evaluate_val` returns or logs."""
        run, options, evaluator = self._run, self._options, self._run.evaluator
        evaluator.last_validation = None
        with run.tracker.capturing() as panels:
            returned = run.evaluate_val()
        if evaluator.last_validation is not None:
            return self._ranks.from_main(evaluator.score(evaluator.last_validation))
        metrics = panels.get("val", {})
        metrics |= plain_metrics(dict(returned) if isinstance(returned, Mapping) else {})
        score = self._ranks.from_main(
            metrics[SCORE] if SCORE in metrics else evaluator.score(metrics)
        )
        self._progress.has_own_scores |= score is not None
        silent = not self._progress.has_own_scores
        if silent and (options.ckpt_interval or options.target_score is not None):
            score = evaluator.score(evaluator.validate())
            if score is not None and not self._warned_of_override:
                self._warned_of_override = True
                warn(
                    "evaluate_val gave no score, so the usual validation runs too, for "
                    f"target_score and the best checkpoint. Return {{'{SCORE}': x}} to skip it."
                )
        return score

    def _keep_if_best(self, score: float | None, parts: Parts | None = None) -> None:
        if score is not None and score >= self._progress.best_score and self._options.ckpt_interval:
            self._progress.best_score = float(score)
            parts = parts and parts | {"progress": self._progress.state_dict()}
            self._run.checkpointer.save_as_best(self._run.run_seed, parts)

    def _checkpoint(self) -> None:
        run = self._run
        if run.process_role.follows:
            return
        run.save_checkpoint()
        self._saved_at = self._progress.position
        for callback in sorted(run.callbacks, key=lambda one: one.reads_checkpoints):
            callback.after_checkpoint(run, run.folder.state_of(self._progress.epoch))

    def _publish(self) -> None:
        if self._options.always_save_latest:
            self._run.write_latest_policy()
