"""Fits the recipe to what only a run's envs can tell: their sizes, and their kind of game."""

import math
from contextlib import closing

import numpy as np

from amago_like.agent.discount import FIRST_HORIZON
from amago_like.engine.acting.pools import build_pool
from amago_like.engine.games.lineup import Casting, castings_of
from amago_like.envs.makers import listed
from amago_like.envs.vector.group import EnvShape
from amago_like.errors import ConfigError
from amago_like.experiment import Experiment
from amago_like.settings import gin_state
from amago_like.settings.config_files import ConfigReader, bind
from amago_like.settings.layers import Binding, Layer, with_implied
from amago_like.spaces import ObservationCodec, action_codec

_MAX_STEP_BYTES = 16 << 20
_MAX_BATCH_BYTES, _MAX_RECORDING_BYTES = 64 << 20, 256 << 20
_BYTES_PER_ACTION = 32  # of its values and probabilities, at each timestep of a batch
_BY_TASKS, _BY_SPACES = "implied by the list of envs", "implied by the size of a timestep"
_BY_THE_GAME = "implied by the game"
_HORIZONS_IN_A_GAME, _LEAST_HORIZON = 3, 5  # the last in steps


def share_envs_evenly(experiment: Experiment) -> None:
    """Round the number of envs up, so that each task of a list gets as many."""
    tasks = _number_of_tasks(experiment)
    if experiment.env_mode != "already_vectorized":
        envs = tasks * math.ceil(experiment.parallel_actors / tasks)
        _replace_preset(experiment, "parallel_actors", envs, _BY_TASKS)


def fit_auto_to_env(experiment: Experiment) -> None:
    """Build one env, in the kind of process that the run will use, and fit the recipe to it."""
    first = listed(experiment.train_makers, "make_train_env")[0]
    with closing(build_pool(experiment, first, "The env", 0, deferred=True)) as envs:
        shape, castings = envs.shape, castings_of(envs)
    _limit_memory(experiment, shape)
    for casting in castings:
        added = _settings_for_game(casting)
        implied = {key: Binding(value, _BY_THE_GAME) for key, (value, _) in added.items()}
        gin_state.install(with_implied(gin_state.current_layer(), implied))


def _settings_for_game(casting: Casting) -> Layer:
    reader, seats = ConfigReader(), casting.seats
    if casting.is_self_play:
        added = ["auto_hidden_game"] if seats.hide_something else []
        return reader.read_recipe("auto_self_play", added)
    horizon = (seats.steady_length or math.inf) / _HORIZONS_IN_A_GAME
    has_teammates = len(casting.side_of(seats.trained[0])) > 1
    if not (has_teammates and _LEAST_HORIZON <= horizon < FIRST_HORIZON):
        return {}
    # What teammates will do far ahead is noise, and beyond a short game's end it is never seen.
    discount = reader.read_values({"Agent.gamma": round(1 - 1 / horizon, 3)}, _BY_THE_GAME)
    return reader.read_recipe("auto_team") | discount


def _limit_memory(experiment: Experiment, shape: EnvShape) -> None:
    """Where a timestep is large, shrink the batch, the envs and their unfinished episodes."""
    step_bytes, actions = _size_of_timestep(shape)
    if step_bytes > _MAX_STEP_BYTES:
        raise ConfigError(
            f"One timestep of this env takes {step_bytes / 2**20:,.0f} MiB, and the limit is "
            f"{_MAX_STEP_BYTES >> 20} MiB. Shrink its observations, as "
            "gymnasium.wrappers.ResizeObservation does for images."
        )
    bytes_in_batch = step_bytes + _BYTES_PER_ACTION * actions

    def cap(name: str, limit: int) -> None:
        _replace_preset(experiment, name, min(limit, getattr(experiment, name)), _BY_SPACES)

    batch_steps = max(16, _MAX_BATCH_BYTES // bytes_in_batch)
    cap("batch_timesteps", batch_steps)
    cap("max_seq_len", batch_steps // 4)  # a batch has at least four windows
    recorded_steps = _MAX_RECORDING_BYTES // step_bytes
    if experiment.env_mode != "already_vectorized" and _number_of_tasks(experiment) == 1:
        cap("parallel_actors", max(2, recorded_steps // 64))
    steps_per_env = recorded_steps // experiment.parallel_actors
    cap("train_timesteps_per_epoch", max(8, steps_per_env))
    cap("traj_save_len", max(16, 2 * experiment.max_seq_len, steps_per_env))


def _replace_preset(experiment: Experiment, name: str, value: int, source: str) -> None:
    """Change an option that is the recipe's or the default, in gin too, for other processes."""
    key = f"Experiment.{name}"
    origin = gin_state.source_of(key)
    if value != getattr(experiment, name) and (origin is None or origin.startswith("recipe ")):
        setattr(experiment, name, value)
        bind(key, value, source)


def _number_of_tasks(experiment: Experiment) -> int:
    makers = (experiment.make_train_env, experiment.make_val_env)
    return math.lcm(*(len(one) for one in makers if isinstance(one, list | tuple) and one))


def _size_of_timestep(shape: EnvShape) -> tuple[int, int]:
    """Return the bytes of a timestep in memory, and the number of entries of its action."""
    leaves = ObservationCodec(shape.observation_space).space.values()
    observation = sum(
        math.prod(leaf.shape or ()) * np.dtype(leaf.dtype).itemsize for leaf in leaves
    )
    actions = action_codec(shape.action_space).size
    return observation + 4 * (1 + actions), actions  # the reward and the action are float32
