import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from amago_like.envs import SequenceWrapper
from amago_like.envs.builtin.half_cheetah_v4_vel import HalfCheetahV4_MetaVelocity
from amago_like.errors import ConfigError

pytestmark = pytest.mark.extras


class AlwaysTwo(HalfCheetahV4_MetaVelocity):
    def sample_target_velocity(self):
        return 2.0


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_passes_the_checker():
    env = HalfCheetahV4_MetaVelocity()
    check_env(env)
    assert (env.observation_space.shape, env.action_space.shape) == ((17,), (6,))


def test_the_seed_decides_the_target():
    env, targets = HalfCheetahV4_MetaVelocity(task_min_velocity=1, task_max_velocity=2), []
    for seed in (0, 1, 0):
        env.reset(seed=seed)
        targets.append(env.unwrapped.target_velocity)
    assert targets[0] == targets[2] != targets[1]
    assert 1 <= min(targets) <= max(targets) <= 2


def test_the_reward_by_hand():
    env = AlwaysTwo(velocity_reward_weight=3)
    env.reset(seed=0)
    before = env.cheetah.data.qpos[0]
    reward = env.step(np.full(6, 0.5, np.float32))[1]
    speed = (env.cheetah.data.qpos[0] - before) / 0.05
    assert reward == pytest.approx(-3 * abs(speed - 2) - 0.05 * 6 * 0.25)


def test_standing_still_loses_the_target_speed_for_1000_steps():
    env = SequenceWrapper(AlwaysTwo(), None)
    env.reset(seed=0)
    flags = [tuple(flag[0] for flag in env.step(np.zeros(6))[2:4]) for _ in range(1000)]
    assert flags == 999 * [(False, False)] + [(False, True)]
    assert env.return_history.data["AlwaysTwo"] == pytest.approx([-2000], abs=10)
    logged = env.special_history.data["AlwaysTwo"]
    assert logged["Target Velocity Error at Final 50 Timesteps"] == pytest.approx([2], abs=0.01)
    assert logged["Avg. Last 50 Timestep Velocity"] == pytest.approx([0], abs=0.01)
    assert logged["Max Velocity"] > logged["Mean Velocity"]


def test_an_empty_range_of_targets_is_refused():
    with pytest.raises(ConfigError, match="task_min_velocity"):
        HalfCheetahV4_MetaVelocity(task_min_velocity=4)
