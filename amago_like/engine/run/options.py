"""The arguments of `Experiment`. docs/configuration.md explains each."""

import math
import multiprocessing
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from amago_like.agent import Agent, BaseAgent
from amago_like.engine.acting.collection import Collector
from amago_like.engine.acting.evaluation import Evaluator
from amago_like.engine.learning.learner import RateSchedule
from amago_like.engine.run.schedule import Callback, Interval
from amago_like.envs.exploration import EpsilonGreedy
from amago_like.envs.makers import EnvMaker
from amago_like.envs.vector.pool import UNCUT
from amago_like.errors import ConfigError
from amago_like.files import PathLike
from amago_like.loading import RLDataset
from amago_like.loading.batch import PaddedSampling
from amago_like.loading.datasets.base import BatchSize
from amago_like.loading.replay.writer import Format
from amago_like.nets.traj_encoders import TformerTrajEncoder, TrajEncoder
from amago_like.nets.tstep_encoders import AutoTstepEncoder, TstepEncoder
from amago_like.settings import Count, CountOrInf, Fraction, NonNegative, Positive, Size, SizeOrInf
from amago_like.settings.checks import checked

__all__: list[str] = []

NO_ENV = "No env is set. Give --env ID, or set Experiment.make_train_env."


def _from_environment(name: str) -> Any:
    return field(default_factory=lambda: os.environ.get(name))


