"""Callbacks that evaluate on fixed levels, and keep the results with each checkpoint."""

import time
from collections.abc import Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from amago_like.engine.acting.pools import build_pool
from amago_like.engine.callbacks.base import Callback
from amago_like.engine.checkpoints.saved_settings import settings_as_gin
from amago_like.engine.logging.reporting import SCORE, with_score
from amago_like.envs.makers import EnvMaker, listed
from amago_like.envs.vector.pool import require_same_spaces
from amago_like.envs.wrappers.levels import RESERVED_LEVELS
from amago_like.errors import ConfigError
from amago_like.settings import Count, Size, configurable
from amago_like.system.files import write_json, write_text

if TYPE_CHECKING:
    from amago_like.experiment import Experiment

FORMAT_VERSION = 1


@configurable("engine")
class EvaluationSuite(Callback):
    """Plays the same levels each time, and logs under `suite/<name>/`.

    Level n is what `reset(seed=n)` gives. The score is the mean over the envs.

    Args:
        name: The suite's name in the logs.
        first_level: The seed of the first episode; the others count up from it.
        envs: Env ids or makers. The default is the validation envs.
        episodes: Episodes in each env.
        final_episodes: Episodes in each env once the run has finished. The default is `episodes`.
    """

    at_end = only_observes = True

    def __init__(
        self,
        name: str,
        envs: EnvMaker | Sequence[EnvMaker] | None = None,
        every: int | str = "10 minutes",
        episodes: Size = 50,
        final_episodes: Size | None = None,
        first_level: Count = 0,
    ) -> None:
        super().__init__(every)
        self.name, self.envs, self.first_level = name, envs, first_level
        self.episodes, self.final_episodes = episodes, final_episodes or episodes
        if first_level + max(episodes, self.final_episodes) > RESERVED_LEVELS:
            raise ConfigError(f"The levels of a suite must lie below {RESERVED_LEVELS:,}.")
        self._evaluated_at: object = None
        self._metrics: dict[str, float] = {}
        self._logged: dict[str, float] = {}

    def _makers(self, run: "Experiment") -> Sequence[EnvMaker]:
        return listed(run.val_makers if self.envs is None else self.envs, self._setting)

    @property
    def _setting(self) -> str:
        return f"The suite '{self.name}'"

    def prepare(self, experiment: "Experiment") -> None:
        if [suite.name for suite in _suites(experiment)].count(self.name) > 1:
            raise ConfigError(f"Two evaluation suites are called '{self.name}'.")
        if self.envs is None and not experiment.has_env:
            raise ConfigError(f"{self._setting} needs envs, and this run has none.")
        if experiment.process_role.follows:
            return
        for maker in self._makers(experiment):
            pool = build_pool(experiment, maker, self._setting, 0, first_only=True, levels=range(1))
            with closing(pool):
                require_same_spaces(experiment.train_envs.shape, pool.shape)

    def on_new_weights(self, experiment: "Experiment") -> None:
        self._evaluated_at = None

    def __call__(self, experiment: "Experiment") -> None:
        if experiment.process_role.follows:
            return
        metrics = self.evaluate(experiment)
        if metrics is not self._logged:
            experiment.log(metrics, key=f"suite/{self.name}")
            self._logged = metrics

    def evaluate(self, run: "Experiment") -> dict[str, float]:
        """Return the metrics, which are empty after a stop. Only new progress renews them."""
        finished = run.ranks.from_main(run.stopper.finished)
        episodes = self.final_episodes if finished else self.episodes
        now = (run.progress.position, episodes)
        if self._evaluated_at != now:
            levels = range(self.first_level, self.first_level + episodes)
            deadline = run.stopper.ignoring_deadline() if finished else nullcontext()
            with run.progress.clock.evaluating(), deadline:
                metrics = run.evaluator.play_levels(self._makers(run), levels)
            self._metrics = with_score(metrics, run.evaluator.score_of_episodes(metrics))
            self._evaluated_at = now
        return self._metrics


def _suites(run: "Experiment") -> list[EvaluationSuite]:
    return [callback for callback in run.callbacks if isinstance(callback, EvaluationSuite)]


@configurable("engine")
class CheckpointEvaluation(Callback):
    """Puts `evaluation.json` and `settings.gin` in each checkpoint's folder.

    The first holds the results of the run's suites or, without any, of a validation. Their scores
    also go to wandb's summary. After a stop by a signal there is no time to evaluate, so the
    results are empty.
    """

    only_observes = True

    def __init__(self) -> None:
        super().__init__(every=0)

    def after_checkpoint(self, experiment: "Experiment", folder: Path) -> None:
        run, progress = experiment, experiment.progress
        results = {suite.name: suite.evaluate(run) for suite in _suites(run)}
        if not results:
            with progress.clock.evaluating(), run.stopper.ignoring_deadline():
                metrics = {} if run.stopper.interrupted else run.evaluator.validate()
            results["val"] = with_score(metrics, run.evaluator.score(metrics))
        if not run.owns_folder:
            return
        scores = {name: metrics.get(SCORE) for name, metrics in results.items()}
        evaluation = {
            "format_version": FORMAT_VERSION,
            "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "seconds": progress.clock.seconds,
            **run.x_axis_metrics(),
            "scores": scores,
            "results": results,
        }
        write_text(folder / "settings.gin", settings_as_gin(run))
        write_json(folder / "evaluation.json", evaluation)
        wandb_run = run.tracker.wandb_run
        if wandb_run is not None:
            known = {name: score for name, score in scores.items() if score is not None}
            wandb_run.summary.update({f"checkpoint/{name}": v for name, v in known.items()})
