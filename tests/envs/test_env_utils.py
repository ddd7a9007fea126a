from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from amago_like.envs import EnvCreator
from amago_like.envs.builtin.tmaze import TMazeAltPassive
from amago_like.envs.env_utils import (
    AlreadyVectorizedEnv,
    DummyAsyncVectorEnv,
    extend_box_obs_space_by,
    space_convert,
)
from amago_like.errors import ConfigError


def test_envs_step_together_and_save_their_trajectories(tmp_path):
    creator = EnvCreator(partial(TMazeAltPassive, 1), save_trajs_to=tmp_path)
    envs = DummyAsyncVectorEnv(3 * [creator])
    cues = envs.reset(seed=0)[0]["observation"][:, 1]
    assert envs.step([0, 0, 0])[0]["observation"].tolist() == 3 * [[1, 0]]
    turns = np.where(cues * [1, -1, 1] > 0, 1, 3)
    observations, rewards, terminated, _, _ = envs.step(turns)
    assert rewards.tolist() == [1, 0, 1] and terminated.all()
    assert observations["observation"][:, 0].tolist() == [0, 0, 0]

    envs.call_async("total_frames")
    assert envs.call_wait() == [2, 2, 2]
    envs.call("save_finished_trajs")
    assert len(list(tmp_path.rglob("*.npz"))) == 3
    with pytest.raises(AttributeError, match="no_such_thing"):
        envs.call("no_such_thing")
    with pytest.raises(ConfigError, match="2 actions for 3 envs"):
        envs.step([0, 0])
    envs.close()


def test_a_batched_env_counts_as_its_members():
    envs = AlreadyVectorizedEnv(lambda: gym.make_vec("CartPole-v1", 4, "sync"))
    assert envs.reset(seed=0)[0]["observation"].shape == (envs.num_envs, 4) == (4, 4)
    assert envs.step(np.zeros((4, 1), int))[1].tolist() == [1, 1, 1, 1]
    assert envs.call("total_frames") == [4]
    envs.close()


def test_makers_are_checked():
    with pytest.raises(ConfigError, match="list of functions"):
        DummyAsyncVectorEnv([])
    with pytest.raises(ConfigError, match="same spaces"):
        DummyAsyncVectorEnv([TMazeAltPassive, partial(gym.make, "CartPole-v1")])
    with pytest.raises(ConfigError, match="one env maker, not 2"):
        AlreadyVectorizedEnv(2 * [TMazeAltPassive])


def test_gymnasium_spaces_pass_and_other_things_do_not():
    space = spaces.MultiBinary(3)
    assert space_convert(space) is space
    with pytest.raises(TypeError, match="Box and Discrete"):
        space_convert([0, 1])


@pytest.mark.extras
def test_old_gym_spaces_are_converted():
    import gym as old

    assert space_convert(old.spaces.Box(-1, 2, (3,), np.float64)) == spaces.Box(-1, 2, (3,))
    assert space_convert(old.spaces.Discrete(4, start=1)) == spaces.Discrete(4, start=1)
    with pytest.raises(TypeError):
        space_convert(old.spaces.MultiBinary(2))


def test_a_box_is_extended_at_its_end():
    box = extend_box_obs_space_by(spaces.Box(-2, 3, (1,), np.float64), 2, low=0, high=1)
    assert (box.low.tolist(), box.high.tolist(), box.dtype) == ([-2, 0, 0], [3, 1, 1], np.float64)
    unbounded = extend_box_obs_space_by(spaces.Box(0, 9, (1,), np.uint8), 1)
    assert (unbounded.high.tolist(), unbounded.dtype) == ([9, np.inf], np.float32)
    with pytest.raises(ConfigError, match="one axis"):
        extend_box_obs_space_by(spaces.Box(0, 1, (2, 2)), 1)
