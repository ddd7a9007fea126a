"""Why a run may not be learning, from what it has logged. docs/troubleshooting.md explains each."""

import math
import statistics
from collections.abc import Iterator

from amago_like.engine.acting.predictions import DISCOUNT, PREDICTED, REAL
from amago_like.engine.logging.reporting import MARGIN
from amago_like.envs.vector.histories import EPISODE_LENGTH
from amago_like.envs.vector.tally import COMMONEST, REWARDS, SATURATION
from amago_like.report.runs import TRAINING_RETURN, Run, number
from amago_like.report.series import SCORE
from amago_like.report.text import figure

__all__: list[str] = []

_FEWEST_UPDATES = 50  # before which a run cannot be expected to have learned
_COLLAPSED = 0.98
_SHARE_LOST = 0.25  # of what the best validation had gained
_ENV_SHARE, _FEWEST_SECONDS = 0.6, 2.0


def findings(run: Run) -> list[str]:
    """Each is a sentence or two, with a setting to try."""
    found = list(_no_reward(run))
    if not found and _is_stuck(run):
        found += [*_short_context(run), *_collapse(run)]
    return [*found, *_divergence(run), *_lost_ground(run), *_slow_env(run)]


def _of_agent(run: Run) -> str:
    """The class whose settings the run's agent takes."""
    agent = run.settings.get("Experiment.agent_type", "").rpartition(".")[2].lstrip("@")
    return agent if agent in ("PPOAgent", "DreamerAgent") else "Agent"


