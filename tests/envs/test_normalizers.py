import gymnasium as gym
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from gymnasium.wrappers.utils import RunningMeanStd

from amago_like.envs import AMAGOEnv, KAttempts
from amago_like.envs.makers import build_env
from amago_like.errors import ConfigError
from tests.probes import Counter


def frozen(env):
    env.update_running_mean = False
    return env


class Adapter(Counter):
    def __init__(self, simulator):
        super().__init__()
        self.simulator = simulator


class FixedStatistics(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.obs_rms = RunningMeanStd(shape=(3,))

    def observation(self, observation):
        return observation - self.obs_rms.mean


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: NormalizeObservation(Counter()), "NormalizeObservation"),
        (lambda: KAttempts(wrappers.TimeLimit(NormalizeReward(Counter()), 9)), "NormalizeReward"),
        (lambda: frozen(NormalizeObservation(NormalizeReward(Counter()))), "in NormalizeReward,"),
        (lambda: NormalizeReward(AMAGOEnv(Counter())), "NormalizeReward"),
        (lambda: Adapter(NormalizeReward(Counter())), "NormalizeReward"),
        (lambda: wrappers.vector.NormalizeReward(SyncVectorEnv([Counter] * 2)), "NormalizeReward"),
        (lambda: SyncVectorEnv([lambda: NormalizeReward(Counter())] * 2), "NormalizeReward"),
        (lambda: AsyncVectorEnv([lambda: NormalizeReward(Counter())] * 2), "NormalizeReward"),
    ],
)
def test_running_statistics_are_refused_by_the_wrappers_name(make, name):
    with pytest.raises(ConfigError, match=f"{name}.*Remove"):
        build_env(make)


@pytest.mark.extras
def test_those_of_the_old_package_are_refused():
    old = pytest.importorskip("gym")
    with pytest.raises(ConfigError, match="NormalizeObservation"):
        build_env(lambda: old.wrappers.NormalizeObservation(Counter()))


@pytest.mark.parametrize(
    "make",
    [
        lambda: frozen(NormalizeReward(frozen(NormalizeObservation(Counter())))),
        lambda: FixedStatistics(Counter()),
        lambda: wrappers.TransformReward(Counter(), lambda reward: reward),
        lambda: AsyncVectorEnv([lambda: frozen(NormalizeReward(Counter()))]),
    ],
)
def test_frozen_statistics_and_fixed_scaling_are_accepted(make):
    with build_env(make) as env:
        env.reset(seed=0)
        assert env.step([0])[1] == pytest.approx(1)
