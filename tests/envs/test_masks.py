import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from amago_like import ExplorationWrapper, load_policy
from amago_like.envs import AMAGOEnv, KAttempts
from amago_like.errors import ConfigError
from amago_like.spaces import action_codec
from tests.probes import Noise
from tests.support import stored

TAXI = next(name for name in gym.registry if name.startswith("Taxi-"))


class Reckless(ExplorationWrapper):
    def add_exploration_noise(self, action, local_step):
        return self.rng.integers(6, size=action.shape)


@pytest.mark.parametrize(
    "options", [{}, {"env_mode": "async"}, {"exploration_wrapper_type": Reckless}]
)
def test_taxis_own_masks_hold_under_any_exploration(experiment, options):
    run = experiment(
        make_train_env=TAXI,
        train_timesteps_per_epoch=200,
        val_interval=None,
        **options,
    )
    run.collect_new_training_data()
    for trajectory in stored(run.folder.path):
        legal = trajectory.obs["action_mask"][:-1]
        assert not legal.all() and (legal >= trajectory.actions).all()


def test_an_illegal_action_becomes_a_uniform_legal_one_and_a_legal_one_stays():
    codec, rng = action_codec(spaces.MultiDiscrete([3, 2])), np.random.default_rng(0)
    actions = codec.make_legal(
        np.tile([0, 1], (10_000, 1)), np.tile([0, 1, 1, 1, 1], (10_000, 1)), rng
    )
    assert (actions[:, 1] == 1).all()
    assert np.bincount(actions[:, 0]) / 10_000 == pytest.approx([0, 0.5, 0.5], abs=0.015)


def test_masks_that_cannot_work_are_refused():
    with pytest.raises(ConfigError, match="need discrete actions"):
        AMAGOEnv(gym.make("Pendulum-v1"), mask_key="legal")
    with pytest.raises(ConfigError, match="neither observation nor info"):
        AMAGOEnv(Noise(), mask_key="legal").reset()
    with pytest.raises(ConfigError, match=r"needs \(3,\)"):
        AMAGOEnv(Noise(spaces.Dict(action_mask=spaces.MultiBinary(4))))


def test_masks_in_info_pass_through_attempts_and_reach_a_saved_policy(experiment):
    def make():
        return KAttempts(gym.make(TAXI, max_episode_steps=3), k_episodes=2)

    run = experiment(make_train_env=make, epochs=1)
    run.learn()
    taxi = gym.make(TAXI).unwrapped
    for trajectory in stored(run.folder.path):
        expected = [taxi.action_mask(state) for state in trajectory.obs["observation"]]
        assert (trajectory.obs["action_mask"] == expected).all()
    policy, observation = load_policy(run.folder.path), make().reset()[0]
    assert [policy.act(observation, action_mask=mask) for mask in np.eye(6)] == list(range(6))
