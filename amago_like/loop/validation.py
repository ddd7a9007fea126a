"""When a run validates, and what it does with the score: keep the best, or stop at a target."""

import copy
import math
import statistics
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from amago_like.engine.checkpoints.reading import CheckpointReader
from amago_like.engine.checkpoints.weights import load_weights
from amago_like.engine.distributed.exchange import Snapshot
from amago_like.engine.games.lineup import plays_itself
from amago_like.engine.logging.reporting import MARGIN, SCORE, with_score
from amago_like.engine.logging.tracking import plain_metrics
from amago_like.engine.run.schedule import Interval
from amago_like.envs.vector.stand_ins import BorrowedEnvs
from amago_like.errors import warn
from amago_like.loop.background import BackgroundValidator, Parts, Validation
from amago_like.loop.budget import EvaluationBudget

if TYPE_CHECKING:
    from amago_like.experiment import Experiment

Metrics = dict[str, float]

# Of the way from the worst training returns to the target. Exploration keeps them below the score.
_NEAR = 0.7
_MOST_CONFIRMATIONS = 4


class Validator:
    """Schedules the experiment's `evaluate_val` and `evaluate_final`, for one call of `learn`."""

    def __init__(self, run: "Experiment") -> None:
        self._run, self._progress, self._ranks = run, run.progress, run.ranks
        self._interval = Interval(run.val_interval if run.validates else None)
        self._budget = EvaluationBudget(run.evaluator, run.stopper)
        self._background: BackgroundValidator | None = None
        self._worst_return = math.inf
        self._fork_was_stuck = self._has_warned_of_override = False

    def close(self) -> None:
        if self._background is not None:
            self._background.close()
            self._background = None

    def validate_if_due(self) -> None:
        run = self._run
        if not (self._background or self._fork_was_stuck) and BackgroundValidator.suits(run):
            self._background = BackgroundValidator(run)
        if self._background is not None:
            self._validate_in_background(self._background)
        elif self._can_afford_validation() and self._interval.due(self._progress, self._ranks):
            self.validate()

    def _can_afford_validation(self) -> bool:
        run = self._run
        if not run.validates:
            return False
        self._budget.note_training(self._episode_seconds(), self._is_near_target())
        affordable = self._budget.allows_validation(self._progress.updates)
        envs = getattr(run.val_envs, "stepper", None)
        if isinstance(envs, BorrowedEnvs):
            affordable &= envs.may_interrupt(run.evaluator.max_episode_steps)
        return self._ranks.from_main(affordable)  # ranks differ in their clocks and episodes

    def _episode_seconds(self) -> float:
        """Return how long the training envs take to play one long episode each."""
        run, progress = self._run, self._progress
        seconds = sum(progress.clock.by_activity.get(name, 0.0) for name in ("acting", "env"))
        frames_per_step = run.train_envs.num_envs * run.ranks.count * run.action_repeat
        steps = max(1, progress.frames.total() // frames_per_step)
        length = progress.longest_episode or min(steps, run.evaluator.max_episode_steps)
        return seconds / steps * length

    def _is_near_target(self) -> bool:
        """Return whether the latest training episodes have come most of the way to the target."""
        run, returns = self._run, self._run.collector.latest_returns
        if run.target_score is None or run.evaluator.metric is not None or not returns:
            return False
        mean = statistics.fmean(returns)
        self._worst_return = min(self._worst_return, mean)
        return mean - self._worst_return >= _NEAR * (run.target_score - self._worst_return)

    def validate(self) -> None:
        with self._progress.clock.evaluating():
            with self._budget.validation():
                score = self._validation_score()
            self._keep_if_best(score)
            self._stop_if_target_holds(score)

    def _validation_score(self) -> float | None:
        """Return the built-in validation's score, or else the one that an override gives."""
        run, evaluator = self._run, self._run.evaluator
        evaluator.last_validation = None
        with run.tracker.capturing() as panels:
            returned = run.evaluate_val()
        if evaluator.last_validation is not None:
            return self._ranks.from_main(evaluator.score(evaluator.last_validation))

        metrics = panels.get("val", {})
        if isinstance(returned, Mapping):
            metrics |= plain_metrics(dict(returned))
        score = metrics[SCORE] if SCORE in metrics else evaluator.score(metrics)
        score = self._ranks.from_main(score)
        self._progress.has_own_scores |= score is not None
        needs_score = run.ckpt_interval or run.target_score is not None
        if needs_score and not self._progress.has_own_scores:
            score = evaluator.score(evaluator.validate())
            if score is not None and not self._has_warned_of_override:
                self._has_warned_of_override = True
                warn(
                    "evaluate_val gave no score, so the usual validation runs too, for "
                    f"target_score and the best checkpoint. Return {{'{SCORE}': x}} to skip it."
                )
        return score

    def _validate_in_background(self, background: BackgroundValidator) -> None:
        """Take in the fork's result if it has one, and start its next validation when due."""
        validation = background.poll()
        if validation is not None:
            self._record(validation, background.weights, background.parts)
        if self._run.stopper.reason:
            return
        if background.is_stuck:
            warn("The process that validates is stuck, so this one validates from now on.")
            self.close()
            self._fork_was_stuck = True
        is_ready = background.is_free and self._progress.updates
        if is_ready and self._interval.due(self._progress, self._ranks):
            background.begin(copy.deepcopy(self._run.checkpointer.parts()))

    def _record(self, validation: Validation, weights: Snapshot, parts: Parts) -> None:
        """Log the fork's validation, and keep its policy if best, as of the moment it began."""
        run, progress, evaluator = self._run, self._progress, self._run.evaluator
        evaluator.last_validation = validation.metrics
        evaluator.episode_scores = validation.episode_scores
        evaluator.expected_final_seconds = validation.expected_final_seconds
        progress.sampling_is_better = validation.sampling_is_better
        progress.actions_compared_at = validation.actions_compared_at
        self._budget.note_background_validation(validation.seconds)
        score = evaluator.score(validation.metrics)
        with progress.clock.evaluating():
            with progress.as_of(parts["progress"]), weights.swapped_into(run.policy):
                run.log(with_score(validation.metrics, score), key="val")
                self._keep_if_best(score, parts)
            self._stop_if_target_holds(score)

    def _keep_if_best(self, score: float | None, parts: Parts | None = None) -> None:
        if score is not None and score >= self._progress.best_score and self._run.ckpt_interval:
            self._progress.best_score = float(score)
            if parts is not None:
                parts = parts | {"progress": self._progress.state_dict()}
            self._run.checkpointer.save_as_best(self._run.run_seed, parts)

    def _stop_if_target_holds(self, score: float | None) -> None:
        """Stop the run if a validation has reached the target, and more episodes confirm that."""
        run, target = self._run, self._run.target_score
        if score is None or target is None or score < target:
            return
        margin = 0.0
        with self._budget.confirmation(), run.evaluator.deciding():
            if self._progress.has_own_scores:
                score = self._validation_score()
            elif run.evaluator.final_episodes:
                score, margin = self._confirmation(target)
        # The final score should bear this out, and with tries enough luck alone would pass.
        if score is not None and score >= target + margin:
            run.stopper.stop("target_score")

    def _confirmation(self, target: float) -> tuple[float | None, float]:
        """Return the score of fresh episodes, and the margin that the final score would have.

        A cheap evaluation is repeated, since one alone may meet none of a policy's rare failures.
        """
        run, scores, margins = self._run, [], []
        for _ in range(_MOST_CONFIRMATIONS):
            start = time.monotonic()
            metrics = run.evaluate_final()
            score = run.evaluator.score(metrics)
            if score is None:
                return None, 0.0
            scores.append(score)
            margins.append(metrics.get(MARGIN, 0.0))
            is_cheap = self._ranks.from_main(self._budget.is_cheap(time.monotonic() - start))
            if statistics.fmean(scores) < target or not is_cheap:
                break
        return statistics.fmean(scores), statistics.fmean(margins)

    def choose_final_policy(self) -> bool:
        """Choose the last or the best weights, and sampled or greedy actions.

        Returns whether that has changed the policy.
        """
        run, evaluator = self._run, self._run.evaluator
        if not (run.has_env and evaluator.final_episodes):
            return False
        sampled_before, trial = evaluator.samples_actions, Metrics()
        with (
            self._progress.clock.evaluating(),
            run.stopper.ignoring_deadline(),
            self._budget.until_time_is_up(),
        ):
            if evaluator.is_choice_stale or run.stopper.max_seconds == math.inf:
                trial = evaluator.choose_actions()
            took_best = self._has_earlier_best() and self._take_best(trial or evaluator.trial())
        return took_best or evaluator.samples_actions != sampled_before

    def _has_earlier_best(self) -> bool:
        if plays_itself(self._run.val_envs):  # whose score against random play ranks no versions
            return False
        exists = self._progress.best_score > -math.inf and not self._progress.has_own_scores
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

    def evaluate_final(self) -> Metrics:
        """Score the final policy, on episodes that played no part in choosing it."""
        evaluator = self._run.evaluator
        with self._budget.until_time_is_up():
            metrics = self._run.evaluate_final()
        evaluator.final_scores = evaluator.episode_scores
        if not self._progress.has_own_scores:
            self._keep_if_best(evaluator.score(metrics))
        return metrics
