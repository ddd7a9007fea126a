"""Builds the parts of an `Experiment` from its options."""

import functools
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import gin
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from amago_like.agent import BaseAgent
from amago_like.agent.blueprint import Blueprint
from amago_like.engine.acting.collection import Collector, build_pool
from amago_like.engine.acting.evaluation import Evaluator
from amago_like.engine.acting.rollout import Rollouts
from amago_like.engine.checkpoints.checkpointer import Checkpointer
from amago_like.engine.checkpoints.restoring import named_callbacks, restore, restore_if_asked
from amago_like.engine.checkpoints.saved_settings import describe_settings, settings_as_gin
from amago_like.engine.checkpoints.weights import load_weights, read_weights
from amago_like.engine.distributed.exchange import DiskExchange, Exchange
from amago_like.engine.distributed.pacing import Pacing
from amago_like.engine.learning.learner import Learner
from amago_like.engine.learning.optimizers import Optimizers, make_optimizers
from amago_like.engine.learning.speedups import has_only_our_modules
from amago_like.engine.logging.reporting import Console, describe_run
from amago_like.engine.logging.tracking import Tracker
from amago_like.engine.run.context import Context
from amago_like.engine.run.schedule import Progress, Stopper
from amago_like.envs import EnvPool
from amago_like.envs.vector.pool import require_same_spaces
from amago_like.errors import ConfigError
from amago_like.files import PathLike, require_writable, write_text
from amago_like.hardware import available_cores
from amago_like.loading import Batch, RLDataset
from amago_like.loading.datasets.loader import make_loader
from amago_like.seeding import derive_seed, seed_globals, seed_torch

__all__: list[str] = []

_PARTS_WITH_STATE = (
    "progress",
    "pacing",
    "learner",
    "tracker",
    "dataset",
    "collector",
    "evaluator",
)
Self = TypeVar("Self", bound="Assembly")


