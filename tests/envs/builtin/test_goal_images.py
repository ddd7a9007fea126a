import numpy as np
import pytest

from amago_like.envs.builtin.pusht import PokingOracle, PushT
from amago_like.envs.builtin.two_rooms import TwoRooms


def crosses(env):
    return (env.position[0] < 0.5) != (env.goal[0] < 0.5)


def test_every_second_goal_is_in_the_other_room():
    env = TwoRooms()
    for seed in range(20):
        observation, _ = env.reset(seed=seed)
        assert crosses(env) == seed % 2 and np.linalg.norm(env.position - env.goal) >= 0.3
        assert np.array_equal(observation["goal"], env.picture_of(env.goal))
        env.reset()
        assert crosses(env) != seed % 2


@pytest.mark.parametrize(("height", "passes"), [(0.35, True), (0.8, False)])
def test_the_wall_is_passed_only_at_its_door(height, passes):
    env = TwoRooms(max_steps=8)
    env.reset(seed=1)
    env.position, env.goal = np.array([0.2, height]), np.array([0.84, height])
    *_, (_, reward, terminated, truncated, info) = (env.step([5, 0]) for _ in range(8))
    assert (reward, terminated, truncated) == (passes, passes, not passes)
    assert info == {"AMAGO_LOG_METRIC Success": passes, "AMAGO_LOG_METRIC Other Room": passes}


@pytest.mark.extras
def test_a_pusht_goal_is_reached_by_the_actions_that_made_it(monkeypatch):
    taken, act = [], PokingOracle.act
    monkeypatch.setattr(PokingOracle, "act", lambda *args: taken.append(act(*args)) or taken[-1])
    with PushT() as env:
        for seed in range(3):
            observation, _ = env.reset(seed=seed)
            assert observation in env.observation_space
            assert not np.array_equal(observation["image"], observation["goal"])
            steps = [env.step(action) for action in taken[-env.goal_steps :]]
            assert steps[-1][2] and np.array_equal(steps[-1][0]["image"], observation["goal"])


@pytest.mark.extras
def test_pusht_shows_the_very_pixels_of_the_original():
    with PushT(side=40) as env:
        for observation, *_ in env.reset(seed=0), env.step([1, -1]):
            assert observation["image"].flags.c_contiguous
        original = env._world._get_img(env._world._draw(), 40, 40)
        assert np.array_equal(observation["image"], original)