def _late(run: Run, key: str) -> float | None:
    """The mean over the last tenth of a series."""
    points = run.series.get(key, [])
    return statistics.fmean(y for _, y in points[-1 - len(points) // 10 :]) if points else None


def _reward_range(run: Run) -> tuple[float, float] | None:
    low, high = (run.extremes.get(f"train-steps/{name}") for name in REWARDS)
    return (low[0], high[1]) if low and high else None


def _margin_of(run: Run, index: int) -> float:
    """Of the validation at this place in its series."""
    moment = run.series[SCORE][index][0]
    return dict(run.series.get(f"val/{MARGIN}", ())).get(moment, 0.0)


def _is_stuck(run: Run) -> bool:
    """No validation of its second half was clearly better than random play, or than its start."""
    scores = [score for _, score in run.series.get(SCORE, ())]
    if not scores or run.stopped_by == "target_score":
        return False
    if run.reached.gradient_steps < _FEWEST_UPDATES:
        return False
    start, margin = run.setting("Evaluator.random_score"), _margin_of(run, -1)
    start_margin = margin  # it is not logged, but is no smaller
    by_return = run.settings.get("Evaluator.metric", "None") == "None"
    if start is None and by_return and TRAINING_RETURN in run.series:
        start = run.series[TRAINING_RETURN][0][1]
        start_margin *= max(1, math.sqrt((_late(run, "val/Episodes") or 0) / _first_episodes(run)))
    late = statistics.fmean(scores[len(scores) // 2 :])
    return max(late, scores[-1]) <= (scores[0] if start is None else start) + start_margin + margin


def _first_episodes(run: Run) -> float:
    """About how many the first training return is the mean of; infinite if that is not known."""
    lengths = run.series.get(f"train-rollout/{EPISODE_LENGTH}", ())
    return next((max(1, at.total_frames / max(1, steps)) for at, steps in lengths), math.inf)


def _no_reward(run: Run) -> Iterator[str]:
    low, high = run.extremes.get(TRAINING_RETURN, (0, 0))
    all_alike = low == high and len(run.series.get(TRAINING_RETURN, ())) > 2
    if (
        (rewards := _reward_range(run))
        and rewards[0] == rewards[1]
        and (all_alike or not rewards[0])
    ):
        noise = {"Agent": "EpsilonGreedy.eps_end"}.get(of := _of_agent(run), f"{of}.entropy_coeff")
        seen = f"Every reward was {figure(rewards[0])}, and no episode did better than another"
        yield (
            f"{seen if rewards[0] else 'No reward was ever seen'}, so there was nothing to learn "
            "from. Check that the env pays, start it nearer to its goal with --env-kwargs, or "
            f"explore for longer with a higher Experiment.max_minutes and {noise}."
        )


def _short_context(run: Run) -> Iterator[str]:
    length = _late(run, f"train-rollout/{EPISODE_LENGTH}")
    context = run.setting("Experiment.max_seq_len")
    carries_state = _of_agent(run) != "Agent" or run.settings.get("Agent.store_states") == "True"
    if length and context and length > context and not carries_state:
        yield (
            f"The score has not risen, and episodes of {length:,.0f} steps outlast the context of "
            f"{context:,.0f}. If the task needs that much memory, try "
            f"Experiment.max_seq_len = {round(length)}."
        )


def _collapse(run: Run) -> Iterator[str]:
    for key, what in ((COMMONEST, "takes one action"), (SATURATION, "acts at its bounds")):
        if (share := _late(run, f"train-steps/{key}")) is not None and share > _COLLAPSED:
            yield (
                f"The score has not risen, and the policy has collapsed: it {what} {share:.0%} of "
                f"the time. Try a higher {_of_agent(run)}.entropy_coeff, such as 0.1."
            )


def _divergence(run: Run) -> Iterator[str]:
    predicted, real, gamma = (run.latest(f"train-steps/{k}") for k in (PREDICTED, REAL, DISCOUNT))
    advice = f"Try a lower Experiment.learning_rate or {_of_agent(run)}.gamma."
    if (skipped := run.latest("train-update/Skipped Updates")) and (
        run.settings.get("Experiment.mixed_precision") != "'fp16'"  # which skips by design
    ):
        yield f"Values diverge: {skipped:,.0f} updates had a loss that was not finite. {advice}"
    elif predicted is not None and real is not None and gamma and (rewards := _reward_range(run)):
        size = max(map(abs, rewards))
        if size and abs(predicted) * (1 - gamma) > 2 * size:  # twice what any episode could bring
            yield (
                f"Values diverge: the critic predicts a return of {figure(predicted)}, where "
                f"episodes bring {figure(real)}. {advice}"
            )


def _lost_ground(run: Run) -> Iterator[str]:
    if len(points := run.series.get(SCORE, [])) < 2 or run.final_score is None:
        return
    # A video world model is validated by its skill, and scored at last by the goals it reaches.
    last = points[-1][1] if "val/Skill" in run.series else run.final_score
    best = max(range(len(points)), key=lambda index: points[index][1])
    (moment, score), lowest = points[best], run.extremes[SCORE][0]
    # The best of many is lucky, so it must lead by twice the margins.
    noise = 2 * (_margin_of(run, best) + _margin_of(run, -1))
    lead = score - last
    is_lucky = run.settings.get("Evaluator.end_with_best") == "True"  # it was scored again
    if lead > max(noise, _SHARE_LOST * (score - lowest)) and not (is_lucky and lead < 2 * noise):
        yield (
            f"The best checkpoint scored {figure(score)} at update {moment.gradient_steps:,.0f}, "
            f"well above the last one's {figure(last)}. Use --checkpoint best, and try "
            "Evaluator.end_with_best = True or a lower Experiment.learning_rate."
        )


def _slow_env(run: Run) -> Iterator[str]:
    spent, total = run.summary.get("seconds_by_activity"), run.reached.seconds
    if isinstance(spent, dict) and total > _FEWEST_SECONDS:
        share = sum(number(spent.get(name)) or 0 for name in ("env", "waiting")) / total
        is_sync = run.settings.get("Experiment.env_mode") == "'sync'"
        if share > _ENV_SHARE:
            yield (
                f"The env is the bottleneck: {share:.0%} of the time went in waiting for it. Try "
                + ("Experiment.env_mode = 'async', or " if is_sync else "more cores, or ")
                + "a higher Experiment.train_batches_per_epoch to learn more from each frame."
            )
