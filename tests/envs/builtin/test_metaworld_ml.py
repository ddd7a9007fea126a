import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from amago_like.envs import SequenceWrapper
from amago_like.envs.builtin.metaworld_ml import KEpisodeMetaworld, Metaworld
from amago_like.errors import ConfigError

pytestmark = [pytest.mark.extras, pytest.mark.filterwarnings("ignore::UserWarning")]


def goal_of(env):
    return env.unwrapped.robot._target_pos.copy()


def test_passes_the_checker():
    env = Metaworld("reach-v3", "train", 2).unwrapped
    check_env(env)
    assert (env.observation_space.shape, env.action_space.shape) == ((40,), (4,))


def test_reaching_the_hidden_goal_in_one_of_two_attempts():
    env = SequenceWrapper(Metaworld("reach-v3", "train", 2), None)
    observation = env.reset(seed=0)[0]["observation"][0]
    goal, starts = goal_of(env), []
    for step in range(1000):
        assert not observation[36:39].any()
        if observation[-1]:
            starts.append(step)
            np.testing.assert_array_equal(goal_of(env), goal)
        # Success at any step counts, so the hand may wander off again.
        move = np.clip(10 * (goal - observation[:3]), -1, 1) if step < 200 else [0, -1, 0]
        observations, _, terminated, truncated, _ = env.step(np.append(move, 0))
        observation = observations["observation"][0]
        assert terminated[0] == truncated[0] == (step == 999)
    assert starts == [0, 500]
    logged = env.special_history.data["reach-v3"]  # beside the numbers in Meta-World's own info
    ours = {name: values for name, values in logged.items() if name.startswith(("Trial", "Total"))}
    assert ours == {"Trial 0 Success": [1], "Trial 1 Success": [0], "Total Successes": [1]}


def test_actors_share_the_variants_and_the_splits_do_not():
    def goals(split):
        env, found = Metaworld("reach-v3", split, 1), []
        for seed in range(3):
            env.reset(seed=seed)
            found.append(tuple(goal_of(env)))
        return found

    train = goals("train")
    assert train == goals("train") and len(set(train)) == 3
    assert not set(train) & set(goals("test"))


def test_an_old_task_name_is_accepted():
    assert Metaworld("reach-v2", "test", 1).env_name == "reach-v3"


def test_a_benchmark_of_several_families_switches_between_them():
    import metaworld

    benchmark = metaworld.CustomML(["reach-v3", "drawer-close-v3"], [], seed=0)
    env, names = KEpisodeMetaworld(benchmark, "train", 1, max_episode_length=2), set()
    for seed in range(2):
        env.reset(seed=seed)
        names.add(env.task_name)
        assert [env.step(np.zeros(4))[2] for _ in range(2)] == [False, True]
    assert names == {"reach-v3", "drawer-close-v3"}
    with pytest.raises(ConfigError, match="test split"):
        KEpisodeMetaworld(benchmark, "test", 1)
    with pytest.raises(ConfigError, match="allows 500"):
        KEpisodeMetaworld(benchmark, "train", 1, max_episode_length=501)


def test_bad_names_are_refused():
    with pytest.raises(ConfigError, match="Did you mean 'reach-v3'"):
        Metaworld("raech-v3", "train", 1)
    with pytest.raises(ConfigError, match="split"):
        Metaworld("ml45", "validation", 1)
