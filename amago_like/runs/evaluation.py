"""Opens a saved run, and scores its policy."""

import re
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gin

from amago_like.agent.blueprint import Blueprint
from amago_like.engine import EpisodeVideos
from amago_like.engine.acting.memory_use import ShortMemory, attention_by_lag
from amago_like.engine.checkpoints.migrations import as_trained
from amago_like.engine.checkpoints.opening import stored_settings
from amago_like.engine.checkpoints.saved_settings import env_kwargs_of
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
from amago_like.files import PathLike, read_json, require_replaceable, require_writable
from amago_like.intervals import interval_of_mean
from amago_like.loading import DoNothingDataset
from amago_like.report.drawing import check_chart_file, draw_attention
from amago_like.settings import gin_state
from amago_like.settings.checks import Count, Size, checked
from amago_like.settings.config_files import (
    ENV_KEYS,
    EXPERIMENT,
    resolve_settings,
)
from amago_like.settings.stored import Command
from amago_like.spaces import ActionRange

__all__: list[str] = []

FORMAT_VERSION = 1
# Of a run's own arguments, those that say how it is evaluated.
_KEPT = (
    *("make_train_env", "make_val_env", "env_mode", "parallel_actors"),
    *("env_kwargs", "async_env_mp_context", "sample_actions_val", "sample_actions"),
)
_VIDEO_WRITERS = {".gif": "PIL", ".mp4": "av"}


def _load_settings(folder: RunFolder, command: Command) -> None:
    """Make the run's settings gin's only ones. An export has none."""
    gin.clear_config()
    if any(path.exists() for path in folder.settings_records):
        stored_settings(folder, command).load()


class _Replay(Experiment):
    """Plays a saved agent, whatever method trained it, and keeps nothing."""

    saved: Blueprint

    def make_blueprint(self) -> Blueprint:
        trained_in = EnvShape(self.saved.observation_space, self.saved.action_space, 1)
        require_same_spaces(trained_in, self.train_envs.shape)
        return self.saved


def _configure(
    description: Path,
    env: EnvMaker | None,
    configs: Sequence[PathLike],
    bindings: Sequence[str],
    settings: Mapping[str, Any],
) -> Blueprint:
    """The user's settings go on top of the run's, in gin and in the blueprint alike."""
    of_the_run = gin_state.current_bindings()
    gin_state.install({})
    own = of_the_run.get(EXPERIMENT, {})
    named = {key: env or own.get(key.partition(".")[2]) for key in ENV_KEYS}  # to be bound to
    resolve_settings(configs=configs, bindings=bindings, settings=settings, envs=named.values())
    changes = gin_state.current_bindings()
    for binding in [*bindings, *settings]:
        if (match := re.match(r"\s*Experiment\.(\w+)", binding)) and match[1] not in _KEPT:
            raise ConfigError(f"Experiment.{match[1]} plays no part in an evaluation. Drop it.")
    blueprint = Blueprint.read(description)
    blueprint.bindings = _merged(blueprint.bindings or {}, changes)
    # The env is to be seen as the policy saw it, even where no settings were kept.
    implied = as_trained(description)
    if (ranges := ("", gin_state.gin_name(ActionRange))) in changes:
        del implied[ranges]
    gin_state.install(_merged(_merged(implied, of_the_run), changes))
    return blueprint


def _merged(first: gin_state.Bindings, second: gin_state.Bindings) -> gin_state.Bindings:
    return {key: first.get(key, {}) | second.get(key, {}) for key in first | second}


