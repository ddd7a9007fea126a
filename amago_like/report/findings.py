"""Diagnoses from a run's logs why it may not be learning. See docs/troubleshooting.md."""

import math
import statistics
from collections.abc import Iterator

from amago_like.engine.acting.predictions import DISCOUNT, PREDICTED, REAL
from amago_like.engine.logging.reporting import MARGIN
from amago_like.envs.vector.histories import EPISODE_LENGTH, OVERALL_RETURN
from amago_like.envs.vector.tally import COMMONEST, REWARDS, SATURATION
from amago_like.report.runs import TRAINING_RETURN, RunRecord
from amago_like.report.series import SCORE, number
from amago_like.report.text import figure

_FEWEST_UPDATES = 50  # before which a run cannot be expected to have learned
_STUCK = "The score has not risen above an untrained policy's"
_COLLAPSED = 0.98  # the share of actions that are the same, or at their bounds
_SHARE_LOST = 0.25  # of what the best validation had gained
_CLEAR_FACTOR = 1.5
_IMITATORS = ("CloningAgent", "DiffusionPlanner", "VideoWorldModel")
_ENV_SHARE, _FEWEST_SECONDS = 0.6, 2.0


def findings(run: RunRecord) -> list[str]:
    """Return what seems wrong with the run. Each finding names a setting to try."""
    found = list(_no_reward(run))
    if not found and _is_stuck(run):
        found += _short_context(run)
        if not _imitates(run):
            found += _collapse(run)
    return [*found, *_divergence(run), *_fall_from_best(run), *_slow_env(run)]


def _agent_name(run: RunRecord) -> str:
    return run.settings.get("Experiment.agent_type", "").rpartition(".")[2].lstrip("@")


def _settings_class(run: RunRecord) -> str:
    """Return the class whose settings the run's agent takes."""
    agent = _agent_name(run)
    return agent if agent in ("PPOAgent", "DreamerAgent") else "Agent"


def _is_set(run: RunRecord, key: str) -> bool:
    return run.settings.get(key, "None") != "None"


def _imitates(run: RunRecord) -> bool:
    """Return whether the agent learns from an expert or from videos, and so needs no reward."""
    return _agent_name(run) in _IMITATORS or _is_set(run, "Experiment.collector_type")


def _learns_from_logged_rewards(run: RunRecord) -> bool:
    """Return whether the env's rewards are the only ones. Data or a relabeler may add others."""
    dataset = run.chosen.get("Experiment.dataset", "None")
    has_data = dataset not in ("None", "null") and "DiskTrajDataset" not in dataset
    has_data = has_data or _is_set(run, "Experiment.data_from")
    return not (_imitates(run) or has_data or _is_set(run, "DiskTrajDataset.relabeler"))


