import math

import gymnasium as gym
import pytest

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
