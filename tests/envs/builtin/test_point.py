import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from amago_like.envs.builtin.point import PointGoal


def mean_return(choose):
    env, total = PointGoal(), 0
    for seed in range(100):
        env.reset(seed=seed)
        total += sum(env.step(choose(env))[1] for _ in range(50))
    return total / 100


def test_random_and_direct_play_earn_what_is_documented():
    rng = np.random.default_rng(0)
    assert mean_return(lambda _: rng.uniform(-1, 1, 2)) == pytest.approx(9, abs=2)
    assert mean_return(lambda env: (env.goal - env.point) / 0.15) == pytest.approx(46, abs=1)


def test_the_picture_shows_both_places():
    env = PointGoal(pixels=True)
    check_env(env, skip_render_check=True)
    env.point, env.goal = np.array([1.0, -1]), np.array([-1.0, 1])
    assert np.argwhere(env.render() == 255).tolist() == [[0, 15, 0], [15, 0, 1]]