@dataclass(eq=False, repr=False)
class Assembly(Context):
    """The half of `Experiment` that runs before the first epoch."""

    def __post_init__(self) -> None:
        self.progress = Progress()
        self.started = self.resumed = False
        self.start_number = 0
        self.tracker = Tracker(None)
        self._pools: list[EnvPool] = []
        self.other_exchange: Exchange | None = None
        """Set it before `start` to pass weights and trajectories by other means than files."""

    def __setattr__(self, name: str, value: Any) -> None:
        """AMAGO 3.1's names pass what they are given on to their successors."""
        super().__setattr__(name, value)
        if name == "sample_actions" and value is not None:
            self.sample_actions_train = self.sample_actions_val = value
        elif name == "critic_loss_weight" and value is not None and "_agent" in vars(self):
            vars(self._agent)[name] = value

    @property
    def policy(self) -> BaseAgent:
        """The agent itself; `policy_aclr` may be wrapped for data-parallel training."""
        return self._agent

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

    @property
    def weights_version(self) -> int:
        heard = self.pacing.status
        return heard.updates if heard and self.is_actor else self.progress.updates

    def start(self) -> None:
        """Build everything. A failure leaves no process behind."""
        self.check_options()
        self.seed_was_given = self.seed is not None
        self.speedups.prepare_process(self.DEVICE)
        self.console = Console(self.verbose and self.ranks.is_main)
        self.stopper = Stopper(self.progress, self.ranks)
        require_writable(self.folder.path)
        with self.ranks.translate_distributed_errors(), ExitStack() as on_failure:
            on_failure.callback(self.close)
            if self.ranks.is_main:
                self.start_number = self.folder.claim_start_number()
                on_failure.callback(self.folder.release_start_number, self.start_number)
            self.start_number = self.ranks.from_main(self.start_number)
            seed_globals(self.stream("globals", self.start_number))
            self.init_dsets()
            env_summary = self.init_envs()
            self.init_dloaders()
            self.init_model()
            self.init_checkpoints()
            for callback in self.callbacks:
                callback.prepare(self)
            restore_if_asked(self)
            for dataset in self.datasets:
                dataset.expect_agent(self.policy)
            for callback in () if self.resumed else self.callbacks:  # data may have set some
                callback.on_new_weights(self)
            self.init_logger()
            on_failure.pop_all()
        self.started = True
        if self.verbose:
            self.summary(env_summary=env_summary)

    def init_dsets(self) -> RLDataset:
        for dataset in self.datasets:
            dataset.configure_from_experiment(self)
        self.exchange = self.other_exchange or DiskExchange(self.folder.latest, self.data)
        return self.data

    def init_envs(self) -> str:
        self._close_envs()
        collector_type = self.part_type("collector_type", Collector)
        writer = None
        if self.collects:
            writer = self.exchange.open_writer(self.save_trajs_as, self.is_sole_reader)
        envs = collector_type.make_envs(self, self.stream("envs", self.start_number), writer)
        self._pools.append(envs)
        self.train_envs, self.rl2_space, self.hidden_state = envs, envs.rl2_space, None
        envs.reset()
        for dataset in self.datasets:
            dataset.expect_spaces(envs.rl2_space)
        if self.validates:
            require_same_spaces(envs.shape, self.val_envs.shape)
        self.collector = collector_type(self)
        self.evaluator = self.part_type("evaluator_type", Evaluator)(self)
        self.pacing = Pacing(self)
        names = sorted(set(envs.env_names))
        shown = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        return f"{envs.num_envs} x {shown} ({self.env_mode}); actions: {envs.shape.action_space}"

    @functools.cached_property
    def val_envs(self) -> EnvPool:
        seed = self.stream("val envs", self.start_number)
        envs = build_pool(self, self.val_makers, "make_val_env", seed)
        self._pools.append(envs)
        envs.reset()
        return envs

    def init_dloaders(self) -> DataLoader:
        """A loader whose first pass gives the rest of this epoch's batches."""
        first, count = self.progress.batches, self.pacing.batches_due()
        self.train_dloader = make_loader(
            self.data,
            self.size_of_batches,
            self.stream("batches"),
            range(first, first + count),
            workers=self.dloader_workers and min(self.dloader_workers, available_cores()),
            pin_memory=self.speedups.asynchronous and self.DEVICE.type == "cuda",
        )
        return self.train_dloader

    def make_blueprint(self) -> Blueprint:
        spaces = self.train_envs.shape.observation_space, self.train_envs.shape.action_space
        types = (self.agent_type, self.tstep_encoder_type, self.traj_encoder_type)
        return Blueprint(*spaces, *types, self.max_seq_len, self.action_repeat)

    def init_model(self) -> None:
        self.blueprint = self.make_blueprint()
        seed_torch(derive_seed(self.run_seed, "weights"))  # the same on every rank
        self._agent = agent = self.blueprint.build().to(self.DEVICE)
        given = self.critic_loss_weight
        self.critic_loss_weight = (
            getattr(agent, "critic_loss_weight", None) if given is None else given
        )
        for hook in ("edit_actor_mask", "edit_critic_mask"):
            if getattr(getattr(self, hook), "__func__", None) is not getattr(Assembly, hook):
                vars(agent)[hook] = getattr(self, hook)
        self.speedups.prepare_agent(agent)
        self.rollouts = Rollouts(agent, self.DEVICE, self.speedups)

        made = self.init_optimizer(agent)
        optimizers = made if isinstance(made, dict) else {"optimizer": made}
        # Searching the graph costs time, so it is done only where a user's module may need it.
        self.accelerator.ddp_handler.find_unused_parameters = not has_only_our_modules(agent)
        self.policy_aclr, self.optimizer, *_ = self.accelerator.prepare(agent, *optimizers.values())
        scaler = None
        if self.mixed_precision == "fp16":
            scaler = self.accelerator.scaler or torch.amp.GradScaler(self.DEVICE.type)
        self.learner = Learner(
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
        self.lr_schedule = next(iter(self.learner.schedules.values()))

    def init_optimizer(self, policy: BaseAgent) -> torch.optim.Optimizer | Optimizers:
        """One optimizer, or several by name over disjoint parameters."""
        fused = self.DEVICE.type == "cpu" or self.speedups.asynchronous or None  # torch chooses
        settings = (self.optimizer_type, self.learning_rate, self.l2_coeff, fused)
        optimizers = make_optimizers(policy, *settings)
        return next(iter(optimizers.values())) if len(optimizers) == 1 else optimizers

    def edit_actor_mask(self, batch: Batch, actor_loss: Tensor, pad_mask: Tensor) -> Tensor:
        """An override takes the place of the agent's hook of this name."""
        return type(self.policy).edit_actor_mask(self.policy, batch, actor_loss, pad_mask)

    def edit_critic_mask(
        self, batch: Batch, critic_loss: Tensor | None, pad_mask: Tensor
    ) -> Tensor:
        """An override takes the place of the agent's hook of this name."""
        return type(self.policy).edit_critic_mask(self.policy, batch, critic_loss, pad_mask)

    def init_checkpoints(self) -> None:
        folder = self.folder
        self.ckpt_dir = str(folder.ckpts)
        for path in (folder.states, folder.weights, folder.latest.parent):
            path.mkdir(parents=True, exist_ok=True)
        metrics = folder.metrics
        if self.is_actor:
            metrics = folder.path / "actors" / f"metrics-{self.start_number}.jsonl"
        self.tracker = Tracker(metrics if self.ranks.is_main else None)
        self.settings = describe_settings(self, self.blueprint)
        self.checkpointer = Checkpointer(
            folder, self.ranks, self.policy, self.blueprint, self.settings, self.keep_checkpoints
        )
        for name in _PARTS_WITH_STATE:
            self.checkpointer.register(name, getattr(self, name))
        for name, callback in named_callbacks(self).items():
            self.checkpointer.register(name, callback)
            self.checkpointer.register(f"interval of {name}", callback.interval)

    def init_logger(self) -> None:
        if self.owns_folder:
            write_text(self.folder.config, gin.operative_config_str())
            write_text(self.folder.settings, settings_as_gin(self))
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

    def summary(self, env_summary: str) -> None:
        self.console.say(describe_run(self, env_summary))

    def load_checkpoint(self, epoch: int, resume_training_state: bool = True) -> None:
        """With the training state, `learn` goes on from the epoch after `epoch`."""
        if not resume_training_state:
            self.load_checkpoint_from_path(self.folder.weights_of(epoch), False)
            self.epoch = epoch
            return
        saved = self.ranks.from_main(self.folder.states_by_epoch())
        if epoch not in saved:
            raise ConfigError(f"{self.folder.states} has epochs {list(saved)}, but not {epoch}.")
        restore(self, saved[epoch], self.checkpointer.read(saved[epoch]))

    def load_checkpoint_from_path(self, path: PathLike, is_accelerate_state: bool = True) -> None:
        """Load a training state's folder, or else a file of weights. `epoch` stays as it is."""
        path = Path(path)
        if is_accelerate_state:
            epoch = self.progress.next_epoch
            restore(self, path, self.checkpointer.read(path))
            self.epoch = epoch
            return
        if not self.ranks.from_main(path.is_file()):
            raise ConfigError(f"There are no saved weights at {path}.")
        state = self.ranks.from_main(read_weights(path)[0] if self.ranks.is_main else {})
        load_weights(self.policy, self.policy.adopt_weights(state), path)
        self.policy.on_checkpoint_loaded(is_resume=False)
        for callback in self.callbacks:
            callback.on_new_weights(self)

    def flush_trajectories(self) -> None:
        """Put every finished trajectory on disk."""
        for envs in self._pools:
            envs.save_finished_trajs()
            if envs.writer is not None:
                envs.writer.flush()

    def _close_envs(self) -> None:
        with ExitStack() as stack:
            stack.callback(self._pools.clear)
            stack.callback(vars(self).pop, "val_envs", None)
            for envs in self._pools:
                stack.callback(envs.close)
            self.flush_trajectories()

    def close(self) -> None:
        """Save finished trajectories, stop the env workers, and end the wandb run."""
        with ExitStack() as stack:
            stack.callback(self.tracker.close)
            for callback in self.callbacks:
                stack.callback(callback.close)
            self._close_envs()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
