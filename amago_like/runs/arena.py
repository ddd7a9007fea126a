"""Sets up the env in which a command plays its policies, from a run's settings and its flags."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gin

from amago_like.agent.blueprint import Blueprint, read_description
from amago_like.engine.checkpoints.as_trained import ACTION_RANGE, as_trained
from amago_like.engine.checkpoints.opening import StoredSettings, merged_env_kwargs
from amago_like.engine.checkpoints.weights import load_weights, read_weights
from amago_like.engine.logging.reporting import Console
from amago_like.engine.run.folder import RunFolder
from amago_like.engine.run.role import Role
from amago_like.envs.logged_units import acting_within
from amago_like.envs.makers import EnvMaker, listed, unless_bound, with_arguments
from amago_like.envs.oracle import FoundPolicy, GivenPolicy
from amago_like.envs.vector.group import EnvShape
from amago_like.envs.vector.pool import require_same_spaces
from amago_like.errors import ConfigError
from amago_like.experiment import Experiment
from amago_like.loading import DoNothingDataset
from amago_like.nets.traj_encoders import IdentityTrajEncoder
from amago_like.runs.scripted import RandomActions, RuleAgent
from amago_like.settings import gin_state
from amago_like.settings.config_files import ENV_KEYS, ConfigReader, install_checked
from amago_like.settings.layers import BIND, EXPERIMENT, FLAG, SETTINGS, Layer, option
from amago_like.system.files import PathLike, read_json

# These options of the run's `Experiment` say how it is evaluated. The others are dropped.
_KEPT = (
    *("make_train_env", "make_val_env", "env_mode", "parallel_actors"),
    *("env_kwargs", "async_env_mp_context", "sample_actions_val", "sample_actions", "device"),
)


@dataclass(frozen=True)
class EnvFlags:
    """The flags that choose a command's env and settings.

    Attributes:
        maker: The run's own env, where its folder cannot name it.
    """

    env: EnvMaker | None = None
    env_kwargs: Mapping[str, Any] | None = None
    config: Sequence[PathLike] = ()
    bind: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    maker: EnvMaker | None = None
    seats: Sequence[str] | None = None
    opponent: GivenPolicy | None = None

    def read(self, reader: ConfigReader) -> tuple[Layer, Layer]:
        """Return the settings of the configs, and those that were typed."""
        configured = reader.read_configs(self.config)
        typed = reader.read_lines(self.bind, BIND) | reader.read_values(self.settings, SETTINGS)
        return configured, typed


class Replay(Experiment):
    """Plays a policy, whatever method trained it, and keeps nothing.

    Attributes:
        makers: The envs to play in.
        saved: The policy's description. A function has none, and replaces an untrained agent.
    """

    makers: Sequence[EnvMaker]
    saved: Blueprint | None = None

    def make_blueprint(self) -> Blueprint:
        if self.saved is None:
            return super().make_blueprint()
        trained_in = EnvShape(self.saved.observation_space, self.saved.action_space, 1)
        require_same_spaces(trained_in, self.train_envs.shape)
        return self.saved


class Arena:
    """One env, in which policies take turns. This replaces gin's bindings.

    Args:
        host: The run or export whose env and settings hold where the flags give none.
    """

    def __init__(self, host: Path | None, flags: EnvFlags) -> None:
        gin.clear_config()
        self._host, self._flags = host, flags
        reader = ConfigReader([flags.env or flags.maker])
        stored = None if host is None else StoredSettings(RunFolder(host))
        if stored is not None:
            stored.import_own_code(reader)
        configured, typed = flags.read(reader)
        for key in typed:
            if key.owner == EXPERIMENT and key.name not in _KEPT:
                raise ConfigError(f"{key} plays no part in an evaluation. Drop it.")
        self._changes = configured | typed
        given: dict[str, object] = {"Experiment.env_kwargs": flags.env_kwargs or {}}
        given |= dict.fromkeys(ENV_KEYS, flags.env) if flags.env else {}
        if flags.opponent is not None:
            self._changes |= reader.read_values({"Game.opponent": flags.opponent}, FLAG)
        # Every policy gets the same seats, or a comparison would be one of seats.
        typed_seats = gin_state.value_in(self._changes, reader.key_of("Game.seats"))
        self._seats = flags.seats or typed_seats or _seats_of(host)
        if self._seats:
            self._changes |= reader.read_values({"Game.seats": list(self._seats)}, FLAG)
        command = self._changes | reader.read_values(given, FLAG)
        self._of_the_host = {} if stored is None else stored.load(reader, command)

    @contextmanager
    def playing(
        self, policy: FoundPolicy, checkpoint: int | str = "latest", noise: float = 0, seed: int = 0
    ) -> Iterator[Replay]:
        """Yield a started experiment that acts by the policy, but at random in a share `noise`."""
        blueprint = weights = None
        if isinstance(policy, Path):
            description, weights = RunFolder(policy).policy_files(checkpoint)
            options = self._bind_settings(policy, description)
            blueprint = Blueprint.read(description)
            blueprint.bindings = (blueprint.bindings or {}) | self._changes
            blueprint.labels.require_order(policy)
            if blueprint.labels.seats and set(blueprint.labels.seats) != set(self._seats or ()):
                raise ConfigError(
                    f"{policy} plays {blueprint.labels.seats}, and not {self._seats}. "
                    "It is scored in all of its own seats, with a `Return as` metric for each."
                )
            if options["sample_actions_val"] is None:
                options["sample_actions_val"] = blueprint.sample_actions
        else:
            options = self._bind_settings(None, None)
            options |= {"sample_actions_val": False, "traj_encoder_type": IdentityTrajEncoder}
        if blueprint is None or noise:
            options["device"] = "cpu"
        makers, is_as_trained = self._take_makers(options)
        is_as_trained &= policy == self._host
        # Another env may have other bounds, and the policy's actions keep their amounts in it.
        is_elsewhere = blueprint is not None and (blueprint.bounds_from_logs or not is_as_trained)
        if blueprint and is_elsewhere and not self._seats:
            has_logged_numbers = blueprint.bounds_from_logs and not blueprint.labels.action_labels
            makers = acting_within(makers, blueprint.action_space, has_logged_numbers)
        options = gin_state.resolve(options)
        with TemporaryDirectory() as scratch, Replay(ckpt_base_dir=scratch, **options) as run:
            run.scripted_policy = None if blueprint else policy
            _start(run, blueprint, makers)
            if weights is not None:
                load_weights(run.policy, read_weights(weights)[0], weights)
            if self._host and is_as_trained and not self._changes:
                run.evaluator.usual_episode_length = _usual_episode_length(self._host)
            shape = run.train_envs.shape
            if policy == "random":
                run.rollouts.agent = RandomActions(None, 1, shape, seed)
            elif callable(policy):
                run.rollouts.agent = RuleAgent(policy, shape)
            if noise:
                run.rollouts.agent = RandomActions(run.rollouts.agent, noise, shape, seed + 1)
            yield run

    def _bind_settings(self, folder: Path | None, description: Path | None) -> dict[str, Any]:
        """Bind the settings for one policy. Return `Experiment`'s options, which are left out."""
        # The env is to be seen as the policy saw it, even where no settings were kept.
        implied = {} if description is None else as_trained(description, "implied by the policy")
        if any(key.owner == ACTION_RANGE.owner for key in self._changes):
            implied.pop(ACTION_RANGE, None)
        stored = implied | self._of_the_host
        if folder != self._host:
            stored |= implied
            stored.pop(option("sample_actions_val"), None)
        install_checked(stored | self._changes)
        settings = gin_state.current_layer()
        gin_state.install({key: one for key, one in settings.items() if key.owner != EXPERIMENT})
        # A run that has not bound this has `Experiment`'s default. None leaves it to policy.json.
        is_own_run = (
            folder is not None and folder == self._host and RunFolder(folder).ckpts.exists()
        )
        options = {"env_mode": "sync", "sample_actions_val": True if is_own_run else None}
        return options | {
            name: settings[option(name)].value for name in _KEPT if option(name) in settings
        }

    def _take_makers(self, options: dict[str, Any]) -> tuple[Sequence[EnvMaker], bool]:
        """Take the env out of the options. Also return whether it is the host's, unchanged."""
        flags = self._flags
        train_env, val_env = options.pop("make_train_env", None), options.pop("make_val_env", None)
        is_own_env = not flags.env or flags.env in (train_env, val_env)
        envs = _resolve_envs(flags.env or val_env or flags.maker or train_env, self._host)
        own_kwargs = gin_state.resolve(options.pop("env_kwargs", None)) or {}
        kwargs = merged_env_kwargs(own_kwargs if is_own_env else {}, flags.env_kwargs or {})
        kwargs = unless_bound(kwargs, envs[0], [*flags.bind, *flags.settings])
        return listed(with_arguments(envs, kwargs), "The env"), is_own_env and not flags.env_kwargs


