import threading

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium.utils.env_checker import data_equivalence

from amago_like import train
from amago_like.envs import SequenceWrapper
from amago_like.envs.builtin import procgen_envs
from amago_like.envs.builtin.procgen_envs import ALL_PROCGEN_GAMES, TwoAttemptMTProcgen
from amago_like.envs.makers import make_by_id
from amago_like.errors import ConfigError
from tests.support import TINY, stored

pytestmark = [pytest.mark.extras, pytest.mark.filterwarnings("ignore:.*precision lowered")]


def test_a_task_has_gymnasiums_dynamics_and_its_seed_decides():
    ours, theirs = make_by_id("envpool:CartPole-v1"), gym.make("CartPole-v1").unwrapped
    first, _ = ours.reset(seed=3)
    theirs.reset()
    theirs.state, over = first.astype(float), False
    while not over:
        observation, reward, over, truncated, _ = ours.step(1)
        expected = theirs.step(1)
        np.testing.assert_allclose(observation, expected[0], atol=1e-4)
        assert (reward, over, truncated) == expected[1:4]
    assert not data_equivalence(ours.reset()[0], first)
    assert data_equivalence(ours.reset(seed=3)[0], first)


@pytest.mark.parametrize(
    ("kwargs", "settings"),
    [({}, {}), ({"num_envs": 4}, {"env_mode": "already_vectorized"})],
    ids=["one by one", "batched"],
)
def test_stored_episodes_have_no_reset_step_and_end_at_the_limit(tmp_path, kwargs, settings):
    options = {"env_kwargs": kwargs | {"max_episode_steps": 7}, "settings": settings}
    run = train("envpool:Pendulum-v1", config=["popgym", TINY], run_dir=tmp_path / "r", **options)
    episodes = [one for one in stored(run.path) if one.truncated]
    assert len(episodes) > 20 and {len(one) for one in episodes} == {7}
    for one in episodes:
        cos, sin, speed = one.obs["observation"][:-1].T
        cost = np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * (2 * one.actions[:, 0]) ** 2
        np.testing.assert_allclose(one.rews[:, 0], -cost, atol=1e-3)
    assert run.evaluate(4)["score"] < 0


@pytest.mark.parametrize(
    ("task", "kwargs", "said"),
    [
        ("Pong-v4", {}, "Did you mean 'Pong-v5'"),
        ("CartPole-v1", {"gravty": 1}, "refuses.*gravty"),
        ("CartPole-v1", {"seed": 1}, "set by the run"),
        ("TicTacToe-v1", {}, "several players"),
    ],
)
def test_what_cannot_train_is_refused_by_name(task, kwargs, said):
    with pytest.raises(ConfigError, match=said):
        make_by_id(f"envpool:{task}", **kwargs)


def test_a_level_is_played_twice_with_a_mark_on_the_second_attempt():
    env = TwoAttemptMTProcgen(["maze"], "easy", {"maze": 0.5}, seed_range=(11, 11))
    first, _ = env.reset(seed=0)
    assert first.shape == (64, 64, 3) and first[1:5, 1:5].any() and env.current_level == 11
    plan, attempts = np.random.default_rng(0).choice([1, 3, 5, 7], 500), []
    for _ in range(2):
        attempts.append([])
        for action in plan:
            attempts[-1].append(env.step(action))
            if env.attempt == len(attempts):
                break
        assert attempts[-1][-1][1:4] == (5.0, *[len(attempts) == 2] * 2)
        if len(attempts) == 1:
            again, *outcome, _ = env.step(0)
    assert outcome == [0, False, False] and not again[1:5, 1:5].any()
    assert (again[5:] == first[5:]).all()
    for one, other in zip(*attempts, strict=True):
        assert (one[0][5:] == other[0][5:]).all() and not other[0][1:5, 1:5].any()


def test_every_game_runs_under_its_name_and_leaves_no_thread():
    assert procgen_envs.TwoShotMTProcgen is TwoAttemptMTProcgen and len(ALL_PROCGEN_GAMES) == 16
    games = TwoAttemptMTProcgen(ALL_PROCGEN_GAMES, "memory-hard")
    env, names = SequenceWrapper(procgen_envs.ProcgenAMAGO(games), None), set()
    env.reset(seed=0)
    threads = psutil.Process().num_threads() - threading.active_count()
    while len(names) < 16:
        env.reset()
        env.step([0])
        assert env.env_name == games.current_game and 0 <= games.current_level <= 2000
        names.add(env.env_name)
    assert psutil.Process().num_threads() - threading.active_count() <= threads
    with pytest.raises(ConfigError, match="Did you mean 'coinrun'"):
        TwoAttemptMTProcgen(["coinrn"], "easy")
