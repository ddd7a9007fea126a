"""What the probe makes of small envs whose needs are known, and which recipe a command gets."""

import json
import time

import gin
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import amago_like
from amago_like import Experiment
from amago_like.agent.auto import AutoAgent
from amago_like.cli import main
from amago_like.engine.callbacks.base import Callback
from amago_like.errors import ConfigError
from amago_like.nets.traj_encoders import IdentityTrajEncoder
from amago_like.recipe.choices import for_gpu
from amago_like.runs.launch import TrainRequest, configure, launch
from amago_like.settings import gin_state
from tests.probes import Noise, Recall
from tests.support import ACTION_SPACES, same_weights, summary

HERE = __name__
COUNTS = ("parallel_actors", "train_timesteps_per_epoch")


def blind_cartpole():
    seen = spaces.Box(-5, 5, (2,))
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: x[::2], seen)


def noisy_pendulum():
    def blurred(observation):
        return np.float32(observation[:2] + np.random.normal(0, 0.25, 2))

    return gym.wrappers.TransformObservation(
        gym.make("Pendulum-v1"), blurred, spaces.Box(-5, 5, (2,))
    )


def long_recall():
    return Recall(delay=1200)


def slow_cartpole():
    def slowly(observation):
        time.sleep(0.003)
        return observation

    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), slowly, None)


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