def _start(run: Replay, blueprint: Blueprint | None, makers: Sequence[EnvMaker]) -> None:
    run.saved, run.makers = blueprint, makers
    run.dataset, run.make_train_env = DoNothingDataset(), makers[0]
    run.take_role(Role.EVALUATOR)
    run.verbose, run.seed, run.exploration_wrapper_type = False, 0, None
    run.action_repeat = 1 if blueprint is None else blueprint.action_repeat
    run.start()
    run.console = Console(True)  # for a bar


def _seats_of(host: Path | None) -> list[str]:
    description = host and RunFolder(host).description
    return read_description(description).get("seats", []) if description else []


def _resolve_envs(makers: object, host: Path | None) -> list[EnvMaker]:
    try:
        envs = listed(gin_state.resolve(makers), "The env") if makers else ()
    except ValueError as error:
        raise ConfigError(f"Cannot find the run's env ({makers}). Give --env.") from error
    if not envs:
        subject = host or "The policy"
        raise ConfigError(f"{subject} names no env. Give --env ID, or --env module:Class.")
    return list(dict.fromkeys(envs))


def _usual_episode_length(run: Path) -> int | None:
    """Return the length of the run's longest episode, if its summary has that."""
    summary = RunFolder(run).summary
    length = read_json(summary).get("longest_episode") if summary.exists() else None
    return length if isinstance(length, int) and length > 0 else None
