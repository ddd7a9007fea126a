import json

import pytest

from amago_like.engine import CheckpointEvaluation, EvaluationSuite
from amago_like.errors import ConfigError
from tests.probes import Counter, Noise
from tests.support import metric_rows, same_weights


class PaysItsLevel(Noise):
    def reset(self, *, seed=None, options=None):
        self.level = seed
        return super().reset(seed=seed)

    def step(self, action):
        observation, _, over, *rest = super().step(action)
        return observation, over * self.level, over, *rest


class PaysNothing(Noise):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 0, *rest


@pytest.mark.parametrize("envs", [1, 4, 16])
def test_each_level_is_played_once_whatever_the_number_of_envs(experiment, envs):
    run = experiment(parallel_actors=envs)
    run.evaluator.play_levels(PaysItsLevel, range(100, 107))
    assert sorted(run.evaluator.episode_scores["PaysItsLevel"]) == list(range(100, 107))


def test_suites_keep_their_own_intervals_and_leave_the_run_as_it_was(experiment):
    suites = [
        EvaluationSuite("id", [PaysItsLevel, PaysNothing], 1, episodes=3, final_episodes=5),
        EvaluationSuite("ood", PaysItsLevel, 2, episodes=2, first_level=10),
    ]
    run, plain = experiment(callbacks=[*suites, CheckpointEvaluation()]), experiment()
    run.learn()
    plain.learn()
    assert same_weights(run.policy.state_dict(), plain.policy.state_dict())

    def scores(name):
        return [(row["Epoch"], row[name]) for row in metric_rows(run.folder.path, name)]

    assert scores("suite/id/Score") == [(0, 0.5), (1, 0.5), (2, 1)]
    assert scores("suite/ood/Score") == [(0, 10.5), (2, 10.5)]
    for epoch, place in run.folder.states_by_epoch().items():
        saved = json.loads((place / "evaluation.json").read_text())
        assert saved["scores"] == {"id": 1 if epoch == 2 else 0.5, "ood": 10.5}
        assert saved["gradient_steps"] == 4 * (epoch + 1)
        assert "Experiment.max_seq_len = 8" in (place / "settings.gin").read_text()


def test_without_suites_a_checkpoint_is_validated_and_wandb_has_its_score(experiment):
    run = experiment(callbacks=[CheckpointEvaluation()], log_to_wandb=True, epochs=1)
    run.learn()
    saved = json.loads((run.folder.state_of(0) / "evaluation.json").read_text())
    assert run.tracker.wandb_run.summary["checkpoint/val"] == saved["scores"]["val"] is not None


def test_mistakes_are_refused(experiment):
    with pytest.raises(ConfigError, match="same spaces"):
        experiment(callbacks=[EvaluationSuite("a", Counter)])
    with pytest.raises(ConfigError, match="Two evaluation suites are called 'a'"):
        experiment(callbacks=[EvaluationSuite("a"), EvaluationSuite("a")])
    with pytest.raises(ConfigError, match="'Success', which the env does not log"):
        experiment("Evaluator.metric = 'Success'").learn()


def test_the_checkpoint_of_a_run_that_is_out_of_time_is_still_evaluated(experiment):
    run = experiment(callbacks=[CheckpointEvaluation()], max_minutes=1e-9)
    run.learn()
    assert json.loads((run.folder.state_of(0) / "evaluation.json").read_text())["scores"]["val"]
