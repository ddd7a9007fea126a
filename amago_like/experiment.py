"""`Experiment`: the parts of a run, the order they are built in, and the hooks between them."""

import functools
import itertools
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from amago_like.agent import BaseAgent
from amago_like.agent.blueprint import Blueprint
from amago_like.compat.adapters import loss_through
from amago_like.compat.experiment import AmagoAliases
from amago_like.compat.losses import LossParts
from amago_like.contract import LossOutput, State
from amago_like.engine.acting.ahead import AheadCollector, describe_second_core
from amago_like.engine.acting.collection import Collector
from amago_like.engine.acting.evaluation import Evaluator
from amago_like.engine.acting.pools import build_pool, validation_pool
from amago_like.engine.acting.rollout import PolicyRunner
from amago_like.engine.acting.second_core import may_fork_validation, why_not_ahead
from amago_like.engine.acting.worker import RolloutWorker
from amago_like.engine.callbacks.averaging import EMA
from amago_like.engine.callbacks.base import by_checkpoint_name
from amago_like.engine.checkpoints.checkpointer import Checkpointer
from amago_like.engine.checkpoints.migrations import bind_implied, implied_by
from amago_like.engine.checkpoints.reading import CheckpointReader
from amago_like.engine.checkpoints.restoring import restore, resume
from amago_like.engine.checkpoints.saved_settings import (
    default_settings,
    describe_settings,
)
from amago_like.engine.checkpoints.transfer import start_from
from amago_like.engine.checkpoints.weights import load_weights
from amago_like.engine.distributed.exchange import DiskWeights
from amago_like.engine.distributed.pacing import Pacing
from amago_like.engine.distributed.ranks import Ranks, make_accelerator
from amago_like.engine.graphs.plan import GraphPlan
from amago_like.engine.graphs.update import UpdateGraph
from amago_like.engine.learning.flat import FlatLearner
from amago_like.engine.learning.learner import Learner, autocast
from amago_like.engine.learning.optimizers import Optimizers, make_optimizers
from amago_like.engine.learning.speedups import Speedups
from amago_like.engine.logging import summary
from amago_like.engine.logging.reporting import Console, with_score
from amago_like.engine.logging.tracking import History, Tracker, plain_metrics
from amago_like.engine.run.claim import FolderClaim
from amago_like.engine.run.folder import RunFolder, new_run_name
from amago_like.engine.run.loop import EpochLoop
from amago_like.engine.run.options import NO_ENV
from amago_like.engine.run.role import Backends, Role
from amago_like.engine.run.schedule import Progress
from amago_like.engine.run.stopping import Limits, Stopper
from amago_like.envs import AMAGOEnv, EnvPool, ReturnHistory, SpecialMetricHistory
from amago_like.envs.exploration import FULLY_ANNEALED
from amago_like.envs.goals import has_goals, open_judge
from amago_like.envs.logged_units import acting_within
from amago_like.envs.makers import EnvMaker, SpacesOnly, listed, with_arguments
from amago_like.envs.vector.histories import Histories, summarize
from amago_like.envs.vector.pool import require_same_spaces
from amago_like.envs.vector.stand_ins import BorrowedEnvs, DeferredEnvs
from amago_like.errors import ConfigError
from amago_like.files import PathLike, require_writable, write_json
from amago_like.loading import Batch, DiskTrajDataset, RLDataset, TrajectoryWriter
from amago_like.loading.datasets.loader import make_loader
from amago_like.loading.importers.adoption import Spaces, adopt_episodes, labels_of, spaces_of
from amago_like.settings import configurable, gin_state
from amago_like.settings.config_files import is_users
from amago_like.settings.usage import UnusedBindings
from amago_like.system.hardware import available_cores
from amago_like.system.seeding import derive_seed, seed_globals, seed_torch

if TYPE_CHECKING:
    from accelerate import Accelerator

__all__ = ["Experiment"]

Self = TypeVar("Self", bound="Experiment")


