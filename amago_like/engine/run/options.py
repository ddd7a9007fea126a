"""The arguments of `Experiment`, and what follows from them alone."""

import math
import multiprocessing
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

from amago_like.agent import Agent, BaseAgent
from amago_like.engine.acting.collection import Collector
from amago_like.engine.acting.evaluation import Evaluator
from amago_like.engine.callbacks.base import Callback
from amago_like.engine.checkpoints.saved_settings import note_secret_settings
from amago_like.engine.distributed.launcher import follow_launcher
from amago_like.engine.learning.learner import RateSchedule
from amago_like.engine.run.role import Role
from amago_like.engine.run.schedule import Interval
from amago_like.envs.exploration import EpsilonGreedy, works_on_whole_batches
from amago_like.envs.makers import EnvMaker
from amago_like.envs.vector.pool import UNCUT
from amago_like.errors import ConfigError
from amago_like.loading import BatchSize, RLDataset
from amago_like.loading.batch import PaddedSampling
from amago_like.loading.replay.writer import Format
from amago_like.nets.traj_encoders import TformerTrajEncoder, TrajEncoder
from amago_like.nets.tstep_encoders import AutoTstepEncoder, TstepEncoder
from amago_like.settings import Count, CountOrInf, Fraction, NonNegative, Positive, Size, SizeOrInf
from amago_like.settings.checks import checked
from amago_like.system.devices import DeviceChoice
from amago_like.system.files import PathLike
from amago_like.system.overrides import overrides

T = TypeVar("T")
NO_ENV = "No env is set. Give --env ID, or set Experiment.make_train_env."


def _from_environment(name: str) -> Any:
    return field(default_factory=lambda: os.environ.get(name))


