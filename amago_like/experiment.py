"""`Experiment` builds the parts of a run, runs the main loop, and has the hooks to override."""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from amago_like.agent import BaseAgent
from amago_like.agent.blueprint import Blueprint
from amago_like.compat.adapters import LOSS, loss_from_forward
from amago_like.compat.experiment import AmagoAttributes
from amago_like.compat.losses import LossParts
from amago_like.contract import LossOutput, State
from amago_like.engine.acting.collection import Collector
from amago_like.engine.acting.evaluation import Evaluator
from amago_like.engine.acting.pools import build_pool, validation_pool
from amago_like.engine.acting.rollout import PolicyRunner
from amago_like.engine.acting.second_core import SecondCoreWorker, why_not_ahead
from amago_like.engine.acting.worker import RolloutWorker
from amago_like.engine.callbacks.averaging import EMA
from amago_like.engine.callbacks.base import by_checkpoint_name
from amago_like.engine.checkpoints.checkpointer import Checkpointer
from amago_like.engine.checkpoints.reading import CheckpointReader
from amago_like.engine.checkpoints.saved_settings import default_settings, describe_settings
from amago_like.engine.checkpoints.weights import load_weights
from amago_like.engine.distributed.pacing import Pacing
from amago_like.engine.games.lineup import castings_of
from amago_like.engine.games.self_play import prepare_self_play
from amago_like.engine.graphs.plan import GraphPlan, plan_graphs
from amago_like.engine.graphs.update import UpdateGraph
from amago_like.engine.learning.flat import FlatLearner
from amago_like.engine.learning.learner import Learner
from amago_like.engine.learning.optimizers import Optimizers, make_optimizers
from amago_like.engine.logging import summary
from amago_like.engine.logging.reporting import Console, with_score
from amago_like.engine.logging.tracking import History, Tracker, plain_metrics
from amago_like.engine.run.claim import FolderClaim
from amago_like.engine.run.data import load_data, prepare_sampling
from amago_like.engine.run.role import Backends, Role
from amago_like.engine.run.setup import RunSetup
from amago_like.engine.run.stopping import Stopper
from amago_like.envs import AMAGOEnv, EnvPool, ReturnHistory, SpecialMetricHistory
from amago_like.envs.makers import EnvMaker
from amago_like.envs.vector.histories import Histories, summarize
from amago_like.envs.vector.pool import require_same_spaces
from amago_like.envs.vector.stand_ins import BorrowedEnvs, DeferredEnvs
from amago_like.errors import ConfigError
from amago_like.loading import Batch, RLDataset, TrajectoryWriter
from amago_like.loading.datasets.loader import make_loader
from amago_like.loading.importers.adoption import labels_of
from amago_like.loop.phases import Phases
from amago_like.loop.restoring import load_first_weights, open_folder, restore
from amago_like.nets.capabilities import has_hooks
from amago_like.settings import configurable, gin_state
from amago_like.settings.usage import UnusedBindings
from amago_like.system.files import PathLike
from amago_like.system.hardware import available_cores
from amago_like.system.overrides import overrides
from amago_like.system.seeding import derive_seed, seed_globals, seed_torch

__all__ = ["Experiment"]

Self = TypeVar("Self", bound="Experiment")


