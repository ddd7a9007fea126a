"""OpenGL is chosen once in a process, so each test starts one."""

import pytest

from tests.support import ROOT, stored, summary

CONFIGS = ["dreamer_dmc_pixels_gpu", "dreamer_memory_maze_gpu"]
pytestmark = [pytest.mark.extras, pytest.mark.parametrize("config", CONFIGS)]


def train(launch, config, folder, backend):
    brief = ["epochs = 1", "parallel_actors = 1", "batch_size = 2", "max_seq_len = 4"]
    brief += ["traj_save_len = 4", "train_ratio = 1", "val_timesteps_per_epoch = 0"]
    flags = [f"--config={config}", f"--run-dir={folder}"]
    flags += ["--bind=EpisodeVideos.max_steps = 3", *(f"--bind=Experiment.{b}" for b in brief)]
    return launch(ROOT / "examples/train.py", *flags, MUJOCO_GL=backend)


def test_the_published_config_trains(launch, tmp_path, config):
    train(launch, config, tmp_path / "run", "osmesa").finish()
    assert summary(tmp_path / "run")["gradient_steps"] == 2
    (images,) = stored(tmp_path / "run")[0].obs.values()
    assert images.shape[1:] == (64, 64, 3) and images.std() > 10


def test_without_opengl_it_says_what_to_set(launch, tmp_path, config):
    output = train(launch, config, tmp_path / "run", "disable").finish(status=2)
    assert "set MUJOCO_GL" in output and "Traceback" not in output
