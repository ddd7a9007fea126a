"""Windows that start from a burn-in or a stored state."""

import gin
import pytest
import torch

from amago_like import Agent
from amago_like.agent.steps import Steps
from amago_like.errors import AmagoWarning, ConfigError
from amago_like.loading import BatchSize
from tests.probes import Noise
from tests.support import random_batch, same_weights

STORED = "Agent.store_states = True"


class OwnEmbedding(Agent):
    def get_state_embedding(self, obs, rl2s, time_idxs, hidden_state=None):
        return super().get_state_embedding(obs, -rl2s, time_idxs, hidden_state)


def collected(experiment, encoder, *bindings, **options):
    """A run whose episodes outlast its windows of 4."""
    encoder = f"Experiment.traj_encoder_type = @{encoder}TrajEncoder"
    options |= {"make_train_env": lambda: Noise(longest=30), "max_seq_len": 4}
    run = experiment(encoder, "TformerTrajEncoder.n_layers = 2", *bindings, **options)
    run.collect_new_training_data()
    run.dataset.on_end_of_collection(run)
    return run


@torch.no_grad()
def largest_gap(run):
    """Between the features of learned steps, and those of stepping through their whole episodes."""
    agent, store, acting = run.policy.eval(), run.dataset.store, {}
    for shard, index in map(store.locate, range(len(store))):
        episode, state = shard.trajectory(index), agent.init_hidden_state(1, "cpu")
        for step in zip(episode.obs["observation"], episode.rl2s, episode.time_idxs, strict=True):
            obs, rl2s, time = (torch.from_numpy(part)[None, None] for part in step)
            features, state = agent.get_state_embedding({"observation": obs}, rl2s, time, state)
            acting[step[0].tobytes()] = features.flatten()
    batch = run.dataset.sample_batch(BatchSize(40), 0)
    assert batch.time_idxs[:, 0].max() > 6 or batch.burn_in.max() > 6
    steps = Steps(batch)
    learned = steps.acted.flatten()
    seen = steps.packing.pack(batch.obs["observation"])[learned].numpy()
    expected = torch.stack([acting[obs.tobytes()] for obs in seen])
    return (agent._encode(steps, None)[0][0, learned] - expected).abs().max()


@pytest.mark.parametrize(
    ("encoder", "bindings", "agent"),
    [
        ("Tformer", ["Agent.burn_in = 6"], Agent),  # two layers that each see three steps back
        ("GRU", ["Agent.burn_in = 30"], Agent),
        ("GRU", [STORED, "GRUTrajEncoder.n_layers = 2"], Agent),
        ("GRU", [STORED, "Agent.burn_in = 2", "DiskTrajDataset.cache_bytes = 0"], OwnEmbedding),
        ("Mamba", [STORED, "DiskTrajDataset.sample_open_episodes = True"], Agent),
    ],
)
def test_a_window_in_mid_episode_has_the_features_of_acting(experiment, encoder, bindings, agent):
    assert largest_gap(collected(experiment, encoder, *bindings, agent_type=agent)) < 3e-3
    gin.clear_config()
    assert largest_gap(collected(experiment, encoder, agent_type=agent)) > 3e-2


def test_updates_refresh_states_that_older_weights_recorded(experiment):
    run = collected(experiment, "GRU", STORED, padded_sampling="both")
    with torch.no_grad():
        run.policy.traj_encoder.rnn.weight_ih_l0.neg_()
        assert largest_gap(run) > 0.1
        for seed in range(12):
            batch = run.dataset.sample_batch(BatchSize(100), seed)
            run.dataset.apply_updates(batch, run.policy.loss(batch).replay_updates)
    assert largest_gap(run) < 3e-3


def test_burn_in_carries_no_loss():
    batch = random_batch([3, 4])
    batch.burn_in, batch.lengths = batch.lengths - [3, 1], batch.lengths * 0 + [3, 1]
    steps = Steps(batch)
    assert steps.acted.flatten().tolist() == [1, 1, 1, 0, 0, 0, 0, 1, 0]
    assert steps.mean(torch.arange(9.0)[None]) == (0 + 1 + 2 + 7) / 4


def test_a_resumed_run_keeps_its_stored_states(experiment):
    def weights(name, *epochs_of_each_start):
        for epochs in epochs_of_each_start:
            gin.clear_config()
            settings = (
                STORED,
                "Agent.burn_in = 1",
                "Experiment.traj_encoder_type = @GRUTrajEncoder",
            )
            run = experiment(*settings, run_name=name, resume=True, max_seq_len=3, epochs=2)
            if not run.resumed:
                run.collect_new_training_data()
            run.train_timesteps_per_epoch, run.epochs = 0, epochs
            run.learn()
        return run.policy.state_dict()

    assert same_weights(weights("unbroken", 4), weights("resumed", 2, 4))


def test_memory_that_cannot_be_given_is_told(experiment):
    with pytest.raises(ConfigError, match="Use Agent.burn_in instead"):
        experiment(STORED)
    with pytest.raises(ConfigError, match="dloader_workers = 0"):
        experiment(STORED, "Experiment.traj_encoder_type = @GRUTrajEncoder", dloader_workers=1)
    gin.clear_config()
    with pytest.warns(AmagoWarning, match="gives no burn-in"):
        experiment("Agent.burn_in = 2", "DiskTrajDataset.relabeler = @InstructionRelabeler()")
