"""OpenGL is chosen once in a process, so each test starts one."""

import pytest

from tests.support import ROOT, stored, summary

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


def train(launch, folder, backend):
    brief = ["epochs = 1", "parallel_actors = 1", "batch_size = 2", "max_seq_len = 4"]
    brief += ["traj_save_len = 4", "train_ratio = 1", "val_timesteps_per_epoch = 0"]
    flags = ["--config=dreamer_memory_maze_gpu", f"--run-dir={folder}"]
    flags += [f"--bind=Experiment.{line}" for line in brief]
    return launch(ROOT / "examples/train.py", *flags, MUJOCO_GL=backend)


def test_the_seed_decides_the_maze(launch):
    launch("-c", PLAY, MUJOCO_GL="osmesa").finish()


def test_the_published_config_trains(launch, tmp_path):
    train(launch, tmp_path / "run", "osmesa").finish()
    assert summary(tmp_path / "run")["gradient_steps"] == 2
    assert stored(tmp_path / "run")[0].obs["observation"].std() > 10


def test_without_opengl_it_says_what_to_set(launch, tmp_path):
    output = train(launch, tmp_path / "run", "disable").finish(status=2)
    assert "set MUJOCO_GL" in output and "Traceback" not in output