@configurable("experiment")
class Experiment(AmagoAttributes, RunSetup):
    """Trains an agent. Only `make_train_env` is required.

    Each argument is an attribute, which a script may edit until `start`.

        with Experiment(make_train_env="CartPole-v1", epochs=10) as experiment:
            experiment.learn()
    """

    # The parts, in the order that `start` builds them.
    console: Console
    stopper: Stopper
    claim: FolderClaim
    train_envs: EnvPool
    collector: Collector
    evaluator: Evaluator
    pacing: Pacing
    train_dloader: DataLoader
    blueprint: Blueprint
    policy: BaseAgent
    rollouts: PolicyRunner
    rollout_worker: RolloutWorker
    graph_plan: GraphPlan
    policy_aclr: nn.Module  # the policy as Accelerate wrapped it for data-parallel training
    learner: Learner
    update_graph: UpdateGraph | None = None
    tracker: Tracker
    checkpointer: Checkpointer

    def __post_init__(self) -> None:
        self.run_backends = Backends()
        self.always_score = False
        """Have `learn` end with an evaluation even if it does no validation."""
        self.started_at: float | None = None
        """When the command began, by `time.monotonic`. The next `learn` counts from there."""
        self.minutes_kept: Callable[[Experiment], float] = lambda _: 0.0
        """This function gives the minutes of `max_minutes` that `learn` leaves to its caller."""
        self.outcome: dict[str, Any] = {}
        """What the last `learn` wrote to summary.json."""
        self.hidden_state: State = None
        """The policy's recurrent state in the training envs. None stands for a fresh one."""
        self.tracker = Tracker(None)
        self.started = self.resumed = self.seed_was_given = self.collects_ahead = False
        self._why_not_ahead: str | None = None
        self._pools: list[EnvPool] = []
        self._until_closed = ExitStack()
        self._loss_parts: LossParts | None = None
        self._test_numbers = itertools.count()

    def learn(self) -> History:
        """Run epochs until a limit is reached, then save, evaluate and write summary.json.

        Returns the rows that the run has logged, before any resume too.
        SIGTERM and Ctrl-C end the step in progress, save, and then raise as they normally would.
        """
        started_at, self.started_at = self.started_at or time.monotonic(), None
        if not self.started:
            self.start()
        with Phases(self).running(started_at) as phases:
            while phases.begin_epoch():
                with phases.saving_on_error():
                    phases.load_latest_weights()
                    phases.validate()
                    if phases.should_collect():
                        self.collect_new_training_data()
                    has_data = phases.refresh_dataset()
                if has_data:
                    phases.train()
                if phases.end_epoch():
                    phases.run_callbacks()
                    phases.checkpoint()
                    phases.publish_weights()
            phases.finish()
        return self.tracker.history

    def start(self) -> None:
        """Build the parts of the run. A failure leaves no process behind."""
        self.check_options()
        self.speedups.prepare_process(self.DEVICE, self._until_closed)
        self.console = Console(self.verbose and self.ranks.is_main)
        self.stopper = Stopper(self.progress, self.ranks)
        if self.average_weights and not any(isinstance(one, EMA) for one in self.callbacks):
            self.callbacks = [EMA(), *self.callbacks]
        with self.ranks.translate_distributed_errors(), ExitStack() as on_failure:
            checkpoint = open_folder(self, on_failure)
            self.claim, self._unused = FolderClaim(self), UnusedBindings()
            seed_globals(self.seed_for("globals", self.start_number))
            self.init_dsets()
            env_summary = self.init_envs()
            prepare_self_play(self)
            load_data(self, self.train_envs, self.claim)
            self.evaluator = self.part_type("evaluator_type", Evaluator)(self)
            self.pacing = Pacing(self)
            self.init_dloaders()
            self.ranks.barrier()  # some ranks may load data slowly, and this wait has no limit
            self.init_model()
            self.init_checkpoints()
            for callback in self.callbacks:
                callback.prepare(self)
            load_first_weights(self, checkpoint)
            prepare_sampling(self, self.policy, self.train_envs, self._until_closed)
            if not self.resumed:  # only now, since the data may have set some weights
                for callback in self.callbacks:
                    callback.on_new_weights(self)
            self.init_logger()
            on_failure.pop_all()
        self.started = True
        if self.verbose:
            self.summary(env_summary=env_summary)

    @property
    def epoch(self) -> int:
        return self.progress.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.progress.go_to_epoch(epoch)

    @property
    def grad_update_counter(self) -> int:
        return self.progress.updates

    @grad_update_counter.setter
    def grad_update_counter(self, updates: int) -> None:
        self.progress.updates = updates

    def overridden(self, *hooks: str) -> list[str]:
        """Return those of these methods that a subclass or a script has replaced."""
        return overrides(self, Experiment, *hooks)

    # The steps of `start`, in its order

    def init_dsets(self) -> RLDataset:
        self.dataset = self.data
        needed = getattr(self.agent_type, "dataset_type", None)
        if needed is not None and not isinstance(self.dataset, needed):
            raise ConfigError(
                f"{self.agent_type.__name__} learns from a {needed.__name__}, not from a "
                f"{type(self.dataset).__name__}. Leave Experiment.dataset unset."
            )
        for dataset in self.datasets:
            dataset.configure_from_experiment(self)
        return self.dataset

    def init_envs(self) -> str:
        """Build the training envs and their collector. Return a line for the start-up summary."""
        self._close_envs()
        collector_type = self.part_type("collector_type", Collector)
        remote_collector, sink = self.run_backends.collector, self.run_backends.sink
        trains = self.process_role is Role.TRAINER and self.learns and not remote_collector
        self.collects_ahead = self.speedups.second_core and trains and self.DEVICE.type == "cpu"
        hooks = self.overridden("interact", "collect_new_training_data", "init_envs")
        self._why_not_ahead = why_not_ahead(self, hooks) if self.collects_ahead else None
        if self._why_not_ahead:
            self.collects_ahead = False
        if self.collects and sink is None:
            sink = self.data.open_writer(self.save_trajs_as, self.is_sole_reader)
        envs = collector_type.make_envs(self, self.seed_for("envs", self.start_number), sink)
        self._pools.append(envs)
        self.train_envs, self.rl2_space, self.hidden_state = envs, envs.rl2_space, None
        if not isinstance(envs.stepper, DeferredEnvs):
            envs.reset()
        if self.validates or (self.collects_ahead and self.parallel_actors == 1):
            require_same_spaces(envs.shape, self.val_envs.shape)
            self.collects_ahead &= not isinstance(self.val_envs.stepper, BorrowedEnvs)
        self.collector = remote_collector() if remote_collector else collector_type(self)
        games = [f"\n       {casting.describe()}" for casting in castings_of(envs)]
        return summary.describe_envs(envs, self.env_mode) + "".join(games)

    @functools.cached_property
    def val_envs(self) -> EnvPool:
        """The validation envs are built at their first use, since many runs never step them."""
        envs = validation_pool(self, self.train_envs)
        self._pools.append(envs)
        return envs

    def init_dloaders(self) -> DataLoader:
        """Return a loader whose first pass gives the rest of this epoch's batches."""
        first, count = self.progress.batches, self.pacing.batches_due()
        self.train_dloader = make_loader(
            self.data,
            self.size_of_batches,
            self.seed_for("batches"),
            range(first, first + count),
            workers=self.dloader_workers and min(self.dloader_workers, available_cores()),
            pin_memory=self.speedups.is_asynchronous_on(self.DEVICE),
        )
        return self.train_dloader

    def init_model(self) -> None:
        """Build the agent, the worker that acts with it, and the learner that trains it."""
        self.blueprint = self.make_blueprint()
        seed_torch(derive_seed(self.run_seed, "weights"))  # the same on every rank
        self.policy = self.blueprint.build().to(self.DEVICE)
        self._pass_amago_settings_to_agent()
        self.speedups.prepare_agent(self.policy)
        self.rollouts = PolicyRunner(
            self.policy, self.DEVICE, self.speedups, self.caster, self._after_step, self.console.say
        )
        seed_at = functools.partial(self.seed_for, "collect", self.start_number)
        if self.collects_ahead:
            self.rollout_worker = SecondCoreWorker(self.rollouts, seed_at, self)
        else:
            self.rollout_worker = RolloutWorker(self.rollouts, seed_at)
        self._init_learner()

    def make_blueprint(self) -> Blueprint:
        shape = self.train_envs.shape
        observed, actions = shape.observation_space, shape.action_space
        types = (self.agent_type, self.tstep_encoder_type, self.traj_encoder_type)
        blueprint = Blueprint(observed, actions, *types, self.max_seq_len, self.action_repeat)
        blueprint.labels = labels_of(self.data_from, self.folder.path, self.resume, self.has_env)
        for casting in castings_of(self.train_envs):
            blueprint.labels.seats = casting.seats.names
        blueprint.bounds_from_logs = self._has_bounds_from_logs
        allowed = gin_state.bound(AMAGOEnv).get("allow_running_normalizers", False)
        blueprint.allow_running_normalizers = bool(allowed)
        return blueprint

    def _init_learner(self) -> None:
        agent = self.policy
        made = self.init_optimizer(agent)
        optimizers = made if isinstance(made, dict) else {"optimizer": made}
        overridden = self.overridden("compute_loss", "train_step")
        self.graph_plan = plan_graphs(self, agent, optimizers, overridden)
        # Searching for unused parameters costs time, so it is done only where there may be some.
        self.accelerator.ddp_handler.find_unused_parameters = not agent.is_pure
        # A graphed update does its own all-reduce, and `evaluation_mode` leaves DDP out.
        self.policy_aclr = self.accelerator.prepare_model(
            agent, evaluation_mode=self.graph_plan.updates
        )
        self.optimizer, *_ = map(self.accelerator.prepare, optimizers.values())
        scaler = None
        if self.mixed_precision == "fp16":
            scaler = self.accelerator.scaler or torch.amp.GradScaler(self.DEVICE.type)
        self.learner = (FlatLearner if self.graph_plan.updates else Learner)(
            agent,
            self.policy_aclr,
            optimizers,
            self.progress,
            self.ranks,
            self.batches_per_update,
            self.rate_schedule,
            self.grad_clip,
            scaler,
            skip_on_device=self.speedups.is_asynchronous_on(self.DEVICE),
        )
        self.update_graph = None
        if isinstance(self.learner, FlatLearner):
            self.update_graph = UpdateGraph(agent, self.learner, self._loss, self.console.say)
        self.lr_schedule = next(iter(self.learner.schedules.values()))

    def init_optimizer(self, policy: BaseAgent) -> torch.optim.Optimizer | Optimizers:
        """Return one optimizer, or several by name over disjoint parameters."""
        graphs = self.speedups.records_on(self.DEVICE)
        asynchronous = self.speedups.is_asynchronous_on(self.DEVICE)
        wants_fused = self.DEVICE.type == "cpu" or asynchronous or graphs
        fused = True if wants_fused else None  # None lets torch choose
        optimizers = make_optimizers(
            policy, self.optimizer_type, self.learning_rate, self.l2_coeff, fused
        )
        return next(iter(optimizers.values())) if len(optimizers) == 1 else optimizers

    def init_checkpoints(self) -> None:
        folder = self.folder
        self.ckpt_dir = str(folder.ckpts)
        follows = self.process_role.follows
        metrics = folder.actor_metrics(self.start_number) if follows else folder.metrics
        self.tracker = Tracker(metrics if self.ranks.is_main else None)
        self.settings = describe_settings(self, self.blueprint)
        self.checkpointer = Checkpointer(
            folder,
            lambda: self.owns_folder,
            self.policy,
            self.blueprint,
            self.settings,
            default_settings(self, self.blueprint),
            self.keep_checkpoints,
        )
        parts = ("progress", "pacing", "learner", "tracker", "dataset", "collector", "evaluator")
        for name in parts:
            self.checkpointer.register(name, getattr(self, name))
        for name, callback in by_checkpoint_name(self.callbacks).items():
            self.checkpointer.register(name, callback)
            self.checkpointer.register(f"interval of {name}", callback.interval)

    def init_logger(self) -> None:
        if self.owns_folder:
            self.claim.record_settings()
        if self.log_to_tensorboard and self.owns_folder:
            self.tracker.start_tensorboard(self.folder.path / "tensorboard", self.progress.updates)
        if self.log_to_wandb:
            logs = self.folder.path / "wandb_logs"
            self.tracker.start_wandb(
                logs / f"actor-{self.start_number}" if self.process_role.follows else logs,
                self.resume,
                project=self.wandb_project,
                entity=self.wandb_entity,
                name=self.run_name,
                group=self.wandb_group_name,
                config=self.settings,
            )

    def summary(self, env_summary: str) -> None:
        """Print the start-up summary."""
        speed = [*self.graph_plan.notes, *self.speedups.notes]
        if isinstance(self.rollout_worker, SecondCoreWorker):
            speed.append(self.rollout_worker.describe())
        elif self._why_not_ahead:
            speed.append(f"no second process collects, since {self._why_not_ahead}")
        self.console.say(summary.describe_run(self, self.policy, env_summary, speed))

    # Collecting

    def collect_new_training_data(self) -> None:
        self.claim.take()
        metrics = self.collector.collect()
        self.train_envs.save_finished_trajs()
        # Within `learn`, a file may gather several rollouts, unless another process waits for it.
        if not (self.progress.clock.is_running and self.is_sole_reader):
            self.train_envs.flush()
        if metrics:
            self.log(metrics, key="train-rollout")
        self.log(self.collector.take_step_metrics(), key="train-steps")

    def interact(
        self,
        envs: EnvPool,
        timesteps: int,
        hidden_state: State = None,
        render: bool = False,
        save_on_done: bool = False,
        episodes: int | None = None,
        sample: bool = True,
    ) -> tuple[State, Histories]:
        """Act for `timesteps` steps per env, or until `episodes` have ended in all.

        The envs are not reset. Returns the recurrent state, and each env's returns and metrics.
        """

        def after_step() -> bool:
            if render:
                envs.render()
            if save_on_done:
                envs.save_finished_trajs()
            return self._after_step() or (episodes is not None and envs.episodes_scored >= episodes)

        result = self.rollouts.run(envs, int(timesteps), hidden_state, sample, after_step)
        if save_on_done:
            envs.flush()
        return result

    def _after_step(self) -> bool:
        self.console.tick()
        return self.stopper.stop_requested

    @property
    def weights_version(self) -> int:
        """The number of updates behind the policy's weights, which an actor gets with them."""
        status = self.pacing.status
        return status.updates if status and self.process_role.follows else self.progress.updates

    # Training

    def train_step(self, batch: Batch, log_step: bool) -> dict[str, Any]:
        """Learn from one batch. Every `batches_per_update` calls make one optimizer step."""
        batch = batch.to(self.DEVICE)
        if not self.policy.training:
            self.policy_aclr.train()
        if self.update_graph and not log_step:
            replayed = self.update_graph.learn_from(batch)
            if replayed is not None:
                self.progress.graphed_batches += 1
                return self._unpack_loss(batch, replayed)
        try:
            return self._train_eagerly(batch, log_step)
        except torch.OutOfMemoryError:
            if not (self.update_graph and self.update_graph.holds_memory):
                raise
        self.update_graph.give_up("the card has no room for them beside an eager update")
        return self._train_eagerly(batch, log_step)

    def _train_eagerly(self, batch: Batch, log_step: bool) -> dict[str, Any]:
        losses: dict[str, Any] = {}

        def compute() -> Tensor:
            if self._needs_forward:
                losses.update(self._losses_from_hook(batch, log_step))
            else:
                losses.update(self._unpack_loss(batch, self._loss(batch, log_step)))
            return losses["Loss"]

        grad_norms = self.get_grad_norms if log_step else None
        step_metrics = self.learner.learn_from(int(batch.lengths.sum()), compute, grad_norms)
        detached = {k: v.detach() if isinstance(v, Tensor) else v for k, v in losses.items()}
        return detached | step_metrics

    def _loss(self, batch: Batch, log_step: bool = False) -> LossOutput:
        with self.caster():
            output = self.policy.loss(batch, log_step)
        at_least_float32 = torch.promote_types(output.loss.dtype, torch.float32)
        return output._replace(loss=output.loss.to(at_least_float32))

    def _unpack_loss(self, batch: Batch, output: LossOutput) -> dict[str, Any]:
        """Store the output's updates in the replay, and return its loss and metrics by name."""
        if output.replay_updates:
            self.data.apply_updates(batch, output.replay_updates)
        # A subclass's hooks may log through `update_info`, as in AMAGO.
        return {"Loss": output.loss, **self.policy.update_info, **output.metrics}

    @property
    def _needs_forward(self) -> bool:
        """Whether the loss must go through `forward`, for AMAGO's code, DDP or torch's hooks."""
        is_wrapped = self.policy_aclr is not self.policy or has_hooks(self.policy)
        has_amago_code = LOSS.has_amago_form(self.policy)
        return is_wrapped or has_amago_code or bool(self.overridden("compute_loss", "train_step"))

    def _losses_from_hook(self, batch: Batch, log_step: bool) -> dict[str, Any]:
        self._loss_parts = parts = LossParts(self.policy)
        losses = dict(self.compute_loss(batch, log_step=log_step))
        self._loss_parts = None
        return losses | {"Loss": parts.total(losses)}

    def compute_loss(self, batch: Batch, log_step: bool) -> dict[str, Any]:
        """Return `Loss` and the agent's metrics. An override's result is what is trained on."""
        with self.caster():
            output = loss_from_forward(self.policy_aclr, self.policy, batch, log_step)
        if output.replay_updates:
            self.data.apply_updates(batch, output.replay_updates)
        return (self._loss_parts or LossParts(self.policy)).hand_out(output)

    def get_grad_norms(self) -> dict[str, Any]:
        return self.policy.get_grad_norms()

    # Evaluating and logging

    def evaluate_val(self) -> dict[str, float] | None:
        """Validate the policy. `target_score` and the best checkpoint go by its `Score`.

        An override that does not call this method returns or logs a `Score` of its own.
        """
        self.evaluator.last_validation = metrics = self.evaluator.validate()
        scored = with_score(metrics, self.evaluator.score(metrics))
        self.log(scored, key="val")
        return scored

    def evaluate_final(self) -> dict[str, float]:
        """Run the evaluation that gives the score in summary.json."""
        if not self.evaluator.final_episodes:
            return {}
        with self.progress.clock.evaluating(), self.stopper.ignoring_deadline():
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
        seed = self.seed_for("test", next(self._test_numbers))
        writer = TrajectoryWriter(save_trajs_to, self.save_trajs_as) if save_trajs_to else None
        with closing(build_pool(self, make_test_env, "make_test_env", seed, writer=writer)) as envs:
            require_same_spaces(self.train_envs.shape, envs.shape)
            envs.weights_version = self.weights_version
            if timesteps is None and episodes is None:
                episodes = self.evaluator.final_episodes
            options = {"render": render, "save_on_done": writer is not None}
            metrics = self.evaluator.play(envs, seed, timesteps, episodes, **options)
        self.log(metrics, key="test")
        return metrics

    def policy_metrics(
        self, returns: Sequence[ReturnHistory], specials: Sequence[SpecialMetricHistory] | None
    ) -> dict[str, float]:
        return summarize(returns, specials)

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
        self.tracker.write(key, metrics, axes)
        self.console.note(key, metrics, axes)

    def report_unused_bindings(self) -> None:
        has_workers = self.env_mode == "async" or self.speedups.second_core
        self._unused.report(has_workers or not self.collects or bool(self.run_backends.collector))

    # Saving and loading. Only the run folder's owner writes.

    def save_checkpoint(self) -> None:
        self.claim.take()
        self._record_whether_to_sample()
        self.flush_trajectories()
        self.learner.settle()
        if self.owns_folder:
            self.pacing.count_files_as_collected()
            self.data.on_checkpoint()
            if self.progress.updates and self._unused.is_due:
                self.report_unused_bindings()
        self.checkpointer.save(self.epoch, self.run_seed)

    def write_latest_policy(self) -> None:
        if self.owns_folder:
            self.claim.take()
            self._record_whether_to_sample()
            self.checkpointer.write_blueprint()
            finished = self.stopper.reason is not None and not self.stopper.paused
            self.pacing.weights.publish(self.policy, self.pacing.own_status(finished))

    def _record_whether_to_sample(self) -> None:
        """Have the saved policy act as it is scored, unless a script has fixed how to score."""
        if self.always_score or self.sample_actions_val is None:
            self.blueprint.sample_actions = self.evaluator.samples_actions

    def read_latest_policy(self) -> None:
        self.claim.note_loaded(self.folder.latest)
        fetch = self.run_backends.fetch_weights or self.pacing.weights.fetch
        status = fetch(self.policy)
        if status is not None:
            self.pacing.on_learner_status(status, self.train_envs)

    def load_checkpoint(self, epoch: int, resume_training_state: bool = True) -> None:
        """Load an epoch's weights. With its training state, `learn` goes on from the next."""
        if resume_training_state:
            restore(self, CheckpointReader(self.folder, self.ranks).of_epoch(epoch))
            self.claim.note_loaded(self.folder.state_of(epoch))
        else:
            self.load_checkpoint_from_path(self.folder.weights_of(epoch), False)
            self.epoch = epoch

    def load_checkpoint_from_path(self, path: PathLike, is_accelerate_state: bool = True) -> None:
        """Load a training state's folder, or else a file of weights. `epoch` stays as it is."""
        reader = CheckpointReader(self.folder, self.ranks)
        if is_accelerate_state:
            epoch = self.progress.next_epoch
            restore(self, reader.at(Path(path)))
            self.epoch = epoch
            self.claim.note_loaded(path)
            return
        state = self.policy.adopt_weights(reader.weights_at(Path(path)))
        load_weights(self.policy, state, Path(path))
        self.claim.note_loaded(path)
        self.policy.on_checkpoint_loaded(is_resume=False)
        for callback in self.callbacks:
            callback.on_new_weights(self)

    def flush_trajectories(self) -> None:
        """Put every finished trajectory on disk."""
        for envs in self._pools:
            envs.flush()

    def delete_buffer_from_disk(self) -> None:
        self.flush_trajectories()
        self.ranks.barrier()  # so that no rank is still writing
        if self.owns_folder:
            self.data.delete()

    def _close_envs(self) -> None:
        with ExitStack() as stack:
            stack.callback(self._pools.clear)
            stack.callback(vars(self).pop, "val_envs", None)
            for envs in self._pools:
                stack.callback(envs.close)
            if hasattr(self, "rollout_worker"):
                stack.callback(self.rollout_worker.close)
            self.flush_trajectories()

    def close(self) -> None:
        """Save finished trajectories, stop the env workers, and end the wandb run."""
        with ExitStack() as stack:
            stack.callback(self.tracker.close)
            stack.push(self._until_closed)
            for callback in self.callbacks:
                stack.callback(callback.close)
            if hasattr(self, "rollouts"):
                stack.callback(self.rollouts.graphs.clear)
            if self.update_graph:
                stack.callback(self.update_graph.release)
            self._close_envs()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.tracker.note_error(*raised[1:2])
        self.close()