@configurable("experiment")
class Experiment(AmagoAliases):
    """Trains an agent. Only `make_train_env` is required.

    Each argument is an attribute, which a script may edit until `start`.

        with Experiment(make_train_env="CartPole-v1", epochs=10) as experiment:
            experiment.learn()
    """

    # The parts, in the order that `start` builds them.
    console: Console
    stopper: Stopper
    train_envs: EnvPool
    collector: Collector
    evaluator: Evaluator
    pacing: Pacing
    train_dloader: DataLoader
    blueprint: Blueprint
    rollouts: PolicyRunner
    rollout_worker: RolloutWorker
    policy_aclr: nn.Module
    graph_plan: GraphPlan
    learner: Learner
    update_graph: UpdateGraph | None
    tracker: Tracker
    checkpointer: Checkpointer

    def __post_init__(self) -> None:
        self.run_backends, self.other_exchange = Backends(), None
        self.always_score = False
        """Have `learn` end with an evaluation even if it does no validation."""
        self.started_at: float | None = None
        """When the command began, by `time.monotonic`. The next `learn` counts from there."""
        self.outcome: dict[str, Any] = {}
        """What the last `learn` wrote to summary.json."""
        self.progress, self.tracker = Progress(), Tracker(None)
        self.started = self.resumed = self.defers_train_envs = False
        self.start_number = 0
        self._pools: list[EnvPool] = []
        self._until_closed = ExitStack()
        self._loss_parts: LossParts | None = None
        self._test_numbers = itertools.count()

    # What follows from the options. None of it is written back to them before `start`.

    @functools.cached_property
    def accelerator(self) -> "Accelerator":
        self.follow_launcher()
        timeout = self.rank_timeout_minutes
        return make_accelerator(self.mixed_precision, self.batches_per_update, timeout)

    @functools.cached_property
    def ranks(self) -> Ranks:
        self.accelerator.wait_for_everyone()  # building it is what joins the process group
        return Ranks(self.rank_timeout_minutes)

    @functools.cached_property
    def speedups(self) -> Speedups:
        return Speedups()

    @property
    def DEVICE(self) -> torch.device:
        return self.accelerator.device

    @property
    def process_role(self) -> Role:
        return Role.of(self.collects, self.always_load_latest and not self.learns)

    @property
    def is_actor(self) -> bool:
        return self.process_role.follows

    @property
    def owns_folder(self) -> bool:
        """Other ranks and actors may share the run folder, and must not write over its files."""
        return self.ranks.is_main and not self.process_role.follows

    @property
    def is_sole_reader(self) -> bool:
        """No other process is waiting for this one's trajectories."""
        return self.learns and self.ranks.count == 1

    @functools.cached_property
    def _drawn_seed(self) -> int:
        return self.ranks.from_main(int(torch.randint(2**31, ())))

    @property
    def run_seed(self) -> int:
        return self._drawn_seed if self.seed is None else self.seed

    def seed_for(self, *labels: int | str) -> int:
        """The seed of this rank's random stream for some purpose."""
        return self.stream(*labels)

    def stream(self, *labels: int | str) -> int:
        """The released name of `seed_for`, and the one to override."""
        return derive_seed(self.run_seed, self.ranks.rank, *labels)

    @functools.cached_property
    def _new_name(self) -> str:
        return self.ranks.from_main(new_run_name(self.make_train_env))

    @property
    def folder(self) -> RunFolder:
        name = self._new_name if self.run_name is None else self.run_name
        return RunFolder(Path(self.ckpt_base_dir, name))

    @functools.cached_property
    def _default_dataset(self) -> RLDataset:
        return self.folder.default_dataset(self.agent_type)

    @property
    def data(self) -> RLDataset:
        """`dataset`, which by default is a replay buffer in the run folder."""
        return self._default_dataset if self.dataset is None else self.dataset

    @property
    def held_out_data(self) -> RLDataset | None:
        own = self.data if self.data.holds_out else None
        return own if self.val_dataset is None else self.val_dataset

    @property
    def datasets(self) -> list[RLDataset]:
        return [self.data] + ([] if self.val_dataset is None else [self.val_dataset])

    @property
    def train_makers(self) -> EnvMaker | Sequence[EnvMaker]:
        """Without an env, one that only has the spaces of the data stands in."""
        if self.make_train_env is not None:
            return with_arguments(self.make_train_env, self.env_kwargs)
        return functools.partial(SpacesOnly, *self._spaces_of_data())

    def _spaces_of_data(self) -> Spaces:
        if self.data_from is None:
            spaces = self.data.env_spaces()
        else:
            spaces = spaces_of(self.data_from, self.folder.path if self.resume else None)
        if spaces is None:
            raise ConfigError(NO_ENV)
        return spaces

    @property
    def _has_bounds_from_logs(self) -> bool:
        has_logs = self.data_from is not None or self.data.knows_action_units
        return has_logs and self.make_train_env is None

    @property
    def val_makers(self) -> EnvMaker | Sequence[EnvMaker]:
        if self.make_val_env is None:
            return self.train_makers
        makers = with_arguments(self.make_val_env, self.env_kwargs)
        if self._has_bounds_from_logs:
            labels = labels_of(self.data_from, self.folder.path, self.resume, self.has_env)
            actions = self._spaces_of_data()[1]
            return acting_within(listed(makers, "make_val_env"), actions, not labels.action_labels)
        return makers

    @property
    def policy(self) -> BaseAgent:
        """The agent itself; `policy_aclr` may be wrapped for data-parallel training."""
        return self._agent

    @property
    def weights_version(self) -> int:
        status = self.pacing.status
        return status.updates if status and self.process_role.follows else self.progress.updates

    # Building

    def start(self) -> None:
        """Build everything. A failure leaves no process behind."""
        self.check_options()
        self.seed_was_given = self.seed is not None
        self.speedups.prepare_process(self.DEVICE)
        folder, ranks = self.folder, self.ranks
        self.run_name = folder.path.name if self.run_name is None else self.run_name
        self.console = Console(self.verbose and ranks.is_main)
        self.stopper = Stopper(self.progress, ranks)
        if self.average_weights and not any(isinstance(one, EMA) for one in self.callbacks):
            self.callbacks = [EMA(), *self.callbacks]
        ranks.on_main(folder.refuse_foreign_files)
        require_writable(folder.path)
        with ranks.translate_distributed_errors(), ExitStack() as on_failure:
            on_failure.callback(self.close)
            on_failure.callback(setattr, self, "seed", self.seed)
            resuming = self.resume and not self.process_role.follows
            if resuming and self.owns_folder:
                on_failure.enter_context(summary.noting_failure(folder, summary.if_paused))
            # Read first, since the envs and the data need its seed.
            newest = CheckpointReader(folder, ranks).newest() if resuming else None
            self.seed = newest.seed if newest and not self.seed_was_given else self.run_seed
            if ranks.is_main:
                self.start_number = folder.claim_start_number()
                on_failure.callback(folder.release_start_number, self.start_number)
            self.start_number = ranks.from_main(self.start_number)
            self._claim = FolderClaim(folder, self, self.start_number)
            self._unused = UnusedBindings(folder.starts / str(self.start_number))
            bind_implied(ranks.on_main(lambda: implied_by(folder, self.init_from)))
            seed_globals(self.seed_for("globals", self.start_number))
            self.init_dsets()
            env_summary = self.init_envs()
            self.init_dloaders()
            ranks.sum(0)  # data may be slow on some, and only this wait has no time limit
            self.init_model()
            self.init_checkpoints()
            for callback in self.callbacks:
                callback.prepare(self)
            if resuming:
                resume(self, newest)
            self.resumed = newest is not None
            if self.init_from is not None and newest is None:
                start_from(self, RunFolder(self.init_from))
                self._skip_first_exploration()
            for dataset in self.datasets:
                dataset.expect_agent(self.policy)
            self._prepare_hindsight()
            self.speedups.prepare_data(self.data, self.DEVICE)
            for callback in () if self.resumed else self.callbacks:  # data may have set some
                callback.on_new_weights(self)
            self.init_logger()
            on_failure.pop_all()
        self.started = True
        if self.verbose:
            self.summary(env_summary=env_summary)

    def _skip_first_exploration(self) -> None:
        """Start exploration at its final rate, unless the user has set its first one."""
        firsts = ("EpsilonGreedy.eps_start", "BilevelEpsilonGreedy.eps_start_start")
        if not any(map(is_users, firsts)):
            self.progress.steps_per_env = FULLY_ANNEALED
            self.train_envs.set_exploration_steps(FULLY_ANNEALED)

    def _prepare_hindsight(self) -> None:
        data = self.data
        if not (isinstance(data, DiskTrajDataset) and data.hindsight_share and self.learns):
            return
        if has_goals(self.train_envs.single_observation_space):
            maker = listed(self.train_makers, "make_train_env")[0]
            data.goal_env = open_judge(maker, self._until_closed)

    def init_dsets(self) -> RLDataset:
        self.dataset = self.data
        self._check_dataset()
        for dataset in self.datasets:
            dataset.configure_from_experiment(self)
        return self.dataset

    def init_envs(self) -> str:
        self._close_envs()
        self._adopt_exchange(self.is_sole_reader)
        collector_type, sink = self.part_type("collector_type", Collector), self.run_backends.sink
        may_lead = collector_type is Collector and self._wants_second_core
        may_lead = may_lead and not (why_not_ahead(self, Experiment) or self.val_in_train_envs)
        if self.process_role.collects and sink is None:
            sink = self.data.open_writer(self.save_trajs_as, self.is_sole_reader)
        # Whether a lone env allows a second copy shows only beside it.
        stepped_elsewhere = self.run_backends.collector or (may_lead and not self.has_one_env)
        is_idle = stepped_elsewhere or not self.process_role.collects
        self.defers_train_envs = bool(is_idle) and self.env_mode != "already_vectorized"
        envs = collector_type.make_envs(self, self.seed_for("envs", self.start_number), sink)
        self._pools.append(envs)
        self.train_envs, self.rl2_space, self.hidden_state = envs, envs.rl2_space, None
        if not isinstance(envs.stepper, DeferredEnvs):
            envs.reset()
        if (source := self.data_from) is not None and not self.process_role.follows:
            self.ranks.on_main(self._take_folder)  # since the data replaces what is there
            spaces = envs.shape.observation_space, envs.shape.action_space
            # This refuses logs with other words, before they replace the run's copies.
            labels_of(source, self.folder.path, self.resume, self.has_env)
            self.ranks.on_main(lambda: adopt_episodes(source, *spaces, self.data, self.has_env))
        for dataset in self.datasets:
            dataset.expect_actions(envs.shape.action_space)
            dataset.expect_spaces(envs.rl2_space)
        if self.validates or (may_lead and self.parallel_actors == 1):
            require_same_spaces(envs.shape, self.val_envs.shape)
            may_lead = may_lead and not isinstance(self.val_envs.stepper, BorrowedEnvs)
        collector_type = AheadCollector if may_lead else collector_type
        self.collector = (self.run_backends.collector or collector_type)(self)
        self.evaluator = self.part_type("evaluator_type", Evaluator)(self)
        self.pacing = Pacing(self)
        return summary.describe_envs(envs, self.env_mode)

    @property
    def _wants_second_core(self) -> bool:
        trains = self.process_role is Role.TRAINER and self.learns and self.DEVICE.type == "cpu"
        return self.speedups.second_core and trains

    def _may_fork_validation(self) -> bool:
        proven = isinstance(self.collector, AheadCollector) and self.collector.fork_has_worked
        return proven and self.validates and may_fork_validation(self, Experiment)

    @functools.cached_property
    def val_envs(self) -> EnvPool:
        """They are built when they are first needed, since many runs never step them."""
        seed = self.seed_for("val envs", self.start_number)
        lender = self.train_envs if self.may_lend_envs else None
        envs = validation_pool(self, self.val_makers, seed, lender)
        self._pools.append(envs)
        return envs

    def init_dloaders(self) -> DataLoader:
        """A loader whose first pass gives the rest of this epoch's batches."""
        first, count = self.progress.batches, self.pacing.batches_due()
        self.train_dloader = make_loader(
            self.data,
            self.size_of_batches,
            self.seed_for("batches"),
            range(first, first + count),
            workers=self.dloader_workers and min(self.dloader_workers, available_cores()),
            pin_memory=self.speedups.asynchronous and self.DEVICE.type == "cuda",
        )
        return self.train_dloader

    def make_blueprint(self) -> Blueprint:
        shape = self.train_envs.shape
        observed, actions = shape.observation_space, shape.action_space
        types = (self.agent_type, self.tstep_encoder_type, self.traj_encoder_type)
        blueprint = Blueprint(observed, actions, *types, self.max_seq_len, self.action_repeat)
        blueprint.labels = labels_of(self.data_from, self.folder.path, self.resume, self.has_env)
        blueprint.bounds_from_logs = self._has_bounds_from_logs
        allowed = gin_state.bound(AMAGOEnv).get("allow_running_normalizers", False)
        blueprint.allow_running_normalizers = bool(allowed)
        return blueprint

    def init_model(self) -> None:
        self.blueprint = self.make_blueprint()
        seed_torch(derive_seed(self.run_seed, "weights"))  # the same on every rank
        self._adopt_agent(agent := self.blueprint.build().to(self.DEVICE))
        self.speedups.prepare_agent(agent)
        self.rollouts = PolicyRunner(
            agent, self.DEVICE, self.speedups, self.caster, self._after_step, self.console.say
        )
        self.rollout_worker = RolloutWorker(
            self.train_envs,
            self.rollouts,
            self.run_backends.weights or DiskWeights(self.folder.latest),
            functools.partial(self.seed_for, "collect", self.start_number),
        )
        made = self.init_optimizer(agent)
        optimizers = made if isinstance(made, dict) else {"optimizer": made}
        self.graph_plan = GraphPlan.of(self, optimizers, Experiment)
        # Searching the graph costs time, so it is done only where a module may need it.
        self.accelerator.ddp_handler.find_unused_parameters = not agent.is_pure
        self.policy_aclr = self.accelerator.prepare_model(  # for evaluation is without DDP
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
            skip_on_device=self.speedups.asynchronous,
        )
        self.update_graph = None
        if isinstance(self.learner, FlatLearner):
            self.update_graph = UpdateGraph(agent, self.learner, self._loss, self.console.say)
        self.lr_schedule = next(iter(self.learner.schedules.values()))

    def init_optimizer(self, policy: BaseAgent) -> torch.optim.Optimizer | Optimizers:
        """One optimizer, or several by name over disjoint parameters."""
        graphs = self.speedups.records_on(self.DEVICE)
        fused = self.DEVICE.type == "cpu" or self.speedups.asynchronous or graphs or None
        settings = (self.optimizer_type, self.learning_rate, self.l2_coeff, fused)
        optimizers = make_optimizers(policy, *settings)
        return next(iter(optimizers.values())) if len(optimizers) == 1 else optimizers

    def init_checkpoints(self) -> None:
        folder = self.folder
        self.ckpt_dir = str(folder.ckpts)
        metrics = (
            folder.actor_metrics(self.start_number) if self.process_role.follows else folder.metrics
        )
        self.tracker = self.run_backends.tracker or Tracker(metrics if self.ranks.is_main else None)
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
        for name in [
            "progress",
            "pacing",
            "learner",
            "tracker",
            "dataset",
            "collector",
            "evaluator",
        ]:
            self.checkpointer.register(name, getattr(self, name))
        for name, callback in by_checkpoint_name(self.callbacks).items():
            self.checkpointer.register(name, callback)
            self.checkpointer.register(f"interval of {name}", callback.interval)

    def init_logger(self) -> None:
        if self.owns_folder:
            self._claim.record_settings()
        if self.log_to_tensorboard and self.owns_folder:
            self.tracker.start_tensorboard(self.folder.path / "tensorboard", self.progress.updates)
        if self.log_to_wandb:
            self.tracker.start_wandb(
                self.folder.path / "wandb_logs" / (f"actor-{self.start_number}" * self.is_actor),
                self.resume,
                project=self.wandb_project,
                entity=self.wandb_entity,
                name=self.run_name,
                group=self.wandb_group_name,
                config=self.settings,
            )

    def _take_folder(self) -> None:
        if self.owns_folder:
            self._claim.take(counts_from_zero=not any(self.progress.position))

    @property
    def _speed_summary(self) -> list[str]:
        why_not = why_not_ahead(self, Experiment) if self._wants_second_core else None
        cores = describe_second_core(self.collector, why_not)
        return [*self.graph_plan.notes, *self.speedups.notes, *cores]

    def summary(self, env_summary: str) -> None:
        self.console.say(summary.describe_run(self, self, env_summary, self._speed_summary))

    # Running

    def learn(self) -> History:
        """Run epochs until a limit is reached, then save, evaluate and write summary.json.

        Returns the rows that the run has logged, before any resume too.
        SIGTERM and Ctrl-C end the step in progress, save, and then raise as they normally would.
        """
        started_at, self.started_at = self.started_at or time.monotonic(), None
        if not self.started:
            self.start()
        self.ranks.on_main(self._take_folder)
        limits = Limits(self.epochs, self.budget, self.max_minutes, self.steps_per_run, started_at)
        with (
            self.tracker.watching(),
            self.ranks.translate_distributed_errors(),
            self.stopper.enforcing(limits),
        ):
            earlier = self.ranks.on_main(
                lambda: summary.summary_at(self.progress, self.folder) if self.resumed else None
            )
            if earlier and summary.still_finished(earlier, self.stopper, self.target_score):
                self.console.say(f"This run has already finished ({earlier['stopped_by']}).")
                self.outcome = earlier
                return self.tracker.history
            final = self._run_epochs()
            if not self.process_role.follows:
                self.outcome = self._summarize(final)
            if self.owns_folder:
                write_json(self.folder.summary, self.outcome)
                self._unused.report(not self.collects or bool(self.run_backends.collector))
        return self.tracker.history

    def _run_epochs(self) -> dict[str, float]:
        with ExitStack() as stack:
            if self.owns_folder:
                self.folder.summary.unlink(missing_ok=True)  # a kill must not leave a stale one
                noting = summary.noting_failure(self.folder, lambda _: self._summarize({}))
                stack.enter_context(noting)
            return EpochLoop(self, self, self._may_fork_validation).run(self.always_score)

    def _summarize(self, final: dict[str, float]) -> dict[str, Any]:
        logged = self.tracker.state_dict()["bytes"]
        return summary.summarize_run(self, self, self.evaluator, final, logged)

    def collect_new_training_data(self) -> None:
        self._take_folder()
        metrics = self.collector.collect()
        self.rollout_worker.deliver()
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
        options = render, save_on_done, episodes, sample
        return self.rollouts.interact(envs, timesteps, hidden_state, *options)

    def _after_step(self) -> bool:
        self.console.tick()
        return self.stopper.stop_requested

    def caster(self) -> AbstractContextManager[Any]:
        return autocast(self.DEVICE, self.mixed_precision)

    def train_step(self, batch: Batch, log_step: bool) -> dict[str, Any]:
        """Learn from one batch. Every `batches_per_update` calls make one optimizer step."""
        batch = batch.to(self.DEVICE)
        if not self.policy.training:
            self.policy_aclr.train()
        if self.update_graph and not log_step and (output := self.update_graph.learn_from(batch)):
            if output.replay_updates:
                self.data.apply_updates(batch, output.replay_updates)
            return {"Loss": output.loss, **output.metrics}
        losses: dict[str, Any] = {}

        def compute() -> Tensor:
            self._loss_parts = parts = LossParts(self.policy)
            losses.update(self.compute_loss(batch, log_step=log_step))
            losses["Loss"], self._loss_parts = parts.total(losses), None
            return losses["Loss"]

        norms = self.get_grad_norms if log_step else None
        of_step = self.learner.learn_from(int(batch.lengths.sum()), compute, norms)
        return {k: v.detach() if isinstance(v, Tensor) else v for k, v in losses.items()} | of_step

    def compute_loss(self, batch: Batch, log_step: bool) -> dict[str, Any]:
        """`Loss` and the agent's metrics. The update is made from what an override returns."""
        output = self._loss(batch, log_step)
        if output.replay_updates:
            self.data.apply_updates(batch, output.replay_updates)
        return (self._loss_parts or LossParts(self.policy)).hand_out(output)

    def _loss(self, batch: Batch, log_step: bool = False) -> LossOutput:
        with self.caster():
            return loss_through(self.policy_aclr, self.policy, batch, log_step)

    def get_grad_norms(self) -> dict[str, Any]:
        return self.policy.get_grad_norms()

    def evaluate_val(self) -> dict[str, float] | None:
        """`target_score` and the best checkpoint go by this validation's `Score`.

        An override that does not call it returns or logs a `Score` of its own.
        """
        self.evaluator.last_validation = metrics = self.evaluator.validate()
        return self._log_evaluation(metrics)

    def evaluate_final(self) -> dict[str, float]:
        """The evaluation behind the score in summary.json."""
        if not self.evaluator.final_episodes:
            return {}
        with self.progress.clock.evaluating(), self.stopper.ignoring_deadline():
            metrics = self.evaluator.final()
        self._log_evaluation(metrics)
        return metrics

    def _log_evaluation(self, metrics: dict[str, float]) -> dict[str, float]:
        self.log(scored := with_score(metrics, self.evaluator.score(metrics)), key="val")
        return scored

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

    # Saving and loading. Only the run folder's owner writes.

    def save_checkpoint(self) -> None:
        self._take_folder()
        self._note_way_of_acting()
        self.flush_trajectories()
        self.learner.settle()
        if self.owns_folder:
            self.pacing.count_files_as_collected()
            self.data.on_checkpoint()
            if self.progress.updates and self._unused.is_due:
                self._unused.report(not self.collects or bool(self.run_backends.collector))
        self.checkpointer.save(self.epoch, self.run_seed)

    def write_latest_policy(self) -> None:
        if self.owns_folder:
            self._take_folder()
            self._note_way_of_acting()
            self.checkpointer.write_blueprint()
            self.rollout_worker.weights.publish(self.policy, self.pacing.own_status())

    def _note_way_of_acting(self) -> None:
        """Record whether the saved policy should sample, unless a script fixed how to score."""
        if self.always_score or self.sample_actions_val is None:
            self.blueprint.sample_actions = self.evaluator.samples_actions

    def read_latest_policy(self) -> None:
        self._claim.note_loaded(self.folder.latest)
        self.pacing.on_learner_status(self.rollout_worker.load_weights())

    def load_checkpoint(self, epoch: int, resume_training_state: bool = True) -> None:
        """With the training state, `learn` goes on from the epoch after `epoch`."""
        if resume_training_state:
            restore(self, CheckpointReader(self.folder, self.ranks).of_epoch(epoch))
            self._claim.note_loaded(self.folder.state_of(epoch))
        else:
            self.load_checkpoint_from_path(self.folder.weights_of(epoch), False)
            self.epoch = epoch

    def load_checkpoint_from_path(self, path: PathLike, is_accelerate_state: bool = True) -> None:
        """Load a training state's folder, or else a file of weights. `epoch` stays as it is."""
        if is_accelerate_state:
            epoch = self.progress.next_epoch
            restore(self, CheckpointReader(self.folder, self.ranks).at(Path(path)))
            self.epoch = epoch
            self._claim.note_loaded(path)
            return
        state = self.policy.adopt_weights(
            CheckpointReader(self.folder, self.ranks).weights_at(Path(path))
        )
        load_weights(self.policy, state, Path(path))
        self._claim.note_loaded(path)
        self.policy.on_checkpoint_loaded(is_resume=False)
        for callback in self.callbacks:
            callback.on_new_weights(self)

    def flush_trajectories(self) -> None:
        """Put every finished trajectory on disk."""
        for envs in self._pools:
            envs.save_finished_trajs()
            if envs.writer is not None:
                envs.writer.flush()

    def delete_buffer_from_disk(self) -> None:
        self.flush_trajectories()
        self.ranks.sum(0)  # nobody is still writing
        if self.owns_folder:
            self.data.delete()

    def _close_envs(self) -> None:
        with ExitStack() as stack:
            stack.callback(self._pools.clear)
            stack.callback(vars(self).pop, "val_envs", None)
            for envs in self._pools:
                stack.callback(envs.close)
            if isinstance(collector := vars(self).get("collector"), AheadCollector):
                stack.callback(collector.close)
            self.flush_trajectories()

    def close(self) -> None:
        """Save finished trajectories, stop the env workers, and end the wandb run."""
        with ExitStack() as stack:
            stack.callback(self.tracker.close)
            stack.push(self._until_closed)
            for callback in self.callbacks:
                stack.callback(callback.close)
            self._close_envs()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.tracker.note_error(*raised[1:2])
        self.close()
