"""Adds the policy to the pool of past versions now and then, and rates it against them."""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from amago_like.engine.callbacks.base import Callback
from amago_like.engine.checkpoints.weights import read_weights, write_weights
from amago_like.engine.games.lineup import castings_of

if TYPE_CHECKING:
    from amago_like.experiment import Experiment

_LEAST_UPDATES_APART = 128
_GAMES_FOR_EACH_RIVAL = 64
_STEPS_TO_START = 32  # no game begins later than this, so a long one is played once in each env


class SelfPlay(Callback):
    """Keeps the versions of a run that plays itself, and logs each one's `self-play/Rating`.

    That is an Elo rating, from games against two earlier versions. Random play has 0.
    """

    only_observes = True

    def prepare(self, experiment: "Experiment") -> None:
        self._versions = castings_of(experiment.train_envs)[0].versions
        self._has_begun = False

    @contextmanager
    def while_training(self, experiment: "Experiment") -> Iterator[None]:
        if experiment.owns_folder and not self._has_begun:  # a resume may have gone back past some
            updates = experiment.progress.updates
            self._remove([one for one in self._versions.stored() if one > updates])
        self._has_begun = True
        yield

    def __call__(self, experiment: "Experiment") -> None:
        run, versions, updates = experiment, self._versions, experiment.progress.updates
        pool = run.ranks.from_main(versions.as_of(updates))
        if updates - max(pool, default=0) < max(
            _LEAST_UPDATES_APART, updates // (versions.size + 1)
        ):
            return
        with run.progress.clock.evaluating():
            rating = self._rating(run, [pool[-1], pool[len(pool) // 2]] if pool else [None])
        if rating is None:
            return
        if run.owns_folder:
            # Only now, so that a process that collects an epoch behind still finds its pool.
            self._remove([one for one in versions.stored() if one not in pool])
            write_weights(versions.path_of(updates), run.policy, rating=rating)
        run.ranks.barrier()
        run.log({"Rating": rating}, key="self-play")

    def _remove(self, versions: Sequence[int]) -> None:
        for version in versions:
            self._versions.path_of(version).unlink()

    def _rating(self, run: "Experiment", rivals: Sequence[int | None]) -> float | None:
        """Return the rating that the results imply, or None if no game came to its end."""
        ratings = []
        for rival in dict.fromkeys(rivals):
            seed = run.seed_for("rating", run.progress.updates)
            with _matched_against(run, rival), run.evaluator.deciding():
                played = run.evaluator.play(
                    run.val_envs, seed, _STEPS_TO_START, _GAMES_FOR_EACH_RIVAL
                )
            points = _mean_over_envs(played, "Points")
            if points is None:
                return None
            facts = {} if rival is None else read_weights(self._versions.path_of(rival))[1]
            ratings.append(facts.get("rating", 0.0) + rating_lead(points, played["Episodes"]))
        return statistics.fmean(ratings)


@contextmanager
def _matched_against(run: "Experiment", version: int | None) -> Iterator[None]:
    """Have the validation envs play a past version, or at random if it is None.

    Both sides sample their actions, since two greedy policies may repeat one game every time.
    """
    sampled, run.sample_actions_val = run.sample_actions_val, True
    try:
        for casting in castings_of(run.val_envs):
            casting.set_rival(version)
        yield
    finally:
        run.sample_actions_val = sampled
        for casting in castings_of(run.val_envs):
            casting.set_rival(None)


def prepare_self_play(run: "Experiment") -> None:
    """Give a run that plays itself its `SelfPlay`, and say how it is to act when it is scored."""
    games = [casting for casting in castings_of(run.train_envs) if casting.is_self_play]
    if run.sample_actions_val is None and any(one.seats.hide_something for one in games):
        run.sample_actions_val = True  # a rival could exploit a policy that never varies
    if games and run.learns and not any(type(one) is SelfPlay for one in run.callbacks):
        run.callbacks = [*run.callbacks, SelfPlay()]


def outcome_shares(metrics: dict[str, float]) -> dict[str, float]:
    """Return an evaluation's shares of wins, draws and losses, if its games had rivals."""
    names = {"wins": "Win", "draws": "Draw", "losses": "Loss"}
    shares = {name: _mean_over_envs(metrics, outcome) for name, outcome in names.items()}
    return {name: share for name, share in shares.items() if share is not None}


def _mean_over_envs(metrics: dict[str, float], name: str) -> float | None:
    means = [value for key, value in metrics.items() if key.startswith(f"Average {name} in ")]
    return statistics.fmean(means) if means else None


def rating_lead(points: float, games: float) -> float:
    """Return the lead in Elo rating that this share of the points implies.

    One drawn game is added, so that a clean sweep has a finite lead.
    """
    share = (points * games + 0.5) / (games + 1)
    return 400 * math.log10(share / (1 - share))
