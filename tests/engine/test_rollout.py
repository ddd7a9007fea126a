"""What the agent sees while acting is what it is later trained on."""

import functools

import gin
import numpy as np
import pytest
import torch
from gymnasium import spaces

from amago_like import Agent, get_traj_encoder_cls, get_tstep_encoder_cls
from tests.probes import Counter, Noise
from tests.support import collate, stored


class Witness(Agent):
    def get_state_embedding(self, *args, **kwargs):
        state, hidden_state = super().get_state_embedding(*args, **kwargs)
        self.step_extras = {"state": state[:, -1]}
        return state, hidden_state


def acted_and_replayed(run):
    for _ in range(2):  # memory carries over from one epoch to the next
        run.collect_new_training_data()
    trajectories = stored(run.folder.path)
    batch = collate(trajectories)
    with torch.no_grad():
        replayed, _ = run.policy.get_state_embedding(batch.obs, batch.rl2s, batch.time_idxs)
    return [
        (t.extras["state"], row[: len(t)]) for t, row in zip(trajectories, replayed, strict=True)
    ]


@pytest.mark.parametrize("encoder", ["ff", "rnn", "transformer", "mamba"])
def test_stepping_through_uneven_episodes_equals_the_whole_pass(experiment, encoder):
    run = experiment(
        make_train_env=[functools.partial(Counter, (length,)) for length in (3, 5, 8)],
        parallel_actors=3,
        train_timesteps_per_epoch=20,
        agent_type=Witness,
        traj_encoder_type=get_traj_encoder_cls(encoder),
    )
    pairs = acted_and_replayed(run)
    assert len(pairs) == 13 + 8 + 5
    for acted, replayed in pairs:
        np.testing.assert_allclose(acted, replayed, atol=1e-4)


def test_past_the_context_outputs_stay_finite_and_no_episode_sees_another(experiment):
    gin.bind_parameter("Noise.longest", 30)
    pairs = acted_and_replayed(experiment(agent_type=Witness, max_seq_len=4))
    assert max(len(acted) for acted, _ in pairs) > 8
    for acted, replayed in pairs:
        assert np.isfinite(acted).all()
        np.testing.assert_allclose(acted[:4], replayed[:4], atol=1e-4)


@pytest.mark.parametrize("encoder", ["ff", "cnn"])
def test_a_uint8_frame_has_the_same_embedding_in_acting_and_replay(experiment, encoder):
    run = experiment(
        make_train_env=lambda: Noise(spaces.Box(0, 255, (36, 36, 3), np.uint8)),
        agent_type=Witness,
        tstep_encoder_type=get_tstep_encoder_cls(encoder),
        max_seq_len=9,
        train_timesteps_per_epoch=6,
    )
    for acted, replayed in acted_and_replayed(run):
        np.testing.assert_allclose(acted, replayed, atol=1e-4)
    assert stored(run.folder.path)[0].obs["observation"].dtype == np.uint8


def test_interact_stops_at_the_first_limit_and_does_not_reset(experiment):
    run = experiment(make_train_env=lambda: Counter((5,)))
    _, (returns, _) = run.interact(run.val_envs, 3)
    assert not any(history.data for history in returns)
    _, (returns, specials) = run.interact(run.val_envs, 100, episodes=2)
    assert run.val_envs.steps == 5 and [h.data for h in returns] == [{"Counter": [15]}] * 4
    assert specials[0].data == {"Counter": {"Length": [5]}}
