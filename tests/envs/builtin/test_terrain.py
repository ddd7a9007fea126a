"""The built-in maze, MiniHack, and the oracle for both."""

from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from amago_like.envs.builtin.fog_maze import ExploringOracle, FogMaze
from amago_like.envs.builtin.minihack_envs import MiniHack
from amago_like.envs.builtin.terrain import KICK, SEARCH, Terrain

NORTH, EAST, SOUTH, WEST = range(4)
SYMBOLS = "?>.x-#+L"


def advice(*rows, actions=11, visits=1, aiming=0):
    """What the oracle does at the @, which is in a corridor."""
    cells = np.array([list(row) for row in rows])
    terrain = np.vectorize(lambda c: SYMBOLS.index(c.replace("@", "#")))(cells).astype(np.uint8)
    seen = {"map": terrain, "position": np.argwhere(cells == "@")[0], "aiming": aiming}
    oracle = ExploringOracle(SimpleNamespace(action_space=spaces.Discrete(actions)))
    return oracle.act(seen | {"visits": (cells == "@") * visits})


def test_the_oracles_rules_in_order():
    assert advice("?.@...>") == EAST
    assert advice("?.@..x>") == WEST
    assert advice("?...@+?") == EAST
    assert advice("?...@L?") == KICK and advice("?...@L?", aiming=1) == EAST
    assert advice("?..@x") == SEARCH
    assert advice("?..@x", visits=15) == advice("?..@x", actions=4) == WEST
    assert advice("x@.-?", visits=15) == EAST
    assert advice("x@.-?", actions=4) is None


def wins(env, policy, levels):
    won = 0
    for level in range(levels):
        (observation, _), over = env.reset(seed=level), False
        while not over and (action := policy(observation)) is not None:
            observation, reward, terminated, truncated, _ = env.step(action)
            assert observation in env.observation_space
            won, over = won + (terminated and reward > 0), terminated or truncated
    return won


def test_the_oracle_solves_every_maze_and_chance_does_not():
    env = FogMaze()
    env.action_space.seed(0)
    assert wins(env, ExploringOracle(env).act, 30) == 30
    assert wins(env, lambda _: env.action_space.sample(), 30) < 10
    assert (env.reset(seed=0)[0]["map"] != Terrain.UNSEEN).sum() == 9


@pytest.mark.extras
@pytest.mark.parametrize(
    "task", ["Room-Random-15x15", "Corridor-R2", "MazeWalk-9x9", "Room-Dark-15x15", "Corridor-R5"]
)
def test_minihack_levels_follow_the_seed_and_the_oracle_wins_them(task):
    with MiniHack(f"MiniHack-{task}-v0") as env:
        first, _ = env.reset(seed=1)
        assert wins(env, ExploringOracle(env).act, 20) >= 18
        assert data_equivalence(first, env.reset(seed=1)[0])
        assert not data_equivalence(first, env.reset(seed=2)[0])


@pytest.mark.extras
@pytest.mark.parametrize(("max_steps", "length"), [(7, 7), (500, 100)])
def test_running_out_of_time_in_minihack_is_a_truncation(max_steps, length):
    with MiniHack("MiniHack-Room-Random-5x5-v0", max_steps) as env:
        env.reset(seed=0)
        *earlier, (observation, _, terminated, truncated, info) = (
            env.step(SEARCH) for _ in range(length)
        )
    assert truncated and not terminated and not any(step[3] for step in earlier)
    assert not info["AMAGO_LOG_METRIC Success"] and (observation["map"] == Terrain.GOAL).sum() == 1
