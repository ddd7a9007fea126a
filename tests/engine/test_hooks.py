"""What a user's encoder, dataset or older checkpoint can rely on."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from amago_like import load_policy
from amago_like.errors import AmagoWarning
from amago_like.loading import DiskTrajDataset
from amago_like.nets.traj_encoders import FFTrajEncoder, GRUTrajEncoder
from tests.probes import Counter


class NotesResets(FFTrajEncoder):
    """Its state is None, as is that of an encoder which keeps its memory to itself."""

    resets = ()

    def reset_hidden_state(self, hidden_state, dones):
        self.resets = [*self.resets, dones.tolist()]


def test_a_state_is_reset_once_as_an_episode_ends_and_never_while_fresh(experiment):
    makers = [lambda: Counter((2,)), lambda: Counter((3,))]
    run = experiment(make_train_env=makers, parallel_actors=2, traj_encoder_type=NotesResets)
    state, _ = run.interact(run.train_envs, 2)
    assert run.policy.traj_encoder.resets == [[True, False]]
    run.interact(run.train_envs, 2, state)
    assert run.policy.traj_encoder.resets == [[True, False], [False, True], [True, False]]

    run.write_latest_policy()
    policy = load_policy(run.folder.path, num_envs=2)
    for _ in range(2):
        policy.reset([False, True])
        policy.act(np.zeros((2, 3)))
    policy.act(np.zeros((2, 3)))
    assert policy.agent.traj_encoder.resets == [[False, True]]


def test_the_state_that_a_collection_leaves_is_reset(experiment):
    run = experiment(make_train_env=lambda: Counter((5,)), traj_encoder_type=GRUTrajEncoder)
    run.collect_new_training_data()
    assert not run.hidden_state.any()


def test_a_collection_is_seeded_and_stamped_before_the_dataset_surrounds_it(experiment, tmp_path):
    class Watches(DiskTrajDataset):
        @contextmanager
        def while_collecting(self, experiment):
            self.seen = torch.initial_seed(), experiment.train_envs.weights_version
            yield

    run = experiment(dataset=Watches(tmp_path, "data"))
    run.collect_new_training_data()
    seed = run.seed_for("collect", run.start_number, 0)
    assert run.dataset.seen == (seed, 0) and torch.initial_seed() == seed


def test_the_dataset_sees_the_state_before_and_after_a_collection(experiment, tmp_path):
    seen = []

    class Watches(DiskTrajDataset):
        @contextmanager
        def while_collecting(self, experiment):
            seen.append(experiment.hidden_state is not None)
            yield
            seen.append(experiment.hidden_state is not None)

    options = {"traj_encoder_type": GRUTrajEncoder, "force_reset_train_envs_every": 2}
    run = experiment(dataset=Watches(tmp_path, "data"), **options)
    for run.epoch in range(3):
        run.collect_new_training_data()
    assert seen == [False, True, True, True, False, True]


@pytest.mark.filterwarnings("error::amago_like.errors.AmagoWarning")
def test_a_setting_that_a_checkpoint_lacks_has_changed_only_if_not_at_its_default(experiment):
    first = experiment(run_name="r", epochs=1)
    for name in ("Agent.burn_in", "Experiment.pretrain_updates"):
        del first.settings[name]
    first.learn()
    experiment(run_name="r", epochs=1, resume=True)
    with pytest.warns(AmagoWarning, match="checkpoint:\n  Experiment.pretrain_updates: 0 -> 2$"):
        experiment(run_name="r", epochs=1, resume=True, pretrain_updates=2)
