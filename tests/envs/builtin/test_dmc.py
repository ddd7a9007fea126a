import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from amago_like.envs.builtin.dmc import DeepMindControl
from amago_like.errors import ConfigError
from tests.support import ROOT, stored, summary

pytestmark = pytest.mark.extras


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("task", ["cartpole-balance", "walker-walk", "ball_in_cup-catch"])
def test_a_task_is_seeded_and_ends_by_its_time_limit(task):
    env = DeepMindControl(task)
    check_env(env, skip_render_check=True, skip_close_check=True)
    env.reset(seed=0)
    flags = [env.step(np.zeros(env.action_space.shape))[2:4] for _ in range(1000)]
    assert flags == [(False, False)] * 999 + [(False, True)]


def test_a_misspelt_task_gets_a_suggestion():
    with pytest.raises(ConfigError, match="Did you mean 'walker-walk'"):
        DeepMindControl("walker_walk")


def train_from_pixels(launch, folder, backend):
    brief = ["epochs = 1", "parallel_actors = 1", "batch_size = 2", "max_seq_len = 4"]
    brief += ["traj_save_len = 4", "train_ratio = 1", "val_timesteps_per_epoch = 0"]
    flags = ["--config=dreamer_dmc_pixels_gpu", f"--run-dir={folder}"]
    flags += ["--bind=EpisodeVideos.max_steps = 3", *(f"--bind=Experiment.{b}" for b in brief)]
    return launch(ROOT / "examples/train.py", *flags, MUJOCO_GL=backend)


def test_the_published_pixel_config_trains(launch, tmp_path):
    train_from_pixels(launch, tmp_path / "run", "osmesa").finish()
    assert summary(tmp_path / "run")["gradient_steps"] == 2
    images = stored(tmp_path / "run")[0].obs["image"]
    assert images.shape[1:] == (64, 64, 3) and images.std() > 10


def test_pixels_without_opengl_say_what_to_set(launch, tmp_path):
    output = train_from_pixels(launch, tmp_path / "run", "disable").finish(status=2)
    assert "set MUJOCO_GL" in output and "Traceback" not in output