class Doors(gym.Env):
    """Ten doors, of which half pay. Which ones is drawn at every step."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(10)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pays, self.t = self.np_random.random(10) < 0.5, 0
        return 0, {}

    def step(self, action):
        self.t += 1
        return 0, float(self.prize(action)), False, self.t == 20, {}

    def prize(self, action):
        return self.np_random.random() < 0.5


class SteadyDoors(Doors):
    def prize(self, action):
        return self.pays[action]


class EmptiedDoors(Doors):
    def prize(self, action):
        prize, self.pays[action] = self.pays[action], False
        return prize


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


@pytest.mark.parametrize(
    ("env", "context", "reason"),
    [
        ("CartPole-v1", 3, "no memory is needed"),
        ("blind_cartpole", 32, "recent steps tell"),
        ("noisy_pendulum", 32, "observations are noisy"),
        ("Echo", 32, "of the reward, so memory is long"),
        ("long_recall", 1201, "a cue that fades"),
    ],
)
def test_the_context_suits_the_env_and_says_why(env, context, reason, capsys):
    configured(env)
    assert bound("Experiment.max_seq_len") == context
    assert reason in gin_state.source_of("Experiment.max_seq_len")
    assert reason in capsys.readouterr().out


@pytest.mark.parametrize(
    ("env", "wanted"), [("Doors", False), ("SteadyDoors", True), ("EmptiedDoors", True)]
)
def test_actions_get_a_memory_only_if_their_last_use_tells_something(env, wanted):
    configured(env)
    assert "memory is long" in gin_state.source_of("Experiment.max_seq_len")
    assert (gin_state.source_of("AutoAgent.action_memory") is not None) == wanted


@pytest.mark.parametrize(("env", "wanted"), [("blind_cartpole", True), ("Pendulum-v1", False)])
def test_a_policy_is_softened_only_where_survival_pays(env, wanted):
    configured(env)
    assert (gin_state.source_of("AutoAgent.soften_above") is not None) == wanted


def test_a_slow_env_gets_processes_and_more_updates():
    configured("slow_cartpole", "Experiment.parallel_actors = 4")
    assert bound("Experiment.env_mode") == "async"
    assert bound("Experiment.train_batches_per_epoch") > 16


@pytest.mark.parametrize(("multiprocessors", "timesteps"), [(132, 4096), (40, 1024), (4, 600)])
def test_a_card_gets_a_batch_for_its_size_and_the_same_frames_an_epoch(multiprocessors, timesteps):
    configured("Echo")
    with Experiment() as plan:
        settings = for_gpu(multiprocessors, plan, []).settings
    assert settings["Experiment.batch_timesteps"] == timesteps
    assert settings["TformerTrajEncoder.d_model"] == 128
    envs, steps = (settings[f"Experiment.{name}"] for name in COUNTS)
    assert envs == 64 and envs * steps == plan.parallel_actors * plan.train_timesteps_per_epoch


def test_a_card_does_not_change_how_often_a_users_envs_step():
    configured("Echo", "Experiment.parallel_actors = 5")
    with Experiment() as plan:
        assert not {f"Experiment.{name}" for name in COUNTS} & set(for_gpu(132, plan, []).settings)


def test_the_users_settings_win_and_take_effect():
    configured("CartPole-v1", "GRUTrajEncoder.d_hidden = 8", "Agent.entropy_coeff = 0.3")
    assert gin_state.source_of("Experiment.traj_encoder_type") is None  # so it has a memory
    assert (bound("Agent.entropy_coeff"), bound("AutoAgent.greedy_temperature")) == (0.3, None)


@pytest.mark.parametrize(
    ("flags", "source"),
    [
        ({"config": ["cartpole"]}, "popgym"),
        ({"config": ["includes.gin"]}, "popgym"),
        ({"bind": ["Experiment.agent_type = @MultiTaskAgent"]}, "popgym"),
        ({"bind": ["Agent.fake_filter = True"]}, "popgym"),
        ({"init_from": "weights.pt"}, "popgym"),
        ({"config": ["auto.gin"]}, "auto"),
        ({"bind": ["include 'auto.gin'"]}, "auto"),
        ({"config": ["gpu"], "bind": ["Experiment.mixed_precision = 'no'"]}, "auto"),
    ],
)
def test_which_recipe_a_command_starts_from(flags, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "includes.gin").write_text('include "cartpole.gin"')
    (tmp_path / "weights.pt").touch()
    configure(TrainRequest(env=f"{HERE}:Echo", **flags))
    assert gin_state.source_of("Experiment.optimizer_type") == f"recipe {source}"


def test_a_run_is_probed_once_and_its_settings_repeat_it(tmp_path, capsys):
    first, again, tuned = (tmp_path / name for name in ("first", "again", "tuned"))
    brief("CartPole-v1", first)
    record = json.loads((first / "ckpts/settings.json").read_text())["settings"]
    assert record["Experiment.max_seq_len"]["source"].startswith("probe: the observation")
    assert (
        main(["train", "--config", str(first / "ckpts/settings.gin"), "--run-dir", str(again)]) == 0
    )
    weights = [next((run / "ckpts/policy_weights").glob("*.pt")) for run in (first, again)]
    assert same_weights(*(torch.load(path) for path in weights))

    capsys.readouterr()
    brief("CartPole-v1", first, "Experiment.epochs = 6", resume=True)
    assert "Probe" not in capsys.readouterr().out
    assert summary(first)["epochs"] == 6
    assert bound("Experiment.traj_encoder_type") is IdentityTrajEncoder
    brief("CartPole-v1", tuned, init_from=again)
    assert bound("Experiment.agent_type") is AutoAgent


def test_a_run_of_popgym_resumes_without_naming_it(tmp_path, capsys):
    brief(f"{HERE}:Echo", tmp_path, config=["popgym"])
    (tmp_path / "ckpts/settings.json").unlink()  # as in the first release
    with pytest.warns(UserWarning, match=r"checkpoint:\n  Experiment.epochs: 5 -> 6$"):
        brief(f"{HERE}:Echo", tmp_path, "Experiment.epochs = 6", resume=True)
    assert "Probe" not in capsys.readouterr().out
    assert summary(tmp_path)["epochs"] == 6


def test_an_unlimited_count_of_epochs_is_the_same_after_a_resume(tmp_path, capsys):
    def start(updates, **options):
        settings = {"budget": f"{updates} updates", "train_batches_per_epoch": 1}
        settings |= {"Evaluator.final_episodes": 1, "val_interval": None}
        amago_like.train(f"{HERE}:Echo", settings=settings, run_dir=tmp_path, **options)

    start(1, config="popgym")
    (tmp_path / "ckpts/settings.json").unlink()  # as in the first release
    start(2, resume=True)
    changes = [line for line in capsys.readouterr().err.splitlines() if " -> " in line]
    assert changes == ["  Experiment.budget: '1 updates' -> '2 updates'"]


def test_seeds_that_had_not_begun_follow_those_that_had(tmp_path):
    brief(f"{HERE}:Echo", tmp_path / "seed-0", config=["popgym"])
    configured("Echo", run_dir=tmp_path / "seed-1", resume=True)
    assert gin_state.source_of("Agent.tau") == "config popgym"


def test_a_run_without_collecting_resumes_and_can_be_tuned_online(tmp_path):
    brief("Pendulum-v1", tmp_path / "logs", "Experiment.epochs = 7")
    offline = [
        "Experiment.train_timesteps_per_epoch = 0",
        "Experiment.dataset = @DiskTrajDataset()",
    ]
    offline += [f"DiskTrajDataset.dset_root = '{tmp_path}'", "DiskTrajDataset.dset_name = 'logs'"]
    brief("Pendulum-v1", tmp_path / "run", *offline)
    brief("Pendulum-v1", tmp_path / "run", *offline, "Experiment.epochs = 6", resume=True)
    assert (summary(tmp_path / "run")["gradient_steps"], bound("Agent.online_coeff")) == (12, 0)
    configured("Pendulum-v1", init_from=tmp_path / "run")
    assert gin_state.source_of("Agent.online_coeff") is None


@gin.configurable
class OpensAFile(Callback):
    def __call__(self, experiment):
        pass

    def close(self):
        raise AssertionError("It was never prepared.")


@pytest.mark.parametrize(
    ("env", "binding", "key", "value"),
    [
        ("Pendulum-v1", "Agent.online_coeff = 0", "Agent.offline_coeff", 0.3),
        ("Echo", "AutoAgent.entropy_coeff = 0", "AutoAgent.target_entropy", None),
        ("long_recall", "Experiment.traj_save_len = 150", "Experiment.max_seq_len", 150),
        ("Echo", "Experiment.callbacks = [@OpensAFile()]", "Experiment.max_seq_len", 32),
        (
            "Echo",
            f"Experiment.make_val_env = {[f'{HERE}:Echo'] * 5}",
            "Experiment.parallel_actors",
            35,
        ),
    ],
)
def test_the_choices_fit_around_a_users_setting(env, binding, key, value):
    configured(env, binding)
    assert bound(key) == value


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
