import json

import gin
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from amago_like import get_agent_cls, get_traj_encoder_cls, load_policy
from amago_like.errors import ConfigError, FormatError
from amago_like.loading import read_trajectories
from amago_like.spaces import action_codec
from tests.probes import Noise
from tests.support import same_weights


@pytest.mark.parametrize(
    ("agent", "encoder", "actions"),
    [
        ("agent", "transformer", spaces.Discrete(5, start=2)),
        ("agent", "rnn", spaces.Box(0, 5, (2,))),
        ("multitask", "transformer", spaces.MultiDiscrete([3, 4])),
    ],
)
def test_a_loaded_policy_acts_as_the_trainer_did(experiment, tmp_path, agent, encoder, actions):
    run = experiment(
        "WIDTH = 16",
        "Actor.d_hidden = %WIDTH",
        "Actor.continuous_dist_type = @Beta",
        "Agent.use_multigamma = False",
        make_train_env=lambda: Noise(action_space=actions),
        agent_type=get_agent_cls(agent),
        traj_encoder_type=get_traj_encoder_cls(encoder),
        sample_actions_val=False,
    )
    run.learn()
    run.evaluate_test(run.make_train_env, 20, save_trajs_to=tmp_path / "test")
    gin.clear_config()
    gin.bind_parameter("Actor.n_layers", 7)
    gin.finalize()
    policy, codec = load_policy(run.folder.path), action_codec(actions)
    assert gin.query_parameter("Actor.n_layers") == 7
    for trajectory in read_trajectories(tmp_path / "test"):
        policy.reset()
        inputs = zip(trajectory.obs["observation"][:-1], trajectory.rl2s[:, 0], strict=False)
        chosen = [policy.act(observation, reward) for observation, reward in inputs]
        assert all(actions.contains(action) for action in chosen)
        np.testing.assert_allclose(
            chosen, codec.to_env(codec.from_stored(trajectory.actions)), atol=1e-4
        )


def test_a_reward_that_float32_cannot_hold_is_refused_and_forgotten(experiment):
    run = experiment(epochs=1)
    run.learn()
    policy = load_policy(run.folder.path)
    observation = policy.observation_space.sample()
    for reward in (float("nan"), -float("inf"), 1e39):
        with pytest.raises(ValueError, match="Cannot act on a reward"):
            policy.act(observation, reward)
    assert policy.act(observation, 1) in policy.action_space


def test_any_saved_checkpoint_can_be_loaded(experiment):
    run = experiment()
    run.learn()
    first, last, best = (load_policy(run.folder.path, c).agent.state_dict() for c in (0, 2, "best"))
    assert same_weights(last, run.policy.state_dict()) and not same_weights(first, last)
    assert same_weights(best, torch.load(run.folder.best / "policy.pt"))
    with pytest.raises(ConfigError, match="not a run folder with a saved policy"):
        load_policy(run.folder.path, 99)


def test_a_run_folder_cannot_make_the_loader_run_code(experiment, tmp_path):
    run = experiment()
    run.learn()
    described = json.loads(run.folder.blueprint.read_text())
    for change, message in [
        ({"agent_type": {"module": "os", "name": "system"}}, "could not be saved by name"),
        ({"agent_type": {"module": "my_agents", "name": "Mine"}}, "Mine from my_agents. Import"),
        ({"format_version": 2}, "format version 2"),
    ]:
        run.folder.blueprint.write_text(json.dumps(described | change))
        with pytest.raises(ConfigError, match=message):
            load_policy(run.folder.path)
    run.folder.blueprint.write_text(json.dumps(described))
    torch.save({"weight": tmp_path}, run.folder.latest)
    with pytest.raises(FormatError, match="pickled"):
        load_policy(run.folder.path)


@pytest.mark.parametrize("encoder", ["transformer", "rnn"])
def test_a_batch_acts_as_each_env_would_alone(experiment, encoder):
    def make():
        return Noise(action_space=spaces.Box(-1, 1, (2,)))

    run = experiment(make_train_env=make, traj_encoder_type=get_traj_encoder_cls(encoder), epochs=1)
    run.learn()
    together = load_policy(run.folder.path, num_envs=3)
    apart = [load_policy(run.folder.path) for _ in range(3)]
    envs = SyncVectorEnv([make] * 3, autoreset_mode=AutoresetMode.SAME_STEP)
    (observations, _), rewards = envs.reset(seed=0), np.zeros(3)
    for _ in range(25):
        actions = together.act(observations, rewards)
        alone = [
            one.act(*inputs) for one, *inputs in zip(apart, observations, rewards, strict=True)
        ]
        np.testing.assert_allclose(actions, alone, atol=1e-5)
        observations, rewards, ended, _, _ = envs.step(actions)
        together.reset(ended)
        for row in np.flatnonzero(ended):
            apart[row].reset()
            rewards[row] = 99  # of the episode before
    with pytest.raises(ValueError, match="reward has 2 entries, for 3 envs"):
        together.act(observations, [0, 0])
