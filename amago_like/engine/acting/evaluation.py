"""Scoring a policy without favouring short episodes."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from amago_like.engine.acting.collection import pooled_metrics
from amago_like.engine.acting.cutoff import USUAL_STEP_LIMIT, StuckEpisodes, step_limit
from amago_like.engine.acting.pools import build_pool
from amago_like.engine.learning.held_out import LOSS, held_out_means
from amago_like.engine.logging.reporting import MARGIN
from amago_like.envs import EnvPool
from amago_like.envs.makers import EnvMaker, listed
from amago_like.envs.vector.histories import OVERALL_RETURN, Histories
from amago_like.errors import ConfigError, warn
from amago_like.settings import Count, Share, Size, configurable
from amago_like.system.intervals import half_width_of_means
from amago_like.system.seeding import seed_torch

if TYPE_CHECKING:
    from amago_like.experiment import Experiment

__all__ = ["Evaluator"]

_NO_LIMIT = 2**62
_COUNTS = ("Episodes", "Unfinished Episodes")
# A trial plays the episodes that start within this many steps, so its cost is not up to the clock.
_TRIAL_STEPS = 100
_FIRST_COMPARISON = 256  # updates before a validation first tries sampled actions


@configurable("engine")
class Evaluator:
    """Plays whole episodes. Which ones count is settled when they start, never by how they end.

    Args:
        val_episodes: Episodes a validation, if `val_timesteps_per_epoch` is None. None: one an env.
        final_episodes: Episodes behind the score in summary.json.
        max_episode_steps: An episode still going after this many steps, and after the step
            budget, is scored as it stands. None plays out a declared time limit; without one it
            waits 10,000 steps, or less for a policy whose moves have stopped changing anything.
        metric: A metric that the envs log, such as "Success", to score by in place of the return.
        held_out_batches: Batches drawn from `Experiment.val_dataset` for the held-out loss.
        max_time_share: Of the wall time, the most that validations may take; others are skipped.
            It may rise to a half while this process's training episodes come near `target_score`.
            Under `max_minutes`, the final evaluation plays as many episodes as there is time for,
            but at least one in each env.
        end_with_best: If the policy of the best validation, scored afresh, clearly beats the last
            one, the run ends with its weights. A resume goes on from them.
        random_score, reference_score: Lines on a report's charts: the score of random play, and
            another of your own, such as a hand-written rule's.
        derive_metrics: From an evaluation's metrics to further ones, such as `crafter_score`.

    Attributes:
        expected_final_seconds: How long the final evaluation should take, judging by the last
            validation. It is 0 before the first.
        last_validation: What `Experiment.evaluate_val` found, unless an override took its place.
        episode_scores: The score of each episode of the last `play`, by env name, over all ranks.
        final_scores: The same for the final evaluation, since callbacks may play after it.
        usual_episode_length: The longest that episodes lasted in training, for a process that
            evaluates a saved run in its own env.
    """

    def __init__(
        self,
        experiment: "Experiment",
        val_episodes: Size | None = None,
        final_episodes: Count = 100,
        max_episode_steps: Size | None = None,
        metric: str | None = None,
        held_out_batches: Size = 16,
        max_time_share: Share | None = None,
        end_with_best: bool = False,
        random_score: float | None = None,
        reference_score: float | None = None,
        derive_metrics: Callable[[dict[str, float]], dict[str, float]] | None = None,
    ) -> None:
        self.derive_metrics = derive_metrics
        self.random_score, self.reference_score = random_score, reference_score
        self.max_time_share, self.end_with_best = max_time_share, end_with_best
        self.expected_final_seconds, self._last_start_at = 0.0, math.inf
        self.metric, self.held_out_batches = metric, held_out_batches
        self.episode_scores: dict[str, list[float]] = {}
        self.final_scores: dict[str, list[float]] = {}
        self.last_validation: dict[str, float] | None = None
        self.experiment = experiment
        self.val_episodes, self.final_episodes = val_episodes, final_episodes
        self.max_episode_steps = max_episode_steps or USUAL_STEP_LIMIT
        self._has_own_limit = max_episode_steps is not None
        self.usual_episode_length: int | None = None
        self._is_deciding = False
        self._confirmations = itertools.count()

    @property
    def samples_actions(self) -> bool:
        """Whether actions are sampled, as `sample_actions_val` says or `choose_actions` found."""
        return self.experiment.scores_by_sampling

    def score(self, metrics: dict[str, float]) -> float | None:
        """Return the figure that targets and the best checkpoint go by. Higher is better."""
        if not self.experiment.has_env:
            return -metrics[LOSS] if LOSS in metrics else None
        return self.score_of_episodes(metrics)

    def final_score(self, metrics: dict[str, float]) -> float | None:
        """Return the score for summary.json."""
        return self.score(metrics)

    def score_of_episodes(self, metrics: dict[str, float]) -> float | None:
        """Return the mean score over env names, so that each name counts the same."""
        if self.metric is None or OVERALL_RETURN not in metrics:
            return metrics.get(OVERALL_RETURN)
        means = [v for key, v in metrics.items() if key.startswith(f"Average {self.metric} in ")]
        if not means:
            raise ConfigError(
                f"Evaluator.metric is {self.metric!r}, which the env does not log. Set it to None "
                "to score by the return."
            )
        return float(np.mean(means))

    def held_out(self) -> dict[str, float]:
        """Return the loss on held-out data, if there is any."""
        run = self.experiment
        if run.held_out_data is None:
            return {}
        batches = run.held_out_data.held_out_batches(run.size_of_batches, self.held_out_batches)
        return held_out_means(run, run.policy, batches)

    def validate(self) -> dict[str, float]:
        run = self.experiment
        episodes = self.val_episodes
        if not run.has_env:
            return self.held_out()
        if episodes is None and run.val_timesteps_per_epoch is None:
            episodes = run.val_envs.num_envs * run.ranks.count
        seed = run.seed_for("val", run.progress.epoch, run.progress.updates)
        if self._may_compare and self.is_choice_stale:
            self.choose_actions()
        held_out, start = self.held_out(), time.monotonic()
        with self.deciding():
            played = self.play(run.val_envs, seed, run.val_timesteps_per_epoch, episodes)
        if played:
            # Envs play side by side, so the time goes by the episodes of each.
            envs = run.val_envs.num_envs * run.ranks.count
            rounds = math.ceil(played["Episodes"] / envs)
            needed = math.ceil(self.final_episodes / envs)
            self.expected_final_seconds = (time.monotonic() - start) * needed / max(1, rounds)
        return held_out | self._with_margin(played)

    def final(self) -> dict[str, float]:
        run = self.experiment
        if not run.has_env:
            return self.held_out()
        purpose = f"confirmation {next(self._confirmations)}" if self._is_deciding else "final"
        seed = run.seed_for(purpose, run.progress.epoch, run.progress.updates)
        held_out = self.held_out()
        played = self.play(run.val_envs, seed, None, self.final_episodes)
        return held_out | self._with_margin(played)

    def trial(self) -> dict[str, float]:
        """Play a short evaluation for choosing between policies, which all get the same seed."""
        run = self.experiment
        seed = run.seed_for("trial", run.progress.epoch, run.progress.updates)
        episodes = max(self.final_episodes, run.val_envs.num_envs * run.ranks.count)
        steps = min(_TRIAL_STEPS, self.max_episode_steps)
        with self.deciding():
            return self._with_margin(self.play(run.val_envs, seed, steps, episodes))

    def clearly_beats(self, metrics: dict[str, float], others: dict[str, float]) -> bool:
        """Whether one evaluation is ahead of another by more than chance would explain."""
        score, other_score = self.score(metrics), self.score(others)
        if score is None or other_score is None:
            return False
        margin = math.hypot(metrics.get(MARGIN, math.inf), others.get(MARGIN, math.inf))
        ends_more = metrics.get(_COUNTS[1], 0) < others.get(_COUNTS[1], 0)
        return score > other_score + (0 if ends_more else margin)

    @property
    def is_choice_stale(self) -> bool:
        """Whether to compare the two ways again: always if sampling, else as the updates double."""
        progress = self.experiment.progress
        return progress.sampling_is_better or progress.updates >= 2 * progress.actions_compared_at

    @property
    def _may_compare(self) -> bool:
        """Whether a validation may compare the two ways now. Long episodes make that rarer."""
        progress = self.experiment.progress
        rested = progress.updates - progress.actions_compared_at >= 4 * progress.longest_episode
        return rested and progress.updates >= _FIRST_COMPARISON

    def choose_actions(self) -> dict[str, float]:
        """Use sampled actions from now on if they clearly beat greedy ones, unless that is set.

        Returns the trial of the winner, which is empty if there was nothing to choose.
        """
        run, progress = self.experiment, self.experiment.progress
        if run.sample_actions_val is not None or not run.has_env:
            return {}
        before, trials = progress.sampling_is_better, {}
        for sample in (False, True):
            progress.sampling_is_better = sample
            trials[sample] = self.trial()
        if not all(trials.values()):  # one was cut short
            progress.sampling_is_better = before
            return {}
        progress.sampling_is_better = self.clearly_beats(trials[True], trials[False])
        progress.actions_compared_at = progress.updates
        return trials[progress.sampling_is_better]

    @contextmanager
    def deciding(self) -> Iterator[None]:
        """Mark a block whose episodes steer the run, so that the final score uses other ones."""
        before, self._is_deciding = self._is_deciding, True
        try:
            yield
        finally:
            self._is_deciding = before

    def _with_margin(self, played: dict[str, float]) -> dict[str, float]:
        margin = half_width_of_means(list(self.episode_scores.values())) if played else None
        return played if margin is None else played | {MARGIN: margin}

    @contextmanager
    def starting_episodes_for(self, seconds: float) -> Iterator[None]:
        """After this long, the episodes in progress are played out, and no other is scored."""
        self._last_start_at = time.monotonic() + seconds
        try:
            yield
        finally:
            self._last_start_at = math.inf

    def play(
        self, envs: EnvPool, seed: int, timesteps: int | None, episodes: int | None, **options: Any
    ) -> dict[str, float]:
        """Score each episode that starts within `timesteps`, and within its env's share of
        `episodes`. Those are counted over all ranks. `options` go to `interact`.
        """
        run, start = self.experiment, time.perf_counter()
        earlier_frames = envs.frames_by_env_name().total()
        seed_torch(seed)
        envs.reset(seed=seed)
        left = self._shares(envs.num_envs, episodes) * (timesteps != 0)
        histories, cut_short = self._play_shares(envs, left, timesteps, options)
        abandoned = bool(envs.counted.any())
        envs.counted[:] = True
        if cut_short and not self._is_deciding:
            warn(
                f"{len(cut_short)} evaluation episodes had not ended after {min(cut_short)} steps "
                "or more, and were scored as they stood. Their policy may be stuck. The env's time "
                "limit, or Evaluator.max_episode_steps, sets how long an episode may last."
            )
        if run.ranks.any(abandoned):  # only the short episodes have ended
            return {}
        self._keep_scores(histories)
        scored = itertools.chain.from_iterable(history.data.values() for history in histories[0])
        frames = envs.frames_by_env_name().total() - earlier_frames
        metrics = pooled_metrics(run, histories)
        metrics |= self.derive_metrics(metrics) if self.derive_metrics else {}
        return metrics | {
            "Episodes": run.ranks.sum(sum(map(len, scored))),
            "Unfinished Episodes": run.ranks.sum(len(cut_short)),
            "Env FPS (per_process)": frames / (time.perf_counter() - start),
        }

    def _play_shares(
        self, envs: EnvPool, left: np.ndarray, timesteps: int | None, options: dict[str, Any]
    ) -> tuple[Histories, list[int]]:
        """Play `left` episodes in each env. Also return the lengths of those that were cut short.

        Envs are still marked as `counted` afterwards if the run stopped in their episodes.
        """
        run, sample = self.experiment, self.samples_actions
        deadline = envs.steps + (timesteps or _NO_LIMIT)
        longest = max(self._step_limit(envs), timesteps or 0)
        stuck = StuckEpisodes(envs, self._usual_length(envs))
        by_row: list[Histories] = [([], []) for _ in range(envs.num_envs)]
        hidden_state, cut_short = None, []
        envs.counted[:] = left > 0
        total = int(left.sum()) if timesteps is None else None
        with run.console.counting_episodes(total, shown=not self._is_deciding) as count:
            while envs.counted.any() and not run.stopper.stop_requested:
                # Until an episode ends, or one of the limits falls due.
                steps = longest - int(envs.time_idxs[envs.counted].max())
                steps = min(steps, stuck.steps_until_next_look())
                steps = min(steps, deadline - envs.steps) if envs.steps < deadline else steps
                hidden_state, (returns, specials) = run.interact(
                    envs, steps, hidden_state, episodes=1, sample=sample, **options
                )
                ended = np.array([any(history.data.values()) for history in envs.return_histories])
                times = envs.time_idxs[:, 0]
                cut = envs.counted & ((times >= longest) | stuck.look())
                for row in np.flatnonzero(cut):
                    returns[row].add_score(envs.env_names[row], float(envs.running_returns[row]))
                    cut_short.append(int(times[row]))
                left -= ended | cut
                count(int((ended | cut).sum()))
                for kept, own_returns, own_specials in zip(by_row, returns, specials, strict=True):
                    kept[0].extend([own_returns] if own_returns.data else [])
                    kept[1].extend([own_specials] if own_specials.data else [])
                may_start = envs.steps < deadline and time.monotonic() < self._last_start_at
                envs.counted &= ~cut & (left > 0) & ((times > 0) | may_start)
                if may_start and left.any() and not envs.counted.any():
                    # An env whose episode was cut still owes its others, and envs reset together.
                    envs.reset()
                    envs.counted[:], hidden_state = left > 0, None
        # Env by env, so that the scores of two policies on the same levels line up.
        returns = [history for kept, _ in by_row for history in kept]
        return (returns, [history for _, kept in by_row for history in kept]), cut_short

    def _step_limit(self, envs: EnvPool) -> int:
        if self._has_own_limit:
            return self.max_episode_steps
        seen = max(self.experiment.progress.longest_episode, self.usual_episode_length or 0)
        return step_limit(envs, seen)

    def _usual_length(self, envs: EnvPool) -> int | None:
        """Return how long episodes last in training, if that says anything about these envs."""
        run = self.experiment
        if self._has_own_limit:
            return None
        is_as_trained = run.make_val_env is None and envs is vars(run).get("val_envs")
        if is_as_trained and run.collects:
            return run.progress.longest_episode or run.progress.frames.total()
        return self.usual_episode_length

    def play_levels(self, makers: EnvMaker | Sequence[EnvMaker], levels: range) -> dict[str, float]:
        """Play the episodes with these seeds in each maker's env. A stop gives no metrics."""
        run, by_env, scores = self.experiment, [], dict[str, list[float]]()
        for maker in listed(makers, "make_val_env"):
            if run.ranks.any(run.stopper.stop_requested):
                return {}
            with closing(build_pool(run, maker, "The env", 0, levels=levels)) as envs:
                by_env.append(self.play(envs, run.seed_for("levels"), None, len(levels)))
            if not by_env[-1]:
                return {}
            for name, values in self.episode_scores.items():
                scores[name] = scores.get(name, []) + values
        self.episode_scores, metrics = scores, {}
        for key in {key: None for own in by_env for key in own}:
            values = [own[key] for own in by_env if key in own]
            metrics[key] = sum(values) / (1 if key in _COUNTS else len(values))
        return metrics

    def _keep_scores(self, histories: Histories) -> None:
        mine = [item for history in histories[0] for item in history.data.items()]
        if self.metric is not None:
            logged = (item for history in histories[1] for item in history.data.items())
            mine = [(name, by_metric.get(self.metric, [])) for name, by_metric in logged]
        self.episode_scores = {}
        for name, values in itertools.chain.from_iterable(self.experiment.ranks.gather(mine)):
            self.episode_scores.setdefault(name, []).extend(values)

    def _shares(self, envs: int, episodes: int | None) -> np.ndarray:
        """Return how many of the episodes each of this rank's envs plays."""
        if episodes is None:
            return np.full(envs, _NO_LIMIT)
        ranks = self.experiment.ranks
        places = np.arange(envs) * ranks.count + ranks.rank
        each, remainder = divmod(episodes, envs * ranks.count)
        return each + (places < remainder)
