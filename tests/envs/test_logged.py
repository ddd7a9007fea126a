import gymnasium as gym
import pytest
from gymnasium import spaces

from amago_like.envs import AMAGOEnv
from amago_like.envs.builtin.point import PointGoal
from tests.methods.presets import DREAMER
from tests.probes import Counter, Noise
from tests.support import metric_rows, stored


class Logging(Counter):
    metadata = {"hide_log_keys": True, "render_modes": []}
    observation_space = spaces.Dict(
        seen=Counter.observation_space,
        log_step=spaces.Box(0, 99, ()),
        log_success=spaces.MultiBinary(1),
        log_prices=Counter.observation_space,
    )

    def observe(self):
        seen = super().observe()
        return {"seen": seen, "log_step": self.t, "log_success": [self.t > 3], "log_prices": seen}


MAKERS = {
    "sync": lambda: Logging([3, 7]),
    "already_vectorized": lambda: gym.vector.SyncVectorEnv([lambda: Logging([3, 7])] * 2),
}


@pytest.mark.parametrize("env_mode", MAKERS)
def test_log_keys_are_summed_over_episodes_and_hidden_from_the_agent(experiment, env_mode):
    options = {"env_mode": env_mode, "train_timesteps_per_epoch": 20}
    run = experiment(make_train_env=lambda: AMAGOEnv(MAKERS[env_mode](), "A"), **options)
    run.collect_new_training_data()
    (row,) = metric_rows(run.folder.path, "train-rollout/Average step in A")
    assert row["train-rollout/Average step in A"] == (6 + 28) / 2
    assert row["train-rollout/Average success in A"] == 0.5
    assert set(stored(run.folder.path)[0].obs) == {"seen", "log_prices"}


def test_they_can_be_left_as_inputs():
    assert len(AMAGOEnv(Logging(), hide_log_keys=False).observation_space) == 4


def test_only_envs_whose_convention_it_is_hide_them(experiment):
    prices = spaces.Dict(log_price=spaces.Box(-1, 1, (1,)), day=spaces.Box(0, 9, (1,)))
    assert set(AMAGOEnv(PointGoal()).observation_space) == {"state"}
    assert set(AMAGOEnv(Noise(prices), hide_log_keys=True).observation_space) == {"day"}
    run = experiment(*DREAMER, make_train_env=lambda: Noise(prices))
    assert set(run.train_envs.obs) == {"log_price", "day"}
    assert run.policy.world.encoder.spec.vector_width == 2
