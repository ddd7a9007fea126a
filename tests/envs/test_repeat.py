import gymnasium as gym
import pytest
import torch

from amago_like import load_policy
from amago_like.errors import ConfigError
from tests.probes import Counter, Noise
from tests.support import metric_rows, stored


@pytest.mark.parametrize("env_mode", ["sync", "async"])
def test_rewards_are_summed_and_an_episodes_end_cuts_the_repeat(experiment, env_mode):
    run = experiment(make_train_env=lambda: Counter([7]), action_repeat=3, env_mode=env_mode)
    run.collect_new_training_data()
    episode = stored(run.folder.path)[0]
    assert episode.obs["observation"][:, 2].tolist() == [0, 3, 6, 7] and episode.terminated
    assert episode.rews[:, 0].tolist() == [6, 15, 7]
    (row,) = metric_rows(run.folder.path, "train-rollout/Average Length in Counter")
    assert row["train-rollout/Average Length in Counter"] == 7 and row["total_frames"] == 300


def test_a_saved_policy_repeats_by_itself_and_acts_as_in_training(experiment):
    env = lambda: Noise(action_space=gym.spaces.Box(-1, 1, (1,)))  # noqa: E731
    options = {"exploration_wrapper_type": None, "sample_actions": False}
    run = experiment(make_train_env=env, action_repeat=2, **options)
    run.collect_new_training_data()
    run.write_latest_policy()
    episode, policy = max(stored(run.folder.path), key=len), load_policy(run.folder.path)
    rewards, actions = episode.rl2s[:, 0], []
    for time, observation in enumerate(episode.obs["observation"][:-1]):
        actions += [policy.act(observation, rewards[time] / 4)]
        actions += [policy.act(0 * observation, 3 * rewards[time + 1] / 4)]
    assert len(episode) > 2
    expected = torch.tensor(episode.actions.repeat(2, 0)[:, 0])
    torch.testing.assert_close(torch.tensor([action[0] for action in actions]), expected)


def test_batched_envs_are_refused(experiment):
    vector = {"make_train_env": lambda: gym.vector.SyncVectorEnv([Counter] * 2)}
    with pytest.raises(ConfigError, match="action_repeat cannot be used with batched envs"):
        experiment(action_repeat=2, env_mode="already_vectorized", **vector)
