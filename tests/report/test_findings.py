"""Each finding comes from a real run that has the fault, and from no healthy one."""

import time

import gymnasium as gym
import numpy as np
import pytest

from amago_like import train
from amago_like.engine import Callback
from amago_like.engine.acting.predictions import PREDICTED, REAL
from tests.methods.presets import DREAMER, PPO
from tests.probes import Recall
from tests.support import TINY, metric_rows

pytestmark = pytest.mark.probe


class Copy(gym.Env):
    """Pays `pay` for naming the sign that it shows, for `length` steps."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, pay=1.0, length=4, seconds=0.0):
        self.pay, self.length, self.seconds = pay, length, seconds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.sign = 0, self.np_random.integers(2)
        return self.sign, {}

    def step(self, action):
        time.sleep(self.seconds)
        right, self.sign, self.steps = (
            action == self.sign,
            self.np_random.integers(2),
            self.steps + 1,
        )
        info = {"is_success": self.steps == self.length, "step": self.steps, "name": "x"}
        return self.sign, self.pay * right, self.steps == self.length, False, info


class Steady(Copy):
    def step(self, action):
        return super().step(self.sign)


class Meddler(Callback):
    def __init__(self, epoch, change):
        super().__init__()
        self.epoch, self.change = epoch, change

    def __call__(self, run):
        if run.epoch >= self.epoch:
            self.change(run.policy)


@pytest.fixture
def trained(tmp_path, probe_seed):
    def run(env=Copy, settings=None, **kwargs):
        small = {"epochs": 8, "parallel_actors": 16, "train_timesteps_per_epoch": 16}
        small |= {"batch_timesteps": 64, "val_interval": 1, "Evaluator.val_episodes": 64}
        options = {"run_dir": tmp_path, "seed": probe_seed, "env_kwargs": kwargs}
        return train(env, config="popgym", settings=small | (settings or {}), **options)

    return run


def only_finding(run, capsys):
    (finding,) = run.findings
    assert f"Finding: {finding}" in capsys.readouterr().out
    return finding


def test_a_healthy_run_has_none_though_its_episodes_outlast_its_context(trained, capsys):
    run = trained(settings={"max_seq_len": 2})
    assert run.score > 3.9 and not run.findings and "Finding" not in capsys.readouterr().out


def test_no_reward(trained, capsys):
    assert "No reward was ever seen" in only_finding(trained(settings={"epochs": 2}, pay=0), capsys)


def test_episodes_outlast_the_context(trained, capsys):
    run = trained(lambda: Recall(delay=11), {"max_seq_len": 3, "Agent.entropy_coeff": 1})
    assert "Experiment.max_seq_len = 12" in run.findings[0]


def test_values_diverge(trained, capsys):
    inflate = Meddler(1, lambda agent: agent.critics.net.biases[-1].data.add_(1e3))
    run = trained(settings={"callbacks": [inflate], "Agent.gamma": 0.9, "epochs": 6})
    assert any("Values diverge: the critic predicts" in one for one in run.findings)


def always_one(agent):
    agent.actor.mlp.output.bias.data[1::2] += 1e3


def test_the_policy_collapses(trained, capsys):
    run = trained(settings={"callbacks": [Meddler(0, always_one)], "epochs": 5})
    assert "takes one action 100% of the time" in run.findings[0]


def test_the_best_checkpoint_is_well_above_the_last(trained, capsys):
    run = trained(
        settings={"callbacks": [Meddler(7, always_one)], "Evaluator.end_with_best": False}
    )
    assert "The best checkpoint scored 4 " in only_finding(run, capsys)
    assert run.evaluate(20, checkpoint="best")["score"] == 4


def test_the_env_is_the_bottleneck(trained, capsys):
    settings = {"epochs": 1, "val_interval": None, "Evaluator.final_episodes": 1}
    assert "env_mode = 'async'" in only_finding(trained(settings=settings, seconds=0.009), capsys)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_lengths_actions_and_infos_are_logged(experiment, mode):
    run = experiment("EpsilonGreedy.randomize_eps = False", make_train_env=Copy, env_mode=mode)
    always_one(run.policy)
    run.collect_new_training_data()
    (episodes,) = metric_rows(run.folder.path, "train-rollout/Episode Length")
    names = ("is_success", "is_success per step", "step", "step per step")
    assert [episodes[f"train-rollout/Average {x} in Copy"] for x in names] == [1, 0.25, 4, 2.5]
    assert episodes["train-rollout/Episode Length"] == 4
    (steps,) = metric_rows(run.folder.path, "train-steps/Exploration")
    assert 0.35 < steps["train-steps/Exploration"] < 0.65  # half of the random actions are the same
    assert steps["train-steps/Commonest Action Share"] > 0.98
    assert (steps["train-steps/Lowest Reward"], steps["train-steps/Highest Reward"]) == (0, 1)


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_a_vector_envs_last_infos_are_logged(experiment, mode):
    def make():
        return gym.vector.SyncVectorEnv([Copy, Copy], autoreset_mode=mode)

    scores = experiment(make_train_env=make, env_mode="already_vectorized").evaluate_val()
    assert [value for key, value in scores.items() if key.startswith("Average step")] == [4]


@pytest.mark.parametrize(
    "method",
    [
        ("Agent.gamma = 0.5", "Agent.tau = 0.5"),
        (
            "Experiment.agent_type = @AutoAgent",
            "Agent.gamma = 0.5",
            "Agent.reward_multiplier = None",
        ),
        (*PPO, "PPOAgent.gamma = 0.5"),
        (*DREAMER, "DreamerAgent.gamma = 0.5", "DreamerAgent.horizon = 2"),
    ],
    ids=["agent", "auto", "ppo", "dreamer"],
)
@pytest.mark.extras
def test_predicted_returns_come_to_the_real_ones_in_the_envs_units(tmp_path, method, probe_seed):
    settings = {"epochs": 9, "train_batches_per_epoch": 16, "learning_rate": 0.01}
    settings |= {"val_interval": None, "lr_warmup_steps": 0}
    options = {"env_kwargs": {"pay": 3, "length": 25}, "seed": probe_seed, "run_dir": tmp_path}
    train(Steady, config=TINY, bind=method, settings=settings, **options)
    row = metric_rows(tmp_path, f"train-steps/{PREDICTED}")[-1]
    assert row[f"train-steps/{REAL}"] == pytest.approx(6)
    assert np.isclose(row[f"train-steps/{PREDICTED}"], 6, rtol=0.3)