@dataclass(eq=False, repr=False)
class Options:
    """An interval is a number of epochs, or text like "500 updates" or "10 minutes"."""

    # What is trained, and where
    run_name: str | None = None
    """Name of the run folder. None makes one from the env and the time."""
    ckpt_base_dir: PathLike = "runs"
    """The folder that holds the run folder."""
    max_seq_len: Size = 128
    """Transitions in a training window, and a Transformer's context length."""
    dataset: RLDataset | None = None
    """Training data. None is the agent's usual replay buffer, in the run folder."""
    tstep_encoder_type: type[TstepEncoder] = AutoTstepEncoder
    """Embeds one observation, with the last reward and action."""
    traj_encoder_type: type[TrajEncoder] = TformerTrajEncoder
    """The sequence model that gives the agent its memory."""
    agent_type: type[BaseAgent] = Agent
    """The learning method: its networks, acting step and loss."""
    val_timesteps_per_epoch: Count | None = None
    """Validate on the episodes that start within this many steps. None: one an env. 0: never."""
    make_train_env: EnvMaker | Sequence[EnvMaker] | None = None
    """An env id, a function that makes an env, or a list of them. Offline data may need none."""
    make_val_env: EnvMaker | Sequence[EnvMaker] | None = None
    """The same, for evaluation. None uses `make_train_env`."""

    # Envs
    parallel_actors: Size = 12
    """Parallel envs on each rank."""
    env_mode: Literal["async", "sync", "already_vectorized"] = "async"
    """Step envs in worker processes ("async"), here ("sync"), or as one vector env."""
    async_env_mp_context: str | None = None
    """Start method of those workers: "fork", "spawn" or "forkserver". None is the platform's."""
    exploration_wrapper_type: Callable[..., Any] | None = EpsilonGreedy
    """Adds exploration noise to the actions in training envs. None adds none."""
    sample_actions_train: bool = True
    """Sample from the policy while collecting. False takes its mode."""
    sample_actions_val: bool | None = True
    """Whether evaluation samples actions or acts greedily. None tries both and picks one."""
    force_reset_train_envs_every: Count | None = None
    """Epochs between forced resets. The unfinished episodes are stored, but not scored."""

    # Logging
    log_to_wandb: bool = False
    """Send metrics to Weights & Biases too."""
    wandb_project: str | None = _from_environment("AMAGO_WANDB_PROJECT")
    """The wandb project. The default is the environment's `AMAGO_WANDB_PROJECT`."""
    wandb_entity: str | None = _from_environment("AMAGO_WANDB_ENTITY")
    """The wandb user or team. The default is the environment's `AMAGO_WANDB_ENTITY`."""
    wandb_group_name: str | None = None
    """The wandb group of this run."""
    verbose: bool = True
    """Print the start-up summary and a progress bar."""
    log_interval: Size = 300
    """Batches between rows of `train-update/` metrics."""

    # Replay
    traj_save_len: SizeOrInf = 1e10
    """An episode of more steps than this is stored in pieces."""
    has_dset_edit_rights: bool = True
    """Whether this process evicts from the replay buffer."""
    stagger_traj_file_lengths: bool = True
    """Vary the length of those pieces by up to `max_seq_len`, so cuts fall on different steps."""
    save_trajs_as: Format = "traj"
    """File format: "traj" (many episodes a file), or AMAGO's "npz" or "npz-compressed"."""
    padded_sampling: PaddedSampling = "none"
    """Sample episode ends more: in short windows ("left", "right", "both") or full ("clamped")."""
    dloader_workers: Count = 0
    """DataLoader worker processes, capped at the cores. Only a slow dataset needs any."""

    # Schedule
    epochs: CountOrInf = 1000
    """Rounds of validating, collecting, training and saving."""
    start_learning_at_epoch: CountOrInf = 0
    """The first epoch that trains."""
    start_collecting_at_epoch: CountOrInf = 0
    """The first epoch that collects."""
    train_timesteps_per_epoch: Count = 1000
    """Steps that each env takes in an epoch. 0 trains offline."""
    train_batches_per_epoch: Count = 1000
    """Batches trained on in an epoch."""
    val_interval: Count | str | None = 20
    """Interval between validations. None also skips the final evaluation of `learn`."""
    ckpt_interval: Count | str | None = 50
    """Interval between checkpoints. None saves none, and no best policy."""
    always_save_latest: bool = True
    """Publish the weights to `latest/policy.pt` after each epoch."""
    always_load_latest: bool = False
    """Load that file before each epoch. With no batches, this makes the process an actor."""

    # Optimisation
    batch_size: Size | None = 24
    """Windows in a batch, on each rank. None takes at least 4, to fill `batch_timesteps`."""
    batches_per_update: Size = 1
    """Gradient accumulation steps. An epoch's last batch always ends an update."""
    learning_rate: NonNegative = 1e-4
    """Peak learning rate."""
    lr_warmup_steps: Count = 500
    """Updates of linear learning-rate warm-up."""
    grad_clip: CountOrInf | None = 1.0
    """Maximum global gradient norm. None does not clip."""
    l2_coeff: NonNegative = 1e-3
    """Decoupled weight decay. With Muon, only its matrices decay."""
    mixed_precision: Literal["no", "bf16", "fp16", "auto"] = "no"
    """Autocast type: "no", "bf16" or "fp16". "auto" is bf16 only on a GPU that is built for it."""

    # From AMAGO 3.1; compat/experiment.py passes them on
    sample_actions: bool | None = None
    """Sets both `sample_actions_train` and `sample_actions_val`."""
    critic_loss_weight: NonNegative | None = None
    """Overrides the agent's setting of this name."""

    # Beyond AMAGO
    seed: Count | None = None
    """On a CPU, the same seed repeats a run. None draws one, or takes a resumed run's."""
    batch_timesteps: Size = 1024
    """Transitions in a batch, on each rank, when `batch_size` is None."""
    action_repeat: Size = 1
    """Frames that each action is held for, with rewards summed. Not for batched or masked envs."""
    train_ratio: Positive | None = None
    """Replay ratio: timesteps trained on for each step collected. It sets an epoch's batches."""
    pretrain_updates: Count = 0
    """Extra updates, made as soon as there is enough data."""
    optimizer_type: Literal["adamw", "muon", "laprop"] = "adamw"
    """One of "adamw", "muon" (for hidden matrices; AdamW for the rest) and "laprop"."""
    lr_decay_after: Size | None = None
    """Update from which the learning rate decays as 1 / sqrt(updates)."""
    lr_cosine_until: Size | Literal["budget"] | None = None
    """In place of that, cosine decay until this update, or until the end of the "budget"."""
    lr_final_share: Fraction = 0.0
    """Fraction of the peak learning rate at which the cosine ends."""
    budget: str | None = None
    """An interval, such as "1e6 frames", that ends the run. It is counted across resumes."""
    steps_per_run: Size | None = None
    """Updates after which one start saves, validates and pauses, for a job queue's time limit."""
    max_minutes: Positive | None = None
    """Wall-clock limit of the command, or of one `learn`, with its final evaluation."""
    target_score: float | None = None
    """Stop once a validation reaches this score and further episodes confirm it."""
    keep_checkpoints: Size | None = 5
    """How many of the newest checkpoints are kept, beside the best. None keeps all."""
    resume: bool = False
    """Continue from the run folder's newest checkpoint, if it has one."""
    init_from: PathLike | None = None
    """A run, an export or a file of weights to start from, with fresh optimizers and counters."""
    val_dataset: RLDataset | None = None
    """Held-out data, whose mean loss each validation logs as `val/Loss`."""
    log_to_tensorboard: bool = False
    """Write metrics to the run's `tensorboard/` too. It needs the `tensorboard` extra."""
    collector_type: type[Collector] | None = None
    """Gathers training data. None is the agent's own, or `Collector`."""
    evaluator_type: type[Evaluator] | None = None
    """Scores the policy. None is the agent's own, or `Evaluator`."""
    callbacks: Sequence[Callback] = ()
    """Periodic work, such as `[@EpisodeVideos(), @ParameterDrift()]`."""
    env_kwargs: dict[str, Any] | None = None
    """Arguments for each env that `make_train_env` and `make_val_env` make."""
    data_from: PathLike | None = None
    """Imported logs, a run or a buffer, whose episodes are added to the replay for good."""
    val_in_train_envs: bool = False
    """Score in the training envs, for a simulator of which no more copies can be open."""
    rank_timeout_minutes: Positive | None = None
    """How long a rank waits for the others. None: without limit, except within an update."""
    actor_gpus: Sequence[Count] | None = None
    """The GPUs that --actors take in turn; [] is the CPU. None: those that the learner leaves."""
    average_weights: bool = False
    """Act with a moving average of the weights: `EMA` is added to callbacks that lack it."""
    truncated_is_done: bool = False
    """Record a training env's time limit as its task's real end, so no value is bootstrapped."""
    device: DeviceChoice = "auto"
    """Where this start runs: "cpu" or "cuda". "auto" takes a CUDA GPU if there is one."""
    held_out_share: Fraction = 0.0
    """With `data_from` and no env, the share of episodes kept for `train`'s final estimate."""
    collect_after_data: bool = False
    """What --collect sets: the recipe learns from `data_from` alone at first, and then collects."""

    def __post_init__(self) -> None:
        """Do nothing. The dataclass calls a subclass's version only if this one exists."""

    def check_options(self) -> None:
        """Check every option. Scripts may have edited them since the constructor ran."""
        note_secret_settings(self)
        follow_launcher(self, Options)
        for option in fields(Options):
            value = checked(f"Experiment.{option.name}", getattr(self, option.name), option.type)
            vars(self)[option.name] = value
        for name in ("val_interval", "ckpt_interval", "budget"):
            Interval(getattr(self, name), f"Experiment.{name}")
        _ = self.rate_schedule  # which refuses what it cannot follow
        if self.make_train_env is None and self.collects:
            raise ConfigError(NO_ENV)
        if self.collect_after_data and self.data_from is None:
            raise ConfigError("--collect goes with --data. Without data, a run collects anyway.")
        if self.held_out_share > 0.5:
            raise ConfigError("Experiment.held_out_share must be at most 0.5.")
        if self.traj_save_len < self.max_seq_len:
            raise ConfigError(
                f"Experiment.traj_save_len ({self.traj_save_len:g}) must be at least "
                f"max_seq_len ({self.max_seq_len})."
            )
        offline = not self.train_timesteps_per_epoch and self.start_collecting_at_epoch < math.inf
        if self.train_ratio is not None and offline:
            raise ConfigError("This run collects nothing, so set Experiment.train_ratio = None.")
        self._check_budget(never_collects=offline or (bool(self.data_from) and not self.collects))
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
        if self.val_in_train_envs and not self.may_lend_envs:
            raise ConfigError(
                "Experiment.val_in_train_envs cannot go with make_val_env, a collector of its own, "
                "or an exploration wrapper that wraps each env."
            )

    def _check_budget(self, never_collects: bool) -> None:
        """Refuse a budget that the run would never use up. A follower stops with its learner."""
        unit = Interval(self.budget).unit
        if unit == "frame" and never_collects and not self.train_timesteps_per_epoch:
            raise ConfigError(
                f"Experiment.budget is {self.budget!r}, but this run collects no frames. Give it "
                "in updates, such as '5000 updates'."
            )
        if unit == "update" and not self.learns and not self.always_load_latest:
            raise ConfigError(
                f"Experiment.budget is {self.budget!r}, but this run makes no updates. Give it "
                "in frames, such as '1e5 frames'."
            )

    @property
    def may_lend_envs(self) -> bool:
        """Whether the training envs would score a policy as the validation envs do."""
        exploration = self.exploration_wrapper_type
        plain = exploration is None or works_on_whole_batches(exploration)
        same = self.make_val_env in (None, self.make_train_env)
        return plain and same and not self.has_own_collector

    @property
    def has_own_collector(self) -> bool:
        collector = self.part_type("collector_type", Collector)
        return bool(overrides(collector, Collector) or overrides(collector, Collector, "__init__"))

    def part_type(self, name: str, usual: type[T]) -> type[T]:
        """Return the collector's or evaluator's class: the option, the agent's, or `usual`."""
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
    def process_role(self) -> Role:
        if self.always_load_latest and not self.learns:
            return Role.ACTOR if self.collects else Role.EVALUATOR
        return Role.TRAINER if self.collects else Role.LEARNER

    def take_role(self, role: Role, keep_limits: bool = False) -> None:
        """Set the options that a role follows from.

        A follower leaves validating and stopping to the folder's owner, unless told to keep them.
        """
        if not role.collects:
            self.start_collecting_at_epoch = math.inf
        if role is Role.LEARNER:
            self.always_save_latest = True
        if role.follows:
            self.train_batches_per_epoch, self.has_dset_edit_rights = 0, False
            self.always_save_latest, self.always_load_latest = False, True
            self.ckpt_interval = self.lr_cosine_until = None
        if role.follows and not keep_limits:
            self.val_interval = self.target_score = self.budget = None
            self.epochs = math.inf
        if role is Role.ACTOR:
            self.start_collecting_at_epoch = 0

    @property
    def paces_training(self) -> bool:
        """Whether `train_ratio` sets an epoch's batches. With actors, it makes one side wait."""
        return self.train_ratio is not None and self.collects and self.learns

    @property
    def has_env(self) -> bool:
        return self.make_train_env is not None or self.make_val_env is not None

    @property
    def validates(self) -> bool:
        return bool(self.val_interval) and self.val_timesteps_per_epoch != 0

    @property
    def size_of_batches(self) -> BatchSize:
        return BatchSize(self.batch_size, self.batch_timesteps)

    @property
    def trajectory_lengths(self) -> tuple[int, int]:
        """The range of lengths at which a trajectory is cut: `traj_save_len`, ± a window."""
        if self.traj_save_len >= UNCUT[0] // 2:
            return UNCUT
        length = int(self.traj_save_len) + 1
        staggered = self.stagger_traj_file_lengths and self.max_seq_len < self.traj_save_len
        spread = self.max_seq_len if staggered else 0
        return length - spread, length + spread