def _options(folder: Path, env: EnvMaker | None, maker: EnvMaker | None) -> dict[str, Any]:
    """Takes `Experiment`'s bindings out of gin, so that no dataset or callback is built."""
    bindings = gin_state.current_bindings()
    given = bindings.pop(("", gin_state.gin_name(Experiment)), {})
    gin_state.install(bindings)
    options = {"env_mode": "sync", "sample_actions_val": (folder / "ckpts").exists() or None}
    options |= {name: given[name] for name in _KEPT if name in given}
    train_makers, val_makers = (options.pop(f"make_{kind}_env", None) for kind in ("train", "val"))
    makers = env or val_makers or maker or train_makers
    if env and env not in (train_makers, val_makers):
        options["env_kwargs"] = None
    try:
        envs = listed(gin_state.resolve(makers), "The env") if makers else ()
    except ValueError as error:
        raise ConfigError(f"Cannot find the run's env ({makers}). Give --env.") from error
    if not envs:
        raise ConfigError(f"{folder} names no env. Give --env ID, or --env module:Class.")
    return gin_state.resolve(options) | {"makers": list(dict.fromkeys(envs))}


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
    """What `amago-like evaluate --json` prints, given its flags. It replaces gin's bindings.

    `maker` is the run's own env, where its folder cannot name it.
    """
    checked("--memory", memory, Count | None)
    if attention is not None:
        check_chart_file("--attention", Path(attention))
    checked("--episodes", episodes, Size | None)
    checked("--first-level", first_level, Count)
    if video is not None:
        _check_video(Path(video))
    description, weights = RunFolder(folder).policy_files(checkpoint)
    given = {**(settings or {}), "Experiment.env_kwargs": env_kwargs}
    given |= dict.fromkeys(ENV_KEYS, env) if env else {}
    _load_settings(RunFolder(folder), Command.of(config, bind, given))
    blueprint = _configure(description, env or maker, config, bind, settings or {})
    options = _options(folder, env, maker)
    if options["sample_actions_val"] is None:
        options["sample_actions_val"] = blueprint.sample_actions
    own = options.pop("env_kwargs", {})  # None for another env than the run's
    kwargs = (own or {}) | dict(env_kwargs or {})
    kwargs = kwargs if own is None else env_kwargs_of(RunFolder(folder), kwargs)
    kwargs = unless_bound(kwargs, options["makers"][0], [*bind, *(settings or ())])
    makers = listed(with_arguments(options.pop("makers"), kwargs), "The env")
    blueprint.labels.require_order(folder)
    if blueprint.bounds_from_logs or own is None or env_kwargs:  # its bounds may be others
        has_logged_numbers = blueprint.bounds_from_logs and not blueprint.labels.action_labels
        makers = acting_within(makers, blueprint.action_space, has_logged_numbers)
    with tempfile.TemporaryDirectory() as scratch, _Replay(ckpt_base_dir=scratch, **options) as run:
        run.saved, run.dataset, run.make_train_env = blueprint, DoNothingDataset(), makers[0]
        run.take_role(Role.EVALUATOR)
        run.verbose, run.seed = False, 0
        run.action_repeat, run.exploration_wrapper_type = blueprint.action_repeat, None
        run.start()
        run.console = Console(True)  # for a bar
        if own is not None and not (env_kwargs or config or bind or settings):
            run.evaluator.usual_episode_length = _usual_episode_length(RunFolder(folder))
        load_weights(run.policy, read_weights(weights)[0], weights)
        camera = EpisodeVideos(max_steps=run.evaluator.max_episode_steps)
        if video is not None:
            camera.film(run, training=False).save(Path(video))
        evaluator, first, more = run.evaluator, first_level, dict[str, Any]()
        if attention is not None:
            by_lag = attention_by_lag(run, makers[0], first, evaluator.max_episode_steps)
            draw_attention(by_lag, Path(attention))
            more["attention_by_lag"] = by_lag.mean((0, 1)).tolist()
        if memory is not None:
            run.rollouts.agent, more["memory"] = ShortMemory(run.policy, memory), memory
        episodes = episodes or evaluator.final_episodes or 100
        if run.env_mode == "already_vectorized":  # such an env takes no seed for each episode
            metrics = evaluator.play(run.train_envs, first, None, episodes)
        else:
            metrics = evaluator.play_levels(makers, range(first, first + episodes))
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
