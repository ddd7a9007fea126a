import gin
import pytest

from amago_like.errors import ConfigError
from tests.probes import Counter
from tests.support import metric_rows

# An epoch takes 100 steps, and a batch has 6 full windows of 8.
FULL = {"make_train_env": lambda: Counter([10]), "val_interval": None}


def updates_by_epoch(run):
    run.learn()
    return [row["gradient_steps"] for row in metric_rows(run.folder.path, "time/Frames per Second")]


def test_fractions_of_an_update_carry_over(experiment):
    assert updates_by_epoch(experiment(train_ratio=0.36, epochs=5, **FULL)) == [0, 1, 2, 3, 3]


def test_the_ratio_counts_agent_steps_and_real_timesteps(experiment):
    run = experiment(train_ratio=3, action_repeat=2, epochs=8)
    run.learn()
    assert run.outcome["total_frames"] == 1600
    assert run.progress.trained_timesteps == pytest.approx(2400, rel=0.03)


@pytest.mark.parametrize(("ratio", "expected"), [(None, [9, 13, 17]), (0.96, [7, 9, 11])])
def test_pretraining_comes_on_top_and_only_once(experiment, ratio, expected):
    options = {"train_ratio": ratio, "pretrain_updates": 5, "run_name": "r", "resume": True}
    experiment(budget="3 updates", **FULL, **options).learn()
    gin.clear_config()
    assert updates_by_epoch(experiment(**FULL, **options)) == expected


@pytest.mark.filterwarnings("ignore:Settings have changed")
@pytest.mark.parametrize(("before", "updates"), [(None, 8), (1.92, 8), (0.48, 2)])
def test_a_ratio_that_changes_at_a_resume_holds_from_then_on(experiment, before, updates):
    options = {"run_name": "r", "resume": True, **FULL}
    experiment(train_ratio=before, epochs=2, **options).learn()
    gin.clear_config()
    later = updates_by_epoch(experiment(train_ratio=1, epochs=4, **options))[1:]
    assert later == [updates, updates + 2, updates + 4]


def test_ppo_refuses_a_ratio(experiment):
    with pytest.raises(ConfigError, match="PPO takes no train_ratio"):
        experiment(
            "Experiment.agent_type = @PPOAgent", train_ratio=2, exploration_wrapper_type=None
        )


def test_a_ratio_without_collecting_is_refused(experiment):
    with pytest.raises(ConfigError, match="collects nothing"):
        experiment(train_ratio=2, train_timesteps_per_epoch=0)
