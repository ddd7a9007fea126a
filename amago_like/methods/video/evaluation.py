"""Judges the world model on held-out windows, and by the goals that its plans reach."""

import itertools
from typing import TYPE_CHECKING, cast

from amago_like.engine.acting.evaluation import Evaluator
from amago_like.engine.learning.held_out import held_out_means
from amago_like.envs.vector.histories import OVERALL_RETURN
from amago_like.errors import ConfigError, warn
from amago_like.methods.video.clip_data import ClipData

if TYPE_CHECKING:
    from amago_like.methods.video.agent import VideoWorldModel

SKILL = "Skill"


class PlanningEvaluator(Evaluator):
    """An `Evaluator`, with its settings, that validates by skill and plans only at the run's end.

    A falling loss proves little, since most patches hardly change. Skill is the share of the error
    of copying the last frame that the model removes. Action reliance is the share of the error
    with other windows' actions that the true ones remove.
    """

    @property
    def _agent(self) -> "VideoWorldModel":
        return cast("VideoWorldModel", self.experiment.policy)

    def score(self, metrics: dict[str, float]) -> float | None:
        return metrics.get(SKILL)

    def final_score(self, metrics: dict[str, float]) -> float | None:
        if OVERALL_RETURN not in metrics:
            return self.score(metrics)
        try:
            return self.score_of_episodes(metrics)
        except ConfigError as error:  # no episode is played before the run's end
            warn(f"{error} The return stands in for it.")
            return metrics[OVERALL_RETURN]

    def validate(self) -> dict[str, float]:
        run, agent = self.experiment, self._agent
        metrics = self.held_out()
        if not metrics:
            return {}
        for name, baseline in (SKILL, "Copy Loss"), ("Action Reliance", "Shuffled Action Loss"):
            if not metrics.get(baseline):
                warn(f"There is no {name}: it needs two held-out windows a batch, with motion.")
            else:
                metrics[name] = 1 - metrics["Prediction Loss"] / metrics[baseline]
        for steps in range(agent.rollout_steps, 0, -1):  # as far as the clips allow
            batches = cast(ClipData, run.held_out_data).held_out_windows(run.size_of_batches, steps)
            first = next(batches, None)
            if first is not None:
                batches = itertools.chain([first], batches)
                return held_out_means(run, agent, batches, agent.rollout_errors) | metrics
        return metrics

    def final(self) -> dict[str, float]:
        run, metrics = self.experiment, self.validate()
        if not run.has_env or self._agent.why_no_planning():
            return metrics
        return metrics | self.play_levels(run.val_makers, range(self.final_episodes))
