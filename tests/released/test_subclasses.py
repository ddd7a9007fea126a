"""What a program written against the release relies on, beyond names and signatures."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from amago_like.engine.exchange import LearnerStatus
from amago_like.loading.writer import MemoryWriter

from amago_like import Experiment, load_policy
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
    seed = run.stream("collect", run.start_number, 0)
    assert run.dataset.seen == (seed, 0) and torch.initial_seed() == seed


def test_a_subclass_keeps_its_own_attributes_and_its_stream(experiment):
    own = dict.fromkeys(["role", "worker", "runner", "backends"], "mine")

    class Own(Experiment):
        def start(self):
            self.labels = set()
            for name, value in own.items():
                setattr(self, name, value)
            super().start()

        def stream(self, *labels):
            self.labels.add(labels[0])
            return super().stream(*labels)

    (run := experiment(cls=Own, epochs=1)).learn()
    assert {name: getattr(run, name) for name in own} == own
    assert {"envs", "collect", "update", "val", "batches"} <= run.labels
    run.rollouts.seconds.clear()
    with run.stopper.taking_time():
        run.rollouts.run(run.val_envs, 2, hidden_state=None, sample=True, after_step=bool)
    assert run.rollouts.seconds["acting"] > 0 and not run.stopper.in_a_hurry


def test_another_exchange_carries_weights_and_trajectories(experiment):
    class InMemory:
        outbox, publish = MemoryWriter(), None

        def open_writer(self, save_trajs_as, sole_reader):
            return self.outbox

        def has_news(self):
            return True

        def fetch(self, agent):
            return LearnerStatus(updates=7)

    class Own(Experiment):
        def start(self):
            self.other_exchange = InMemory()
            super().start()

    experiment(cls=Own, epochs=1, always_load_latest=True, train_batches_per_epoch=0).learn()
    assert {trajectory.weights_version for trajectory in InMemory.outbox.take()} == {7}


@pytest.mark.filterwarnings("error::amago_like.errors.AmagoWarning")
def test_a_setting_that_a_checkpoint_lacks_has_changed_only_if_not_at_its_default(experiment):
    first = experiment(run_name="r", epochs=1)
    for name in ("Agent.burn_in", "Experiment.pretrain_updates"):
        del first.settings[name]
    first.learn()
    experiment(run_name="r", epochs=1, resume=True)
    with pytest.warns(AmagoWarning, match="checkpoint:\n  Experiment.pretrain_updates: 0 -> 2$"):
        experiment(run_name="r", epochs=1, resume=True, pretrain_updates=2)
