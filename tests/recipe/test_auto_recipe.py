"""The recipe `auto` trains from an env alone, and its runs can be repeated and resumed."""

import gin
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import amago_like
from amago_like.agent import Agent
from amago_like.cli import main
from amago_like.errors import ConfigError
from amago_like.runs.launch import TrainRequest, configure, launch
from amago_like.settings import gin_state
from tests.probes import Noise
from tests.support import ACTION_SPACES, same_weights, summary

HERE = __name__


class Echo(gym.Env):
    """Pays for repeating the sign from `lag` steps ago, for 20 steps."""

    observation_space = action_space = spaces.Discrete(2)
    lag = 2

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.signs, self.t = self.np_random.integers(2, size=21), 0
        return self.signs[0], {}

    def step(self, action):
        self.t += 1
        reward = float(action == self.signs[max(0, self.t - 1 - self.lag)]) / 20
        return self.signs[self.t], reward, False, self.t == 20, {}


class Sight(gym.Env):
    """One step: say which of two things is shown, in an image or in words."""

    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return self.show(), {}

    def step(self, action):
        return self.show(), float(action == self.side), True, False, {}


class Picture(Sight):
    observation_space = spaces.Box(0, 255, (16, 16, 3), np.uint8)

    def show(self):
        image = self.np_random.integers(40, size=(16, 16, 3), dtype=np.uint8)
        image[4:8, 8 * self.side : 8 * self.side + 8] = 255
        return image


class Words(Sight):
    observation_space = spaces.Text(20, charset="abcdefghijklmnopqrstuvwxyz ")

    def show(self):
        return ["go left", "please go right"][self.side]


def mixed_actions():
    return Noise(action_space=ACTION_SPACES["dict"])


def bound(key):
    return gin_state.resolve(gin.query_parameter(key))


def configured(env, *bind, **flags):
    configure(TrainRequest(env=env if "-" in env else f"{HERE}:{env}", bind=bind, **flags))


def brief(env, run_dir, *bind, **flags):
    quick = ["Experiment.epochs = 5", "Experiment.train_batches_per_epoch = 2"]
    quick += ["Evaluator.final_episodes = 2", "Experiment.val_interval = None"]
    launch(TrainRequest(env=env, run_dir=run_dir, bind=[*quick, *bind], **{"seed": 0} | flags))


@pytest.mark.parametrize("config", [[], ["popgym"]])
def test_a_runs_settings_repeat_it(config, tmp_path):
    first, again = tmp_path / "first", tmp_path / "again"
    brief("CartPole-v1", first, config=config)
    record = str(first / "ckpts/settings.gin")
    assert main(["train", "--config", record, "--run-dir", str(again)]) == 0
    weights = [next((run / "ckpts/policy_weights").glob("*.pt")) for run in (first, again)]
    assert same_weights(*(torch.load(path) for path in weights))


def test_first_weights_bring_their_agent(tmp_path):
    brief("CartPole-v1", tmp_path / "first", config=["popgym"])
    brief("CartPole-v1", tmp_path / "tuned", init_from=tmp_path / "first")
    assert bound("Experiment.agent_type") is Agent


def test_each_task_of_a_list_gets_as_many_envs(tmp_path):
    brief([f"{HERE}:Echo"] * 7, tmp_path, "Experiment.epochs = 1")
    assert bound("Experiment.parallel_actors") % 7 == 0 < summary(tmp_path)["total_frames"]


def test_a_run_of_popgym_resumes_without_naming_it(tmp_path):
    brief(f"{HERE}:Echo", tmp_path, config=["popgym"])
    (tmp_path / "ckpts/settings.json").unlink()  # settings.gin is the only record that is read
    with pytest.warns(UserWarning, match=r"checkpoint:\n  Experiment.epochs: 5 -> 6$"):
        brief(f"{HERE}:Echo", tmp_path, "Experiment.epochs = 6", resume=True)
    assert summary(tmp_path)["epochs"] == 6


def test_an_unlimited_count_of_epochs_is_the_same_after_a_resume(tmp_path, capsys):
    def start(updates, **options):
        settings = {"budget": f"{updates} updates", "train_batches_per_epoch": 1}
        settings |= {"Evaluator.final_episodes": 1, "val_interval": None}
        amago_like.train(f"{HERE}:Echo", settings=settings, run_dir=tmp_path, **options)

    start(1, config="popgym")
    (tmp_path / "ckpts/settings.json").unlink()  # settings.gin is the only record that is read
    start(2, resume=True)
    changes = [line for line in capsys.readouterr().err.splitlines() if " -> " in line]
    assert changes == ["  Experiment.budget: '1 updates' -> '2 updates'"]


def test_seeds_that_had_not_begun_follow_those_that_had(tmp_path):
    brief(f"{HERE}:Echo", tmp_path / "seed-0", config=["popgym"])
    configured("Echo", run_dir=tmp_path / "seed-1", resume=True)
    assert gin_state.source_of("Agent.tau") == "recipe popgym"


def test_a_run_without_collecting_resumes_and_can_be_tuned_online(tmp_path):
    brief("Pendulum-v1", tmp_path / "logs", "Experiment.epochs = 7")
    offline = [
        "Experiment.train_timesteps_per_epoch = 0",
        "Experiment.dataset = @DiskTrajDataset()",
    ]
    offline += [f"DiskTrajDataset.dset_root = '{tmp_path}'", "DiskTrajDataset.dset_name = 'logs'"]
    brief("Pendulum-v1", tmp_path / "run", *offline)
    brief("Pendulum-v1", tmp_path / "run", *offline, "Experiment.epochs = 6", resume=True)
    assert (summary(tmp_path / "run")["gradient_steps"], bound("Agent.keep_to_logs")) == (12, 2)
    configured("Pendulum-v1", init_from=tmp_path / "run")
    assert gin_state.source_of("Experiment.held_out_share") is None


def test_a_misspelt_setting_of_the_agent_is_named():
    with pytest.raises(ConfigError, match="Did you mean"):
        configured("Echo", "AutoAgent.td_lamda = 0")


def test_actions_of_mixed_kinds_train(tmp_path):
    brief(f"{HERE}:mixed_actions", tmp_path)
    assert summary(tmp_path)["gradient_steps"] == 10


@pytest.mark.probe
@pytest.mark.parametrize(
    ("env", "control"),
    [("Echo", False), ("Echo", True), ("Picture", False), ("Words", False)],
)
def test_the_env_alone_is_enough_to_learn(env, control, tmp_path, probe_seed):
    bind = ["Experiment.val_interval = None"]
    bind += [f"Experiment.budget = '{100 if env == 'Echo' else 32} updates'"]
    bind += ["Experiment.traj_encoder_type = @IdentityTrajEncoder"] * control
    launch(TrainRequest(env=f"{HERE}:{env}", run_dir=tmp_path, seed=probe_seed, bind=bind))
    assert summary(tmp_path)["score"] < 0.7 if control else summary(tmp_path)["score"] > 0.9
