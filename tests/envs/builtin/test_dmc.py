import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from amago_like.envs.builtin.dmc import DeepMindControl
from amago_like.errors import ConfigError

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
