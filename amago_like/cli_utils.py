"""AMAGO's helpers for scripts that parse their own command line."""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any

import gin

from amago_like import registry
from amago_like.engine.run.role import Role
from amago_like.envs.exploration import EpsilonGreedy
from amago_like.errors import ConfigError
from amago_like.experiment import Experiment
from amago_like.loading import DiskTrajDataset, RLDataset
from amago_like.settings.config_files import bind, load_config
from amago_like.settings.gin_state import gin_name

__all__ = [
    "add_common_cli",
    "create_experiment_from_cli",
    "make_experiment_collect_only",
    "make_experiment_learn_only",
    "switch_agent",
    "switch_async_mode",
    "switch_exploration",
    "switch_traj_encoder",
    "switch_tstep_encoder",
    "use_config",
]

_RECURRENT = ("rnn", "lstm", "mingru")
_COUNT_FLAGS = {
    "trials": (1, "runs to make, one after another"),
    "ckpt": (None, "an epoch to load before training"),
    "epochs": (1000, "rounds of collecting and training"),
    "memory_size": (256, "width of the sequence model"),
    "memory_layers": (3, "depth of the sequence model"),
    "batches_per_epoch": (1000, "training batches in an epoch"),
    "timesteps_per_epoch": (1000, "steps of each env in an epoch"),
    "val_interval": (20, "epochs between validations"),
    "ckpt_interval": (50, "epochs between checkpoints"),
    "parallel_actors": (12, "parallel envs"),
    "dset_max_size": (20_000, "capacity of the replay buffer, in trajectories"),
    "start_learning_at_epoch": (0, "epochs of collecting before training starts"),
    "dloader_workers": (0, "DataLoader worker processes"),
    "batch_size": (24, "sequences in a batch, for each rank"),
}


def add_common_cli(parser: ArgumentParser) -> ArgumentParser:
    add = parser.add_argument
    add("--run_name", required=True, help="names the run's folder")
    add("--buffer_dir", required=True, help="holds the run's folder")
    add("--configs", nargs="*", help="gin files; they override the script's settings")
    add("--agent_type", default="agent", choices=registry.list_registered_agents())
    add("--traj_encoder", default="transformer", choices=registry.list_registered_traj_encoders())
    add("--env_mode", default="async", choices=["async", "sync", "already_vectorized"])
    add("--mixed_precision", default="no", choices=["no", "bf16", "fp16"])
    add("--mode", default="both", choices=["learn", "collect", "both"], help="this process's role")
    add("--no_log", action="store_true", help="turn wandb off")
    for name, (default, meaning) in _COUNT_FLAGS.items():
        add(f"--{name}", type=int, default=default, help=f"{meaning} (default: {default})")
    return parser


def _add_keys(config: dict[str, Any], cls: type, settings: dict[str, Any]) -> Any:
    config.update({f"{gin_name(cls)}.{name}": value for name, value in settings.items()})
    return cls


def switch_tstep_encoder(config: dict[str, Any], arch: str, **kwargs: Any) -> Any:
    """Add `kwargs` to `config` as settings of the class registered as `arch`, and return it."""
    return _add_keys(config, registry.get_tstep_encoder_cls(arch), kwargs)


def switch_traj_encoder(
    config: dict[str, Any], arch: str, memory_size: int, layers: int, **kwargs: Any
) -> Any:
    sizes = {
        "ff": {"d_model": memory_size},
        "mamba": {"d_model": memory_size},
        **{name: {"d_hidden": memory_size, "d_output": memory_size} for name in _RECURRENT},
        "transformer": {"d_model": memory_size, "d_ff": 4 * memory_size},
    }.get(arch, {"memory_size": memory_size})
    settings = {} if arch == "identity" else sizes | {"n_layers": layers}
    return _add_keys(config, registry.get_traj_encoder_cls(arch), settings | kwargs)


