import pytest

from amago_like.envs import AMAGO_ENV_LOG_PREFIX
from amago_like.envs.builtin.recall import SymbolRecall, SymbolRecallAMAGOEnv
from amago_like.errors import ConfigError
from tests.support import stored


@pytest.mark.parametrize(("offset", "accuracy"), [(0, 1), (1, 0)])
def test_only_the_symbol_of_lag_steps_ago_pays(offset, accuracy):
    env = SymbolRecall(lag=3, best_return=1000, length=7)
    shown, rewards = [env.reset(seed=0)[0][0]], []
    for step in range(7):
        observation, reward, over, _, info = env.step((shown[max(0, step - 3)] + offset) % 4)
        shown.append(observation[0])
        rewards.append(reward)
        assert over == (step == 6) and observation[1] == 3
    assert rewards == [0, 0, 0] + [250 * accuracy] * 4
    assert info == {f"{AMAGO_ENV_LOG_PREFIX} Accuracy": accuracy}


def test_a_lag_that_leaves_no_question_is_refused():
    with pytest.raises(ConfigError, match="below its length"):
        SymbolRecall(lag=4, length=4)


def test_a_short_list_of_makers_is_repeated_to_fill_the_pool(experiment):
    makers = [lambda: SymbolRecallAMAGOEnv(1), lambda: SymbolRecallAMAGOEnv(2, 1000)]
    run = experiment(make_train_env=makers)
    run.collect_new_training_data()
    names = [trajectory.env_name for trajectory in stored(run.folder.path)]
    assert names == ["Recall-lag1-x1", "Recall-lag2-x1000"] * 2
