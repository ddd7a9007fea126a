"""Opens a saved run, and scores its policy."""

import statistics
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gin

from amago_like.agent.blueprint import Blueprint
from amago_like.engine import EpisodeVideos
from amago_like.engine.checkpoints.as_trained import ACTION_RANGE, as_trained
from amago_like.engine.checkpoints.opening import StoredSettings, merged_env_kwargs
from amago_like.engine.checkpoints.weights import load_weights, read_weights
from amago_like.engine.logging.reporting import Console
from amago_like.engine.run.folder import RunFolder
from amago_like.engine.run.role import Role
from amago_like.envs.logged_units import acting_within
from amago_like.envs.makers import EnvMaker, listed, unless_bound, with_arguments
from amago_like.envs.vector.group import EnvShape
from amago_like.envs.vector.pool import require_same_spaces
from amago_like.errors import ConfigError, import_extra
from amago_like.experiment import Experiment
from amago_like.loading import DoNothingDataset
from amago_like.report.drawing import check_chart_file, draw_attention
from amago_like.runs.memory_use import ShortMemory, attention_by_lag
from amago_like.settings import gin_state
from amago_like.settings.checks import Count, Size, checked
from amago_like.settings.config_files import ENV_KEYS, ConfigReader, install_checked
from amago_like.settings.layers import BIND, EXPERIMENT, FLAG, SETTINGS, Layer, option
from amago_like.system.files import PathLike, read_json, require_replaceable, require_writable
from amago_like.system.intervals import interval_of_mean

FORMAT_VERSION = 1
# These options of the run's `Experiment` say how it is evaluated. The others are dropped.
_KEPT = (
    *("make_train_env", "make_val_env", "env_mode", "parallel_actors"),
    *("env_kwargs", "async_env_mp_context", "sample_actions_val", "sample_actions", "device"),
)
_VIDEO_WRITERS = {".gif": "PIL", ".mp4": "av"}


class _Replay(Experiment):
    """Plays a saved agent, whatever method trained it, and keeps nothing."""

    saved: Blueprint

    def make_blueprint(self) -> Blueprint:
        trained_in = EnvShape(self.saved.observation_space, self.saved.action_space, 1)
        require_same_spaces(trained_in, self.train_envs.shape)
        return self.saved


def _bind_settings(
    folder: RunFolder,
    description: Path,
    reader: ConfigReader,
    flags: Mapping[str, Any],
    configs: Sequence[PathLike],
    bindings: Sequence[str],
    settings: Mapping[str, Any],
) -> Layer:
    """Bind the run's settings, and the command's on top of them. Return the command's."""
    gin.clear_config()
    stored = StoredSettings(folder)
    stored.import_own_code(reader)
    configured = reader.read_configs(configs)
    typed = reader.read_lines(bindings, BIND) | reader.read_values(settings, SETTINGS)
    for key in typed:
        if key.owner == EXPERIMENT and key.name not in _KEPT:
            raise ConfigError(f"{key} plays no part in an evaluation. Drop it.")
    changes = configured | typed
    of_the_run = stored.load(reader, changes | reader.read_values(flags, FLAG))
    # The env is to be seen as the policy saw it, even where no settings were kept.
    implied = as_trained(description, "implied by the policy")
    if any(key.owner == ACTION_RANGE.owner for key in changes):
        del implied[ACTION_RANGE]
    install_checked(implied | of_the_run | changes)
    return changes


def _take_options(folder: Path) -> dict[str, Any]:
    """Take `Experiment`'s bindings out of gin, so that no dataset or callback is built."""
    settings = gin_state.current_layer()
    gin_state.install({key: one for key, one in settings.items() if key.owner != EXPERIMENT})
    options = {"env_mode": "sync", "sample_actions_val": (folder / "ckpts").exists() or None}
    return options | {
        name: settings[option(name)].value for name in _KEPT if option(name) in settings
    }


def _resolve_envs(makers: object, folder: Path) -> list[EnvMaker]:
    try:
        envs = listed(gin_state.resolve(makers), "The env") if makers else ()
    except ValueError as error:
        raise ConfigError(f"Cannot find the run's env ({makers}). Give --env.") from error
    if not envs:
        raise ConfigError(f"{folder} names no env. Give --env ID, or --env module:Class.")
    return list(dict.fromkeys(envs))


def _usual_episode_length(folder: RunFolder) -> int | None:
    """Return the length of the run's longest episode, if its summary has that."""
    length = read_json(folder.summary).get("longest_episode") if folder.summary.exists() else None
    return length if isinstance(length, int) and length > 0 else None


def _check_video(path: Path) -> None:
    if path.suffix.lower() not in _VIDEO_WRITERS:
        raise ConfigError(f"--video {path} must end in .gif or .mp4.")
    import_extra(_VIDEO_WRITERS[path.suffix.lower()], "report")
    require_replaceable("--video", path)
    require_writable(path.parent)