@dataclass(eq=False, repr=False)
class Options:
    # What is trained, and where
    run_name: str | None = None
    ckpt_base_dir: PathLike = "runs"
    max_seq_len: Size = 128
    dataset: RLDataset | None = None
    tstep_encoder_type: type[TstepEncoder] = AutoTstepEncoder
    traj_encoder_type: type[TrajEncoder] = TformerTrajEncoder
    agent_type: type[BaseAgent] = Agent
    val_timesteps_per_epoch: Count | None = None
    make_train_env: EnvMaker | Sequence[EnvMaker] | None = None
    make_val_env: EnvMaker | Sequence[EnvMaker] | None = None

    # Envs
    parallel_actors: Size = 12
    env_mode: Literal["async", "sync", "already_vectorized"] = "async"
    async_env_mp_context: str | None = None
    exploration_wrapper_type: Callable[..., Any] | None = EpsilonGreedy
    sample_actions_train: bool = True
    sample_actions_val: bool = True
    force_reset_train_envs_every: Count | None = None

    # Logging
    log_to_wandb: bool = False
    wandb_project: str | None = _from_environment("AMAGO_WANDB_PROJECT")
    wandb_entity: str | None = _from_environment("AMAGO_WANDB_ENTITY")
    wandb_group_name: str | None = None
    verbose: bool = True
    log_interval: Size = 300

    # Replay
    traj_save_len: SizeOrInf = 1e10
    has_dset_edit_rights: bool = True
    stagger_traj_file_lengths: bool = True
    save_trajs_as: Format = "traj"
    padded_sampling: PaddedSampling = "none"
    dloader_workers: Count = 0

    # Schedule
    epochs: CountOrInf = 1000
    start_learning_at_epoch: CountOrInf = 0
    start_collecting_at_epoch: CountOrInf = 0
    train_timesteps_per_epoch: Count = 1000
    train_batches_per_epoch: Count = 1000
    val_interval: Count | str | None = 20
    ckpt_interval: Count | str | None = 50
    always_save_latest: bool = True
    always_load_latest: bool = False

    # Optimisation
    batch_size: Size | None = 24
    batches_per_update: Size = 1
    learning_rate: NonNegative = 1e-4
    lr_warmup_steps: Count = 500
    grad_clip: CountOrInf | None = 1.0
    l2_coeff: NonNegative = 1e-3
    mixed_precision: Literal["no", "bf16", "fp16"] = "no"

    # Names from AMAGO 3.1, which override their successors when they are set
    sample_actions: bool | None = None
    critic_loss_weight: NonNegative | None = None

    # Beyond AMAGO
    seed: Count | None = None
    batch_timesteps: Size = 1024
    action_repeat: Size = 1
    train_ratio: Positive | None = None
    pretrain_updates: Count = 0
    optimizer_type: Literal["adamw", "muon", "laprop"] = "adamw"
    lr_decay_after: Size | None = None
    lr_cosine_until: Size | Literal["budget"] | None = None
    lr_final_share: Fraction = 0.0
    budget: str | None = None
    steps_per_run: Size | None = None
    max_minutes: Positive | None = None
    target_score: float | None = None
    keep_checkpoints: Size | None = 5
    resume: bool = False
    init_from: PathLike | None = None
    val_dataset: RLDataset | None = None
    log_to_tensorboard: bool = False
    collector_type: type[Collector] | None = None
    evaluator_type: type[Evaluator] | None = None
    callbacks: Sequence[Callback] = ()

    def check_options(self) -> None:
        """Scripts edit options between construction and `start`, so all are checked again."""
        for option in fields(Options):
            value = checked(f"Experiment.{option.name}", getattr(self, option.name), option.type)
            vars(self)[option.name] = value
        for name in ("val_interval", "ckpt_interval", "budget"):
            Interval(getattr(self, name), f"Experiment.{name}")
        _ = self.rate_schedule  # which refuses what it cannot follow
        if self.make_train_env is None and self.collects:
            raise ConfigError(NO_ENV)
        if self.traj_save_len < self.max_seq_len:
            raise ConfigError(
                f"Experiment.traj_save_len ({self.traj_save_len:g}) must be at least "
                f"max_seq_len ({self.max_seq_len})."
            )
        offline = not self.train_timesteps_per_epoch and self.start_collecting_at_epoch < math.inf
        if self.train_ratio is not None and offline:
            raise ConfigError("This run collects nothing, so set Experiment.train_ratio = None.")
        if self.val_dataset is not None and not getattr(self.agent_type, "has_held_out_loss", True):
            raise ConfigError(
                f"{self.agent_type.__name__} has no loss on held-out data. Leave "
                "Experiment.val_dataset unset."
            )
        contexts = multiprocessing.get_all_start_methods()
        if self.async_env_mp_context not in (None, *contexts):
            raise ConfigError(f"Experiment.async_env_mp_context must be None or in {contexts}.")
        if self.target_score is not None and not self.validates:
            raise ConfigError("A target score needs validation. Set Experiment.val_interval.")

    def part_type(self, name: str, usual: type) -> Any:
        """The collector's or evaluator's class: the one that is set, or the agent's, or `usual`."""
        given, needed = getattr(self, name), getattr(self.agent_type, name, None)
        if isinstance(given, type) and needed and not issubclass(given, needed):
            raise ConfigError(
                f"{self.agent_type.__name__} needs a {needed.__name__}, not a {given.__name__}. "
                f"Leave Experiment.{name} unset."
            )
        return given or needed or usual

    @property
    def rate_schedule(self) -> RateSchedule:
        end, budget = self.lr_cosine_until, Interval(self.budget)
        if end == "budget":
            if budget.unit != "update":
                raise ConfigError(
                    "Experiment.lr_cosine_until is 'budget', so the budget must be in updates."
                )
            end = math.ceil(budget.length)
        return RateSchedule(self.lr_warmup_steps, self.lr_decay_after, end, self.lr_final_share)

    @property
    def collects(self) -> bool:
        return self.train_timesteps_per_epoch > 0 and self.start_collecting_at_epoch < math.inf

    @property
    def learns(self) -> bool:
        return self.train_batches_per_epoch > 0 and self.start_learning_at_epoch < math.inf

    @property
    def paces_training(self) -> bool:
        """`train_ratio` sets the length of epochs. With separate actors it makes one side wait."""
        return self.train_ratio is not None and self.collects and self.learns

    @property
    def has_env(self) -> bool:
        return self.make_train_env is not None or self.make_val_env is not None

    @property
    def validates(self) -> bool:
        return bool(self.val_interval) and self.val_timesteps_per_epoch != 0

    @property
    def is_actor(self) -> bool:
        """It follows the weights of a learner in another process, which owns the run folder."""
        return self.always_load_latest and not self.learns

    @property
    def size_of_batches(self) -> BatchSize:
        return BatchSize(self.batch_size, self.batch_timesteps)

    @property
    def trajectory_lengths(self) -> tuple[int, int]:
        """A trajectory is cut once it exceeds `traj_save_len`, give or take a window."""
        if self.traj_save_len >= UNCUT[0] // 2:
            return UNCUT
        length = int(self.traj_save_len) + 1
        staggered = self.stagger_traj_file_lengths and self.max_seq_len < self.traj_save_len
        spread = self.max_seq_len if staggered else 0
        return length - spread, length + spread
