"""Score a saved policy, with a 95% confidence interval."""

import argparse
import json
import re
import statistics
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from amago_like.agent.blueprint import Blueprint
from amago_like.cli.saved_runs import add_run_arguments, open_run
from amago_like.engine import EpisodeVideos
from amago_like.engine.checkpoints.weights import load_weights, read_weights
from amago_like.engine.logging.reporting import describe_scores, print_line
from amago_like.envs.makers import listed
from amago_like.envs.vector.group import EnvShape
from amago_like.envs.vector.pool import require_same_spaces
from amago_like.errors import ConfigError, import_extra, warn
from amago_like.experiment import Experiment
from amago_like.files import require_writable
from amago_like.intervals import interval_of_mean
from amago_like.loading import DoNothingDataset, RLDataset
from amago_like.settings import gin_state
from amago_like.settings.checks import Count, Size, checked
from amago_like.settings.config_files import bind, load_config

__all__: list[str] = []

FORMAT_VERSION = 1
# Of a run's own arguments, those that say how it is evaluated.
_KEPT = (
    *("make_train_env", "make_val_env", "env_mode", "parallel_actors"),
    *("async_env_mp_context", "sample_actions_val", "sample_actions"),
)
_VIDEO_WRITERS = {".gif": "PIL", ".mp4": "av"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add("--env", metavar="ID", help="an id, module:id or module:Class; default: the run's")
    add("--episodes", type=int, metavar="N", help="for each env; default: as at the run's end")
    add("--first-level", type=int, default=0, metavar="N", help="episode i is reset with seed N+i")
    add("--video", type=Path, metavar="FILE", help="film one more episode, as .gif or .mp4")
    add("--json", action="store_true", help="print one JSON object")
    add("--config", action="append", default=[], metavar="X", help="a gin file, or a shipped one")
    add("--bind", action="append", default=[], metavar="'A.b = v'", help="a setting, applied last")


class _Replay(Experiment):
    """Plays a saved agent, whatever method trained it, and keeps nothing."""

    saved: Blueprint

    @property
    def data(self) -> RLDataset:
        assert self.dataset is not None
        return self.dataset

    def part_type(self, name: str, usual: type) -> Any:
        return usual

    def make_blueprint(self) -> Blueprint:
        trained_in = EnvShape(self.saved.observation_space, self.saved.action_space, 1)
        require_same_spaces(trained_in, self.train_envs.shape)
        if (here := self.train_envs.shape.action_space) != self.saved.action_space:
            warn(f"Actions in {self.saved.action_space} are stretched to fill {here}.")
        return self.saved


def _configure(flags: argparse.Namespace) -> tuple[Blueprint, Path]:
    description, weights = open_run(flags)
    of_the_run = gin_state.current_bindings()
    gin_state.install({})
    load_config(*flags.config, bindings=flags.bind)
    changes = gin_state.current_bindings()
    for binding in flags.bind:
        if (match := re.match(r"\s*Experiment\.(\w+)", binding)) and match[1] not in _KEPT:
            raise ConfigError(f"Experiment.{match[1]} plays no part in an evaluation. Drop it.")
    blueprint = Blueprint.read(description)
    blueprint.bindings = _merged(blueprint.bindings or {}, changes)
    gin_state.install(_merged(of_the_run, changes))
    if flags.env is not None:
        bind("Experiment.make_val_env", flags.env)
    return blueprint, weights


def _merged(first: gin_state.Bindings, second: gin_state.Bindings) -> gin_state.Bindings:
    return {key: first.get(key, {}) | second.get(key, {}) for key in first | second}


def _options(flags: argparse.Namespace) -> dict[str, Any]:
    """Takes `Experiment`'s bindings out of gin, so that no dataset or callback is built."""
    bindings = gin_state.current_bindings()
    given = bindings.pop(("", gin_state.gin_name(Experiment)), {})
    gin_state.install(bindings)
    options = {"env_mode": "sync", "sample_actions_val": (flags.folder / "ckpts").exists()}
    options |= {name: given[name] for name in _KEPT if name in given}
    makers = options.pop("make_train_env", None)
    makers = options.pop("make_val_env", None) or makers
    try:
        envs = listed(gin_state.resolve(makers), "The env") if makers else ()
    except ValueError as error:
        raise ConfigError(f"Cannot find the run's env ({makers}). Give --env.") from error
    if not envs:
        raise ConfigError(f"{flags.folder} names no env. Give --env ID, or --env module:Class.")
    return gin_state.resolve(options) | {"makers": list(dict.fromkeys(envs))}


def _check_video(path: Path) -> None:
    if path.suffix.lower() not in _VIDEO_WRITERS:
        raise ConfigError(f"--video {path} must end in .gif or .mp4.")
    import_extra(_VIDEO_WRITERS[path.suffix.lower()], "report")
    require_writable(path.parent)


def run(flags: argparse.Namespace) -> int:
    checked("--episodes", flags.episodes, Size | None)
    checked("--first-level", flags.first_level, Count)
    if flags.video is not None:
        _check_video(flags.video)
    with redirect_stdout(sys.stderr):  # envs may print
        result = _evaluate(flags)
    print_line(json.dumps(result, indent=2) if flags.json else _describe(result))
    return 0


def _evaluate(flags: argparse.Namespace) -> dict[str, Any]:
    blueprint, weights = _configure(flags)
    options = _options(flags)
    makers = options.pop("makers")
    with tempfile.TemporaryDirectory() as scratch, _Replay(ckpt_base_dir=scratch, **options) as run:
        run.saved, run.dataset, run.make_train_env = blueprint, DoNothingDataset(), makers[0]
        run.train_timesteps_per_epoch, run.val_interval, run.verbose, run.seed = 0, None, False, 0
        run.action_repeat, run.exploration_wrapper_type = blueprint.action_repeat, None
        run.start()
        load_weights(run.policy, read_weights(weights)[0], weights)
        camera = EpisodeVideos(max_steps=run.evaluator.max_episode_steps)
        if flags.video is not None:
            camera.film(run, training=False).save(flags.video)
        evaluator, first = run.evaluator, flags.first_level
        episodes = flags.episodes or evaluator.final_episodes or 100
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
    }


def _scored(groups: Sequence[Sequence[float]]) -> dict[str, Any]:
    score = statistics.fmean(map(statistics.fmean, groups))
    return {"score": score, "interval": interval_of_mean(groups), "episodes": sum(map(len, groups))}


def _describe(result: dict[str, Any]) -> str:
    def line(name: str, own: dict[str, Any]) -> str:
        spread = (
            "95% interval {:.4g} to {:.4g}, ".format(*own["interval"]) if own["interval"] else ""
        )
        return f"{name}: {own['score']:.4g} ({spread}{own['episodes']} episodes)"

    by_env = result["by_env"] if len(result["by_env"]) > 1 else {}
    lines = [describe_scores(result["metrics"]), *(line(*item) for item in by_env.items())]
    lines.append(f"Sampling of actions: {'on' if result['sampled_actions'] else 'off'}")
    return "\n".join([*filter(None, lines), line(result["metric"], result)])