def switch_agent(config: dict[str, Any], agent: str, **kwargs: Any) -> Any:
    return _add_keys(config, registry.get_agent_cls(agent), kwargs)


def switch_exploration(config: dict[str, Any], strategy: str, **kwargs: Any) -> Any:
    return _add_keys(config, registry.get_exploration_cls(strategy), kwargs)


def use_config(
    custom_params: dict[str, Any], gin_configs: Sequence[str] | None = None, finalize: bool = True
) -> None:
    """Bind `custom_params`, then the files, which win. `finalize` locks gin."""
    for key, value in custom_params.items():
        bind(key, value)
    load_config(*gin_configs or ())
    if finalize:
        gin.finalize()


def create_experiment_from_cli(
    command_line_args: Namespace,
    make_train_env: Any,
    make_val_env: Any,
    max_seq_len: int,
    group_name: str,
    run_name: str,
    agent_type: Any,
    tstep_encoder_type: Any,
    traj_encoder_type: Any,
    traj_save_len: float | None = None,
    exploration_wrapper_type: Any = EpsilonGreedy,
    experiment_type: type[Experiment] = Experiment,
    dataset: RLDataset | None = None,
    **extra_experiment_kwargs: Any,
) -> Experiment:
    """Build an experiment from the flags of `add_common_cli`. By default it replays from disk."""
    flags = command_line_args
    if dataset is None:
        dataset = DiskTrajDataset(flags.buffer_dir, run_name, flags.dset_max_size)
    same_name = (
        *("epochs", "val_interval", "ckpt_interval", "parallel_actors", "env_mode"),
        *("start_learning_at_epoch", "mixed_precision", "dloader_workers", "batch_size"),
    )
    options: dict[str, Any] = {name: getattr(flags, name) for name in same_name} | {
        "ckpt_base_dir": flags.buffer_dir,
        "log_to_wandb": not flags.no_log,
        "train_batches_per_epoch": flags.batches_per_epoch,
        "train_timesteps_per_epoch": flags.timesteps_per_epoch,
        "wandb_group_name": group_name,
        "traj_save_len": 1e10 if traj_save_len is None else traj_save_len,
    }
    return experiment_type(
        run_name=run_name,
        max_seq_len=max_seq_len,
        dataset=dataset,
        tstep_encoder_type=tstep_encoder_type,
        traj_encoder_type=traj_encoder_type,
        agent_type=agent_type,
        make_train_env=make_train_env,
        make_val_env=make_val_env,
        exploration_wrapper_type=exploration_wrapper_type,
        **options | extra_experiment_kwargs,
    )


def make_experiment_learn_only(experiment: Experiment) -> Experiment:
    """Train on what actors put in the buffer, and publish weights for them. Call before `start`."""
    experiment.start_collecting_at_epoch = math.inf
    experiment.train_timesteps_per_epoch = experiment.val_timesteps_per_epoch = 0
    experiment.val_interval, experiment.parallel_actors = 10, 1
    experiment.always_save_latest, experiment.always_load_latest = True, False
    for name in ("make_train_env", "make_val_env"):  # one env is enough to learn the spaces
        if isinstance(makers := getattr(experiment, name), list | tuple):
            setattr(experiment, name, makers[:1])
    return experiment


def make_experiment_collect_only(experiment: Experiment) -> Experiment:
    """Collect with the learner's latest weights until it finishes. Call before `start`."""
    experiment.take_role(Role.ACTOR, keep_limits=True)
    experiment.start_learning_at_epoch = math.inf
    experiment.epochs = max(experiment.epochs, 1_000_000)
    return experiment


def switch_async_mode(experiment: Experiment, mode: str) -> Experiment:
    if mode not in ("learn", "collect", "both"):
        raise ConfigError(f"The mode is {mode!r}, but must be 'learn', 'collect' or 'both'.")
    if mode == "learn":
        return make_experiment_learn_only(experiment)
    return make_experiment_collect_only(experiment) if mode == "collect" else experiment
