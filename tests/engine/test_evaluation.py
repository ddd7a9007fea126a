import math

import gymnasium as gym
import pytest
import torch

from amago_like import Experiment
from amago_like.envs.vector.histories import OVERALL_RETURN
from amago_like.errors import AmagoWarning
from amago_like.loading import read_trajectories
from tests.probes import Counter, Recall
from tests.support import metric_rows, summary


class LongEpisodesWin(Counter):
    """A fair coin decides: fail after 2 steps, or succeed after 60."""

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.lengths = (self.np_random.choice([2, 60]),)
        return super().reset()

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(self.t == 60), *rest


@pytest.mark.parametrize("limits", [{"timesteps": 10}, {"timesteps": 10**6, "episodes": 300}])
def test_short_episodes_are_not_favoured(experiment, limits):
    run = experiment(make_train_env=LongEpisodesWin, parallel_actors=200, val_interval=None)
    metrics = run.evaluate_test(LongEpisodesWin, **limits)
    assert metrics[OVERALL_RETURN] == pytest.approx(0.5, abs=0.07)
    assert metrics["Episodes"] == limits.get("episodes", metrics["Episodes"])


def test_exactly_the_episodes_that_start_in_time_are_scored_and_saved(experiment, tmp_path):
    run = experiment(make_train_env=Counter, parallel_actors=2, save_trajs_as="npz")
    # Episodes of 3, 5 and 8 steps start at steps 0, 3 and 8.
    for timesteps, returns in [(3, [6]), (4, [6, 15]), (8, [6, 15]), (9, [6, 15, 36])]:
        metrics = run.evaluate_test(Counter, timesteps, save_trajs_to=tmp_path / str(timesteps))
        assert metrics[OVERALL_RETURN] == sum(returns) / len(returns)
        saved = read_trajectories(tmp_path / str(timesteps))
        assert sorted(trajectory.rews.sum() for trajectory in saved) == sorted(2 * returns)
    assert metrics["Bottom Quintile Total Return in Counter"] == 6


def test_episodes_that_never_end_give_a_warning_and_a_number(experiment):
    run = experiment("Evaluator.max_episode_steps = 20", make_train_env=lambda: Counter((10**9,)))
    with pytest.warns(AmagoWarning, match="had not ended after 20 steps"):
        run.learn()
    assert summary(run.folder.path)["score"] == sum(range(21))
    rows = metric_rows(run.folder.path)
    assert all(math.isfinite(value) for row in rows for value in row.values())


def test_a_lucky_validation_does_not_end_the_run(experiment):
    run = experiment(
        "Evaluator.final_episodes = 100",
        make_train_env=Recall,
        parallel_actors=1,
        learning_rate=0,
        epochs=8,
        val_interval=1,
        target_score=0.9,
    )
    run.learn()
    assert any(
        row[f"val/{OVERALL_RETURN}"] == 1 for row in metric_rows(run.folder.path, "val/Episodes")
    )
    assert run.outcome["stopped_by"] == "epochs" and run.outcome["score"] < 0.9


def score_by_epoch(run):
    return [0, 9, 50][run.epoch]


@pytest.mark.filterwarnings("error::amago_like.errors.AmagoWarning")
@pytest.mark.parametrize(
    "override",
    [
        lambda run: {"Score": score_by_epoch(run)},
        lambda run: {OVERALL_RETURN: torch.tensor(score_by_epoch(run))},
        lambda run: run.log({OVERALL_RETURN: score_by_epoch(run)}, key="val"),
    ],
)
def test_an_own_validation_decides_the_target_and_the_best_checkpoint(experiment, override):
    cls = type("Own", (Experiment,), {"evaluate_val": override})
    run = experiment("Evaluator.final_episodes = 0", cls=cls, val_interval=1, target_score=5)
    run.learn()
    assert (run.outcome["stopped_by"], run.epoch) == ("target_score", 1)
    assert run.progress.best_score == 9 and run.folder.best.exists()


def test_a_validation_that_gives_no_score_is_pointed_out_and_loses_nothing(experiment):
    class Silent(Experiment):
        def evaluate_val(self):
            self.log({"Something Else": 1}, key="val")

    run = experiment(cls=Silent, make_train_env=lambda: Counter((3,)), target_score=6)
    with pytest.warns(AmagoWarning, match="evaluate_val gave no score"):
        run.learn()
    assert run.outcome["stopped_by"] == "target_score" and run.folder.best.exists()


@pytest.mark.filterwarnings("error::amago_like.errors.AmagoWarning")
def test_an_override_that_calls_its_parent_validates_once(experiment):
    class Polite(Experiment):
        def evaluate_val(self):
            super().evaluate_val()

    run, plain = experiment(cls=Polite), experiment()
    run.learn()
    plain.learn()
    assert run.val_envs.steps == plain.val_envs.steps
    assert run.progress.best_score == plain.progress.best_score


@pytest.mark.filterwarnings("error::amago_like.errors.AmagoWarning")
def test_an_override_of_log_causes_no_second_validation(experiment):
    class Elsewhere(Experiment):
        def log(self, metrics_dict, key):
            pass

    run, plain = experiment(cls=Elsewhere), experiment()
    run.learn()
    plain.learn()
    assert run.val_envs.steps == plain.val_envs.steps


@pytest.mark.parametrize("episode_return", [1, 6])
def test_an_own_score_is_never_compared_with_the_return(experiment, episode_return):
    scores = iter([3, 0, 3, 3])  # the first is not confirmed
    cls = type("Own", (Experiment,), {"evaluate_val": lambda run: {"Score": next(scores)}})
    lengths = (1,) if episode_return == 1 else (3,)
    run = experiment(
        cls=cls, make_train_env=lambda: Counter(lengths), val_interval=1, target_score=2
    )
    run.learn()
    assert (run.outcome["stopped_by"], run.epoch) == ("target_score", 1)
    assert (run.progress.best_score, run.outcome["score"]) == (3, episode_return)


def test_an_override_that_calls_its_parent_goes_by_the_parents_score(experiment):
    class Adds(Experiment):
        def evaluate_val(self):
            super().evaluate_val()
            return {"Score": 1000}

    (run := experiment(cls=Adds, make_train_env=lambda: Counter((3,)))).learn()
    assert run.progress.best_score == 6
