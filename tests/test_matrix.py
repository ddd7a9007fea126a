"""What the engine gives every method: resuming, ranks, actors, evaluating and exporting."""

import json

import gin
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv

from amago_like import load_policy
from amago_like.cli import main
from tests import probes
from tests.methods.presets import METHODS, as_flags
from tests.support import metric_rows, same_weights, summary, train_arguments, two_ranks

ENVS = {"dagger": probes.Corridor, "video": probes.Slider}
every_method = pytest.mark.parametrize("method", METHODS)


def train_here(folder, method, *flags, **settings):
    return main(["train", *train_arguments(folder, *as_flags(METHODS[method]), *flags, **settings)])


def actions_of(policy, env, seed):
    torch.manual_seed(0)
    policy.reset()
    (observation, _), reward, actions = env.reset(seed=seed), 0, []
    for _ in range(2):
        actions.append(policy.act(observation, reward))
        assert actions[-1] in env.action_space
        observation, reward, *_ = env.step(actions[-1])
    return actions


@every_method
def test_it_trains_resumes_evaluates_exports_and_acts(method, tmp_path, capsys):
    run, out, make = tmp_path / "run", tmp_path / "export", ENVS.get(method, probes.Noise)
    assert train_here(run, method, "--seed", 0, epochs=2) == 0
    before, weights = summary(run), load_policy(run).agent.state_dict()
    assert train_here(run, method, "--resume", epochs=4) == 0
    after = summary(run)
    assert after["gradient_steps"] > before["gradient_steps"] > 0 and after["score"] is not None
    assert not same_weights(weights, load_policy(run).agent.state_dict())

    capsys.readouterr()
    assert train_here(run, method, "--resume", epochs=4) == 0
    assert "already finished" in capsys.readouterr().out and summary(run) == after

    assert main(["evaluate", str(run), "--episodes", "3", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["episodes"] == 3
    assert result["interval"][0] <= result["score"] <= result["interval"][1]

    assert main(["export", str(run), str(out)]) == 0
    assert sorted(path.name for path in out.iterdir()) == ["policy.json", "policy.safetensors"]
    gin.clear_config()
    exported, trained = (actions_of(load_policy(place), make(), 1) for place in (out, run))
    np.testing.assert_array_equal(exported, trained)
    envs, policy = SyncVectorEnv([make] * 3), load_policy(out, num_envs=3)
    actions = policy.act(envs.reset(seed=0)[0])
    observations, rewards, *_ = envs.step(actions)
    policy.reset([True, False, False])
    assert actions in envs.action_space and policy.act(observations, rewards) in envs.action_space


@every_method
def test_it_runs_on_two_ranks(method, train, tmp_path):
    flags = as_flags(METHODS[method])
    for rank in [train("run", *flags, variables=own) for own in two_ranks()]:
        rank.finish()
    result = summary(tmp_path / "run")
    assert result["world_size"] == 2 and result["gradient_steps"] > 0
    assert result["score"] is not None


@pytest.mark.parametrize("method", [name for name in METHODS if name != "video"])
@pytest.mark.extras
def test_it_runs_as_actor_and_learner(method, train, tmp_path):
    flags = [*as_flags(METHODS[method]), "--bind=Pacing.max_replay_ratio = 1"]
    actor = train("run", *flags, "--mode=collect", "--bind=Pacing.restart_seconds = 1")
    train("run", *flags, "--mode=learn", epochs=8).finish()
    actor.finish()
    assert summary(tmp_path / "run")["gradient_steps"] > 0
    assert metric_rows(tmp_path / "run", "dataset/Policy Lag (updates)")


@pytest.mark.parametrize(
    ("method", "flag", "message"),
    [
        ("video", "--actors=1", "VideoWorldModel collects nothing"),
        ("video", "--mode=collect", "VideoWorldModel collects nothing"),
        ("video", "--bind=Experiment.train_timesteps_per_epoch = 5", "learns offline"),
        ("video", "--bind=Experiment.dataset = None", "VideoWorldModel needs data"),
        ("video", "--bind=Experiment.agent_type = @Agent", "only for a VideoWorldModel"),
        ("video", "--bind=Experiment.action_repeat = 2", "VideoWorldModel.frame_skip in place"),
        ("dagger", "--bind=DAgger.oracle_type = None", "DAgger needs an oracle"),
        ("dagger", "--bind=CloningAgent.gama = 1", "Did you mean 'gamma'"),
        ("dagger", "--bind=Experiment.action_repeat = 2", "DAgger cannot be used with"),
        ("dagger", "--bind=Experiment.collector_type = @Evaluator", "subclass of Collector"),
        ("dagger", "--bind=Experiment.make_train_env = @Slider", "needs Discrete actions"),
        ("dreamer", "--bind=Experiment.dloader_workers = 1", "Dreamer writes to its replay"),
        ("ppo", "--bind=Experiment.val_dataset = @DoNothingDataset()", "PPOAgent has no loss"),
    ],
)
def test_an_unsupported_pairing_is_refused_by_name(method, flag, message, tmp_path, capsys):
    assert train_here(tmp_path / "run", method, flag) == 2
    assert message in capsys.readouterr().err
    assert not metric_rows(tmp_path / "run")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
@every_method
def test_it_trains_resumes_and_exports_on_a_gpu_and_acts_on_a_cpu(method, precision, tmp_path):
    run, out = tmp_path / "run", tmp_path / "export"
    flags = [
        "--config=gpu",
        "--resume",
        "--bind=Experiment.callbacks = [@EMA(), @ParameterDrift()]",
        "--bind=InputRescale.batches = 1",
    ]
    for epochs in (1, 5):
        settings = {"epochs": epochs, "mixed_precision": repr(precision), "val_interval": 9}
        assert train_here(run, method, *flags, **settings) == 0
    result = summary(run)
    assert result["device"] == "cuda" and result["gradient_steps"] > 0
    is_graphed = method in ("actor-critic", "ppo", "dreamer") and precision != "fp16"
    assert (result["graphed_share"] > 0) == is_graphed
    assert main(["export", str(run), str(out)]) == 0
    for place, device in [(run, "cpu"), (out, "cuda")]:
        actions_of(load_policy(place, device=device), ENVS.get(method, probes.Noise)(), 0)


@pytest.mark.simulated
@every_method
def test_it_runs_on_two_ranks_with_gpus(method, launch, tmp_path):
    arguments = train_arguments("run", *as_flags(METHODS[method]), epochs=2, val_interval=None)
    for rank in [launch("-m", "amago_like", "train", *arguments, **own) for own in two_ranks()]:
        rank.finish()
    result = summary(tmp_path / "run")
    assert (result["world_size"], result["device"]) == (2, "cuda") and result["gradient_steps"] > 0
