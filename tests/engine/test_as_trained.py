"""A stored policy sees its env as it did in training."""

import json

import gin
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import NormalizeReward

from amago_like import export_policy, load_policy
from amago_like.errors import ConfigError
from amago_like.runs.evaluation import evaluate_policy
from tests.methods.presets import DREAMER
from tests.probes import Counter


class Market(Counter):
    observation_space = spaces.Dict(
        day=Counter.observation_space,
        log_price=spaces.Box(0, 9, (1,)),
        log_volumes=Counter.observation_space,
    )

    def __init__(self):
        super().__init__(lengths=(3,))

    def observe(self):
        return {"day": super().observe(), "log_price": np.ones(1), "log_volumes": np.ones(3)}

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"action_mask": [1, 1, 0]}


def normalized_market():
    return NormalizeReward(Market())


@pytest.mark.filterwarnings("ignore:The env is wrapped in NormalizeReward")
@pytest.mark.parametrize("method", [(), DREAMER], ids=["agent", "dreamer"])
def test_a_run_with_the_earlier_defaults_goes_on_under_them(experiment, tmp_path, method):
    earlier = ["AMAGOEnv.find_masks = False", "AMAGOEnv.hide_log_keys = True"]
    earlier += ["AMAGOEnv.allow_running_normalizers = True"]
    earlier += ["WorldModel.input_keys = '(?!log_).*'"] if method else []
    options = {"make_train_env": normalized_market, "run_name": "old", "val_interval": None}
    run = experiment(*method, *earlier, epochs=1, train_timesteps_per_epoch=8, **options)
    run.learn()
    record = json.loads(run.folder.blueprint.read_text())
    del record["allow_running_normalizers"]
    run.folder.blueprint.write_text(json.dumps(record))
    for epochs in (2, 3):
        gin.clear_config()
        run = experiment(
            *method, resume=True, epochs=epochs, train_timesteps_per_epoch=8, **options
        )
        assert run.resumed and set(run.train_envs.obs) == {"day", "log_volumes"}
        run.learn()
    assert {"action_mask", "log_price"} < set(experiment(make_train_env=Market).train_envs.obs)
    export_policy(run.folder.path, tmp_path / "export")
    assert evaluate_policy(tmp_path / "export", env=normalized_market, episodes=1)["score"] > 0
    policy, (observation, _) = load_policy(run.folder.path), Market().reset()
    assert [policy.act(observation, action_mask=mask) for mask in np.eye(3)] == [0, 1, 2]


def test_a_new_run_keeps_todays_defaults(experiment):
    run = experiment(make_train_env=Market, epochs=1)
    run.learn()
    assert evaluate_policy(run.folder.path, env=Market, episodes=1)["score"] == 6
    with pytest.raises(ConfigError, match="NormalizeReward"):
        evaluate_policy(run.folder.path, env=normalized_market, episodes=1)
