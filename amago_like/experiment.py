"""`Experiment`: the epoch loop, and each of its phases as a method to call or override."""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from amago_like.compat.adapters import loss_through
from amago_like.engine.acting.collection import build_pool
from amago_like.engine.checkpoints.restoring import finished_outcome
from amago_like.engine.learning.learner import LossParts, autocast, total_loss
from amago_like.engine.learning.speedups import threads_for
from amago_like.engine.logging.reporting import summarize_run, time_metrics, with_score
from amago_like.engine.logging.tracking import History, plain_metrics
from amago_like.engine.run.assembly import Assembly
from amago_like.engine.run.schedule import Interval, Stopper
from amago_like.envs import EnvPool, ReturnHistory, SpecialMetricHistory
from amago_like.envs.makers import EnvMaker
from amago_like.envs.vector.histories import Histories, summarize
from amago_like.envs.vector.pool import require_same_spaces
from amago_like.files import PathLike, write_json
from amago_like.loading import Batch, TrajectoryWriter
from amago_like.seeding import seed_torch
from amago_like.settings import configurable

__all__ = ["Experiment"]


@configurable("experiment")
@dataclass(eq=False, repr=False)
class Experiment(Assembly):
    """Trains an agent. Only `make_train_env` is required.

    The arguments are listed in `engine/options.py`; `start`, the `init_*` hooks and loading
    checkpoints are in `engine/assembly.py`.

        with Experiment(make_train_env="CartPole-v1", epochs=10) as experiment:
            experiment.learn()
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._batching_writes = False
        self._loss_parts: LossParts | None = None
        self._test_numbers = itertools.count()
        self.always_score = False
        """Have `learn` end with an evaluation even if it does no validation."""
        self.outcome: dict[str, Any] = {}
        """What the last `learn` wrote to summary.json."""

    def learn(self) -> History:
        """Run epochs until a limit is reached, then save, evaluate and write summary.json.

        Returns the rows that the run has logged, before any resume too.
        SIGTERM and Ctrl-C end the step in progress, save, and then raise as they normally would.
        """
        if not self.started:
            self.start()
        limits = (self.epochs, self.budget, self.max_minutes, self.steps_per_run)
        self.stopper = stopper = Stopper(self.progress, self.ranks, *limits)
        self._val_schedule = Interval(self.val_interval if self.validates else None)
        self._ckpt_schedule = Interval(self.ckpt_interval)
        self._final_metrics: dict[str, float] = {}
        self._saved_at: tuple[int, ...] | None = None
        try:
            with self.ranks.translate_distributed_errors(), stopper.request.listening():
                if not self._had_finished():
                    self._run_epochs()
                    self._finish()
        finally:
            self.stopper = Stopper(self.progress, self.ranks)
        stopper.raise_if_interrupted()
        return self.tracker.history

    def _had_finished(self) -> bool:
        outcome = self.ranks.from_main(finished_outcome(self))
        if outcome is not None:
            self.console.say(f"This run has already finished ({outcome['stopped_by']}).")
            self.outcome, self.stopper.reason = outcome, outcome["stopped_by"]
        return outcome is not None

    def _run_epochs(self) -> None:
        progress_bar = self.console.showing_progress(lambda: self.stopper.share_done)
        with progress_bar, self.progress.clock.running():
            if self.always_save_latest and self.learns and not self.collects:
                self.write_latest_policy()  # for actors to start from
            while not self.stopper.should_stop():
                self.progress.begin_epoch()
                self._run_epoch()

    def _run_epoch(self) -> None:
        progress, stopper = self.progress, self.stopper
        with self._saving_on_fault():
            if not progress.batches_in_epoch:  # otherwise a resumed run is already past these
                if self.always_load_latest:
                    self.pacing.follow_learner()
                if not stopper.reason and self._val_schedule.due(progress, self.ranks):
                    self._validate()
                if not stopper.reason and self.epoch >= self.start_collecting_at_epoch:
                    self._collect()
            if stopper.should_stop(mid_epoch=True):
                return
            ready = not self.is_actor and self.pacing.refresh_dataset()
        if ready and self.learns and self.epoch >= self.start_learning_at_epoch:
            with ExitStack() as surroundings:
                for callback in self.callbacks:
                    surroundings.enter_context(callback.while_training(self))
                self._train()
        if stopper.reason:
            return
        progress.epoch_finished = True
        for callback in self.callbacks:
            if callback.interval.due(progress, self.ranks):
                callback(self)
        self.log(time_metrics(self), key="time")
        if self._ckpt_schedule.due(progress, self.ranks):
            self._checkpoint()
        if self.always_save_latest:
            self.write_latest_policy()

    @contextmanager
    def _saving_on_fault(self) -> Iterator[None]:
        """For phases that leave the agent alone, so that it is whole whatever goes wrong."""
        try:
            yield
        except Exception:
            if self.ckpt_interval:
                self.save_checkpoint()
            raise

    def _finish(self) -> None:
        self.flush_trajectories()
        if self.is_actor:
            return
        stopper = self.stopper
        if stopper.paused or (self.ckpt_interval and self._saved_at != self.progress.position):
            self._checkpoint()
        if self.always_save_latest:
            self.write_latest_policy()
        scored = self.validates or (self.always_score and self.val_timesteps_per_epoch != 0)
        if scored and stopper.reason == "steps_per_run":  # the long evaluation waits for the end
            self._validate()
        if scored and not self._final_metrics and not stopper.paused:
            self._final_metrics = self.evaluate_final()
            self._keep_if_best(self.evaluator.score(self._final_metrics))
        for callback in self.callbacks:
            if callback.at_end and not stopper.paused:
                callback(self)
        stopper.notice_late_signal()
        self.outcome = summarize_run(self, self._final_metrics)
        if self.ranks.is_main:
            write_json(self.folder.summary, self.outcome)

    # Collecting

    def _collect(self) -> None:
        self._batching_writes = self.is_sole_reader
        try:
            if self.collects:
                self.collect_new_training_data()
        finally:
            self._batching_writes = False

    def collect_new_training_data(self) -> None:
        metrics = self.collector.collect()
        if not self._batching_writes:
            self.flush_trajectories()
        if metrics:
            self.log(metrics, key="train-rollout")

    def interact(
        self,
        envs: EnvPool,
        timesteps: int,
        hidden_state: Any = None,
        render: bool = False,
        save_on_done: bool = False,
        episodes: int | None = None,
        sample: bool = True,
    ) -> tuple[Any, Histories]:
        """Act for `timesteps` steps per env, or until `episodes` have ended in all.

        The envs are not reset. Returns the agent's memory, and each env's returns and metrics.
        """
        envs.reset_stats()

        def after_step() -> bool:
            if render:
                envs.render()
            if save_on_done:
                envs.save_finished_trajs()
            self.console.tick()
            enough = episodes is not None and envs.episodes_scored >= episodes
            return enough or self.stopper.stop_requested

        with self.caster():
            hidden_state = self.rollouts.run(envs, int(timesteps), hidden_state, sample, after_step)
        if save_on_done and envs.writer is not None:
            envs.writer.flush()
        return hidden_state, (envs.return_histories, envs.special_histories)

    def caster(self) -> AbstractContextManager[Any]:
        return autocast(self.DEVICE, self.mixed_precision)

    # Training

    def _train(self) -> None:
        progress, clock = self.progress, self.progress.clock
        count = progress.batches_in_epoch + self.pacing.batches_due()
        with clock.timing("loading"):
            self.log(self.data.on_start_of_training(self), key="dataset")
        # Closing it stops the loader's workers, which a traceback would otherwise keep alive.
        batches = (batch for batch in self.init_dloaders())
        self.policy_aclr.train()
        timesteps = self.size_of_batches.timesteps_at_most(self.max_seq_len)
        with closing(batches), threads_for(self.policy.parameter_count, timesteps // 8):
            for index in range(progress.batches_in_epoch, count):
                with clock.timing("loading"):
                    batch = next(batches)
                log_step = progress.batches % self.log_interval == 0
                seed_torch(self.stream("update", progress.batches))
                # No gradient is left pending at an epoch's end, where checkpoints are made.
                self.learner.close_update = last = index + 1 == count
                with clock.timing("update"):
                    metrics = self.train_step(batch, log_step=log_step)
                progress.batches, progress.batches_in_epoch = progress.batches + 1, index + 1
                if log_step:
                    self.log(self.ranks.average(plain_metrics(metrics)), key="train-update")
                for callback in () if self.learner.mid_update else self.callbacks:
                    callback.after_update(self)
                self.console.tick()
                if not (last or self.learner.mid_update) and self.stopper.should_stop(True):
                    break
        self.learner.settle()
        self.data.on_end_of_training(self)

    def train_step(self, batch: Batch, log_step: bool) -> dict[str, Any]:
        """Learn from one batch. Every `batches_per_update` calls make one optimizer step."""
        batch = batch.to(self.DEVICE)
        if not self.policy.training:
            self.policy_aclr.train()
        losses: dict[str, Any] = {}

        def compute() -> Tensor:
            self._loss_parts = None
            losses.update(self.compute_loss(batch, log_step=log_step))
            losses["Loss"] = total_loss(losses, self._loss_parts, self.policy)
            return losses["Loss"]

        norms = self.get_grad_norms if log_step else None
        of_step = self.learner.learn_from(int(batch.lengths.sum()), compute, norms)
        detached = {k: v.detach() if isinstance(v, Tensor) else v for k, v in losses.items()}
        return detached | of_step

    def compute_loss(self, batch: Batch, log_step: bool) -> dict[str, Any]:
        """`Loss` and the agent's metrics. Changing it, `Actor Loss` or `Critic Loss` counts."""
        with self.caster():
            total, _, updates = loss_through(self.policy_aclr, self.policy, batch, log_step)
        if updates:
            self.data.apply_updates(batch, updates)
        self._loss_parts = LossParts(total, self.policy)
        return self._loss_parts.as_dict()

    def get_grad_norms(self) -> dict[str, Any]:
        return self.policy.get_grad_norms()

    # Evaluating

    def _validate(self) -> None:
        self._val_metrics: dict[str, float] = {}
        with self.progress.clock.evaluating():
            self.evaluate_val()
            score = self.evaluator.score(self._val_metrics)
            self._keep_if_best(score)
            if score is None or self.target_score is None or score < self.target_score:
                return
            # A lucky validation must not end the run.
            metrics = self.evaluate_final()
        confirmed = self.evaluator.score(metrics) if self.evaluator.final_episodes else score
        if confirmed is not None and confirmed >= self.target_score:
            self.stopper.reason, self._final_metrics = "target_score", metrics

    def _keep_if_best(self, score: float | None) -> None:
        if score is not None and score >= self.progress.best_score and self.ckpt_interval:
            self.progress.best_score = float(score)
            self.checkpointer.save_as_best(self.run_seed)

    def evaluate_val(self) -> None:
        self._val_metrics = metrics = self.evaluator.validate()
        self.log(with_score(metrics, self.evaluator.score(metrics)), key="val")

    def evaluate_final(self) -> dict[str, float]:
        """The evaluation behind the score in summary.json."""
        if not self.evaluator.final_episodes:
            return {}
        with self.progress.clock.evaluating(), self.stopper.taking_time():
            metrics = self.evaluator.final()
        self.log(with_score(metrics, self.evaluator.score(metrics)), key="val")
        return metrics

    def evaluate_test(
        self,
        make_test_env: EnvMaker | Sequence[EnvMaker],
        timesteps: int | None,
        render: bool = False,
        save_trajs_to: PathLike | None = None,
        episodes: int | None = None,
    ) -> dict[str, float]:
        """Score whole episodes in new envs: those that start within `timesteps` steps."""
        seed = self.stream("test", next(self._test_numbers))
        writer = TrajectoryWriter(save_trajs_to, self.save_trajs_as) if save_trajs_to else None
        envs = build_pool(self, make_test_env, "make_test_env", seed, writer=writer)
        try:
            require_same_spaces(self.train_envs.shape, envs.shape)
            envs.weights_version = self.weights_version
            if timesteps is None and episodes is None:
                episodes = self.evaluator.final_episodes
            options = {"render": render, "save_on_done": writer is not None}
            metrics = self.evaluator.play(envs, seed, timesteps, episodes, **options)
        finally:
            envs.close()
        self.log(metrics, key="test")
        return metrics

    def policy_metrics(
        self, returns: Sequence[ReturnHistory], specials: Sequence[SpecialMetricHistory] | None
    ) -> dict[str, float]:
        return summarize(returns, specials)

    # Logging

    def x_axis_metrics(self) -> dict[str, int]:
        frames = self.progress.frames
        axes = {"Epoch": self.epoch, "gradient_steps": self.progress.updates}
        by_env = {f"total_frames-{name}": count for name, count in frames.items()}
        return axes | {"total_frames": frames.total()} | by_env

    def log(self, metrics_dict: dict[str, Any], key: str) -> None:
        """Record `<key>/<name>` for each metric. It is safe to call on one rank alone."""
        if not metrics_dict:
            return
        metrics = plain_metrics(metrics_dict)
        axes = {"seconds": round(self.progress.clock.seconds, 3), **self.x_axis_metrics()}
        self.tracker.write(axes | {f"{key}/{name}": value for name, value in metrics.items()})
        self.console.note(key, metrics, axes)

    # Saving

    def _checkpoint(self) -> None:
        self.save_checkpoint()
        for callback in sorted(self.callbacks, key=lambda one: one.reads_checkpoints):
            callback.after_checkpoint(self, self.folder.state_of(self.epoch))

    def save_checkpoint(self) -> None:
        self.flush_trajectories()
        self.learner.settle()
        if self.collects:  # should this run be resumed as a learner, its own files are counted
            self.progress.files_counted_until = time.time()
        if self.ranks.is_main:
            self.data.on_checkpoint()
        self.checkpointer.save(self.epoch, self.run_seed)
        self._saved_at = self.progress.position

    def write_latest_policy(self) -> None:
        if self.ranks.is_main:
            self.checkpointer.write_blueprint()
            self.exchange.publish(self.policy, self.pacing.own_status())

    def read_latest_policy(self) -> None:
        self.pacing.hear(self.exchange.fetch(self.policy))

    def delete_buffer_from_disk(self) -> None:
        self.flush_trajectories()
        self.ranks.sum(0)  # nobody is still writing
        if self.ranks.is_main:
            self.data.delete()