def evaluate_run(
    folder: Path,
    *,
    checkpoint: int | str = "latest",
    env: EnvMaker | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    episodes: int | None = None,
    first_level: int = 0,
    video: PathLike | None = None,
    memory: int | None = None,
    attention: PathLike | None = None,
    config: Sequence[PathLike] = (),
    bind: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    maker: EnvMaker | None = None,
) -> dict[str, Any]:
    """Return what `amago-like evaluate --json` prints. This replaces gin's bindings.

    Args:
        maker: The run's own env, where its folder cannot name it. The others are the flags.
    """
    checked("--memory", memory, Count | None)
    if attention is not None:
        check_chart_file("--attention", Path(attention))
    checked("--episodes", episodes, Size | None)
    checked("--first-level", first_level, Count)
    if video is not None:
        _check_video(Path(video))
    description, weights = RunFolder(folder).policy_files(checkpoint)
    settings, env_kwargs = settings or {}, env_kwargs or {}
    flags = {"Experiment.env_kwargs": env_kwargs} | (dict.fromkeys(ENV_KEYS, env) if env else {})
    reader = ConfigReader([env or maker])
    changes = _bind_settings(RunFolder(folder), description, reader, flags, config, bind, settings)
    blueprint = Blueprint.read(description)
    blueprint.bindings = (blueprint.bindings or {}) | changes

    options = _take_options(folder)
    train_env, val_env = options.pop("make_train_env", None), options.pop("make_val_env", None)
    is_own_env = not env or env in (train_env, val_env)
    envs = _resolve_envs(env or val_env or maker or train_env, folder)
    options = gin_state.resolve(options)
    if options["sample_actions_val"] is None:
        options["sample_actions_val"] = blueprint.sample_actions
    own_kwargs = options.pop("env_kwargs", None) or {}
    kwargs = merged_env_kwargs(own_kwargs if is_own_env else {}, env_kwargs)
    kwargs = unless_bound(kwargs, envs[0], [*bind, *settings])
    makers = listed(with_arguments(envs, kwargs), "The env")
    blueprint.labels.require_order(folder)
    if blueprint.bounds_from_logs or not is_own_env or env_kwargs:  # its bounds may be others
        has_logged_numbers = blueprint.bounds_from_logs and not blueprint.labels.action_labels
        makers = acting_within(makers, blueprint.action_space, has_logged_numbers)
    with tempfile.TemporaryDirectory() as scratch, _Replay(ckpt_base_dir=scratch, **options) as run:
        run.saved, run.dataset, run.make_train_env = blueprint, DoNothingDataset(), makers[0]
        run.take_role(Role.EVALUATOR)
        run.verbose, run.seed = False, 0
        run.action_repeat, run.exploration_wrapper_type = blueprint.action_repeat, None
        run.start()
        run.console = Console(True)  # for a bar
        if is_own_env and not (env_kwargs or config or bind or settings):
            run.evaluator.usual_episode_length = _usual_episode_length(RunFolder(folder))
        load_weights(run.policy, read_weights(weights)[0], weights)
        evaluator = run.evaluator
        more: dict[str, Any] = {}
        if video is not None:
            camera = EpisodeVideos(max_steps=evaluator.max_episode_steps)
            camera.film(run, training=False).save(Path(video))
        if attention is not None:
            by_lag = attention_by_lag(run, makers[0], first_level, evaluator.max_episode_steps)
            draw_attention(by_lag, Path(attention))
            more["attention_by_lag"] = by_lag.mean((0, 1)).tolist()
        if memory is not None:
            run.rollouts.agent = ShortMemory(run.policy, memory)
            more["memory"] = memory
        episodes = episodes or evaluator.final_episodes or 100
        if run.env_mode == "already_vectorized":  # such an env takes no seed for each episode
            metrics = evaluator.play(run.train_envs, first_level, None, episodes)
        else:
            metrics = evaluator.play_levels(makers, range(first_level, first_level + episodes))
        evaluator.score_of_episodes(metrics)  # refuses a metric that is not logged
    by_env = evaluator.episode_scores
    return {
        "format_version": FORMAT_VERSION,
        "metric": evaluator.metric or "Return",
        "sampled_actions": run.sample_actions_val,
        **_scored(list(by_env.values())),
        "by_env": {name: _scored([scores]) for name, scores in by_env.items()},
        "metrics": metrics,
        **more,
    }


def _scored(groups: Sequence[Sequence[float]]) -> dict[str, Any]:
    score = statistics.fmean(map(statistics.fmean, groups))
    return {"score": score, "interval": interval_of_mean(groups), "episodes": sum(map(len, groups))}
