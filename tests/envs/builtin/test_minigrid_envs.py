import pytest

from amago_like.envs import AMAGO_ENV_LOG_PREFIX
from amago_like.envs.builtin.minigrid_envs import MiniGrid

pytestmark = pytest.mark.extras
RIGHT, FORWARD = 1, 2


@pytest.mark.parametrize(
    ("actions", "success"),
    [([FORWARD, FORWARD, RIGHT, FORWARD, FORWARD], True), ([RIGHT] * 100, False)],
)
def test_success_is_logged_once_at_the_end(actions, success):
    env = MiniGrid("MiniGrid-Empty-5x5-v0")
    env.reset(seed=0)
    logged = [env.step(action)[4].get(f"{AMAGO_ENV_LOG_PREFIX} Success") for action in actions]
    assert logged == [None] * (len(actions) - 1) + [success]
