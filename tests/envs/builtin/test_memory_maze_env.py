"""OpenGL is chosen once in a process, so the test starts one."""

import pytest

pytestmark = pytest.mark.extras

PLAY = """
import numpy as np
from amago_like.envs.builtin.memory_maze_env import MemoryMaze

env = MemoryMaze()

def play(seed):
    return np.stack([env.reset(seed=seed)[0], *(env.step(2)[0] for _ in range(3))])

first, following, again = play(1), play(None), play(1)
assert np.array_equal(first, again) and not np.array_equal(first, following)
assert env.observation_space.contains(first[0]) and not np.array_equal(first[0], first[-1])
"""


def test_the_seed_decides_the_maze(launch):
    launch("-c", PLAY, MUJOCO_GL="osmesa").finish()