def _recent_mean(run: RunRecord, key: str) -> float | None:
    """Return the mean over the last tenth of a series."""
    points = run.series.get(key, [])
    return statistics.fmean(y for _, y in points[-1 - len(points) // 10 :]) if points else None


def _reward_range(run: RunRecord) -> tuple[float, float] | None:
    low, high = (run.extremes.get(f"train-steps/{name}") for name in REWARDS)
    return (low[0], high[1]) if low and high else None


def _margin_of(run: RunRecord, index: int) -> float:
    """Return the half-width of the interval of the validation at this index."""
    moment = run.series[SCORE][index][0]
    return dict(run.series.get(f"val/{MARGIN}", ())).get(moment, 0.0)


def _untrained_score(run: RunRecord) -> float | None:
    """Return the score of random play, or else the lowest that was measured before any update."""
    by_return = not _is_set(run, "Evaluator.metric")
    random_score = run.setting("Evaluator.random_score")
    if random_score is not None:
        return random_score
    if _is_set(run, "Experiment.init_from"):  # it may have been good from the start
        return None
    firsts = run.series[SCORE][:1]
    if by_return and not (_imitates(run) or _is_set(run, "Experiment.make_val_env")):
        firsts += run.series.get(TRAINING_RETURN, [])[:1]
    return min((score for moment, score in firsts if not moment.gradient_steps), default=None)


def _is_stuck(run: RunRecord) -> bool:
    """Return whether the score is still where an untrained policy's is.

    A wide margin shows that little was measured, not that nothing was learned. So the score must
    also lie within half a standard deviation of the episodes' scores.
    """
    scores = [score for _, score in run.series.get(SCORE, ())]
    if not scores or run.stopped_by == "target_score":
        return False
    start = _untrained_score(run)
    if start is None or run.reached.gradient_steps < _FEWEST_UPDATES:
        return False
    margin = _margin_of(run, -1)
    deviation = margin * math.sqrt(run.latest("val/Episodes") or 0) / 2
    noise = min(2 * margin, deviation / 2)
    late = max(statistics.fmean(scores[len(scores) // 2 :]), scores[-1])
    if run.final_score is not None:
        late = max(late, run.final_score)
    if late > start + noise or max(scores) > start + 3 * noise:
        return False
    # Where all rewards have one sign, a clear ratio of returns shows learning despite the noise.
    lowest, highest = _reward_range(run) or (-1, 1)
    if lowest >= 0:
        return late <= start * _CLEAR_FACTOR
    return highest > 0 or late <= start / _CLEAR_FACTOR


def _no_reward(run: RunRecord) -> Iterator[str]:
    rewards = _reward_range(run)
    if rewards is None or rewards[0] != rewards[1] or not _learns_from_logged_rewards(run):
        return
    keys = (TRAINING_RETURN, SCORE, f"val/{OVERALL_RETURN}")
    outcomes = {end for key in keys for end in run.extremes.get(key, ())}
    if rewards[0] == 0 and outcomes <= {0}:
        seen = "No reward was ever seen"
    elif len(outcomes) == 1 and len(run.series.get(TRAINING_RETURN, ())) > 2:
        seen = f"Every reward was {figure(rewards[0])}, and no episode did better than another"
    else:
        return
    agent = _settings_class(run)
    noise = "EpsilonGreedy.eps_end" if agent == "Agent" else f"{agent}.entropy_coeff"
    yield (
        f"{seen}, so there was nothing to learn from. Check that the env pays, start it nearer to "
        "its goal with --env-kwargs, or explore for longer with a higher Experiment.max_minutes "
        f"and {noise}."
    )


def _short_context(run: RunRecord) -> Iterator[str]:
    length = _recent_mean(run, f"train-rollout/{EPISODE_LENGTH}")
    context = run.setting("Experiment.max_seq_len")
    stores_states = run.settings.get("Agent.store_states") == "True"
    carries_state = stores_states or _settings_class(run) != "Agent"
    if length and context and round(length) > context and not carries_state:
        yield (
            f"{_STUCK}, and episodes of {length:,.0f} steps outlast the context of "
            f"{context:,.0f}. If the task needs that much memory, try "
            f"Experiment.max_seq_len = {round(length)}."
        )


def _collapse(run: RunRecord) -> Iterator[str]:
    for key, what in ((COMMONEST, "takes one action"), (SATURATION, "acts at its bounds")):
        share = _recent_mean(run, f"train-steps/{key}")
        if share is not None and share > _COLLAPSED:
            yield (
                f"{_STUCK}, and the policy has collapsed: it {what} {share:.0%} of "
                f"the time. Try a higher {_settings_class(run)}.entropy_coeff, such as 0.1."
            )


def _divergence(run: RunRecord) -> Iterator[str]:
    predicted, real, gamma = (run.latest(f"train-steps/{k}") for k in (PREDICTED, REAL, DISCOUNT))
    advice = f"Try a lower Experiment.learning_rate or {_settings_class(run)}.gamma."
    skipped = run.latest("train-update/Skipped Updates")
    if skipped and run.settings.get("Experiment.mixed_precision") != "'fp16'":  # it skips by design
        yield (
            f"The loss or its gradient was not finite in {skipped:,.0f} of the updates, which "
            f"were skipped. {advice}"
        )
        return
    rewards = _reward_range(run) if _learns_from_logged_rewards(run) else None
    if predicted is not None and real is not None and gamma and rewards:
        size = max(map(abs, rewards))
        if size and abs(predicted) * (1 - gamma) > 2 * size:  # twice what any episode could bring
            yield (
                f"Values diverge: the critic predicts a return of {figure(predicted)}, where "
                f"episodes bring {figure(real)}. {advice}"
            )


def _fall_from_best(run: RunRecord) -> Iterator[str]:
    points = run.series.get(SCORE, [])
    if len(points) < 2 or run.final_score is None:
        return
    # A video world model is validated by its skill, and scored at last by the goals it reaches.
    last = points[-1][1] if "val/Skill" in run.series else run.final_score
    best = max(range(len(points)), key=lambda index: points[index][1])
    moment, score = points[best]
    gain = score - run.extremes[SCORE][0]
    # The best of many is lucky, so it must lead by twice the margins.
    noise = 2 * (_margin_of(run, best) + _margin_of(run, -1))
    lead = score - last
    ends_with_best = run.settings.get("Evaluator.end_with_best") == "True"
    if ends_with_best and lead < 2 * noise:  # the run tried its best policy again, and it was luck
        return
    if lead > max(noise, _SHARE_LOST * gain):
        keeping = "" if ends_with_best else "Evaluator.end_with_best = True or "
        yield (
            f"The best checkpoint scored {figure(score)} at update {moment.gradient_steps:,.0f}, "
            f"well above the last one's {figure(last)}. Use --checkpoint best, and try "
            f"{keeping}a lower Experiment.learning_rate."
        )


def _slow_env(run: RunRecord) -> Iterator[str]:
    spent, total = run.summary.get("seconds_by_activity"), run.reached.seconds
    if not isinstance(spent, dict) or total <= _FEWEST_SECONDS:
        return
    in_env, waiting = ((number(spent.get(name)) or 0) / total for name in ("env", "waiting"))
    if in_env + waiting <= _ENV_SHARE:
        return
    # Time spent waiting for another process covers its policy too, so the env is not blamed.
    cause, share = ("The env", in_env) if in_env > _ENV_SHARE else ("Collecting", in_env + waiting)
    is_sync = run.settings.get("Experiment.env_mode") == "'sync'"
    is_game = "Game.pool_size" in run.settings  # which is never stepped in workers
    has_workers_to_gain = is_sync and cause == "The env" and not is_game
    faster = "Experiment.env_mode = 'async'" if has_workers_to_gain else "more cores"
    yield (
        f"{cause} is the bottleneck: {min(share, 1):.0%} of the time went in waiting for it. Try "
        f"{faster}, or a higher Experiment.train_batches_per_epoch to learn more from each frame."
    )
