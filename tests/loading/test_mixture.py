import json
import random

import numpy as np
import pytest
import torch
from gymnasium import spaces

from amago_like.errors import ConfigError, RunError
from amago_like.loading import (
    DiskTrajDataset,
    DoNothingDataset,
    MixtureOfDatasets,
    RLData,
    RLData_pad_collate,
    RLDataset,
)
from amago_like.loading.datasets.base import BatchSize
from amago_like.trajectory import Trajectory

SPACES = spaces.Dict(obs=spaces.Dict(x=spaces.Box(0, 9, (1,))), rl2=spaces.Box(-9, 9, (2,)))


class Constant(RLDataset):
    save_new_trajs_to = None

    def __init__(self, value, length=3, width=1, dtype=torch.float32):
        super().__init__()
        self.obs = torch.full((length + 1, width), value, dtype=dtype)

    def get_description(self):
        return "constant"

    def sample_random_trajectory(self):
        zeros = torch.zeros(len(self.obs) - 1, 1)
        return RLData({"x": self.obs}, zeros + 1, zeros, zeros, torch.arange(len(self.obs)))


def mix(*arguments, **settings):
    mixture = MixtureOfDatasets(*arguments, **settings)
    mixture.configure(100, 8, "none", True)
    return mixture


def episode():
    return Trajectory({"x": np.full((3, 1), 7, np.float32)}, np.zeros((3, 2), np.float32))


def first_weights(mixture, epochs):
    weights = []
    for _ in range(epochs):
        mixture.on_end_of_collection(None)
        weights.append(mixture.current_weights[0])
    return weights


def test_rows_follow_the_weights_of_the_ready_members():
    mixture = mix([Constant(0), Constant(1), DoNothingDataset()], [0.125, 0.375, 0.5])
    random.seed(0)
    one_by_one = RLData_pad_collate([mixture[0] for _ in range(600)])
    for batch in (one_by_one, mixture.sample_batch(BatchSize(600), seed=0)):
        assert batch.obs["x"].mean() == pytest.approx(0.75, abs=0.06)


@pytest.mark.parametrize("size", [BatchSize(9), BatchSize(None, 30)])
def test_a_batch_is_its_rows_padded_together_and_follows_from_the_seed(size):
    members = [Constant(1, length=2, dtype=torch.uint8), Constant(0.5, length=5)]
    mixture = mix(members, [0.5, 0.5])
    batch = mixture.sample_batch(size, seed=1)
    expected = RLData_pad_collate(
        [Constant(1 if n == 2 else 0.5, int(n)).sample_random_trajectory() for n in batch.lengths]
    )
    torch.testing.assert_close(vars(batch), vars(expected))
    torch.testing.assert_close(vars(batch), vars(mixture.sample_batch(size, seed=1)))
    assert set(batch.lengths) == {2, 5}
    assert len(batch.lengths) == size.rows or sum(batch.lengths[:-1]) < 30 <= sum(batch.lengths)


def test_observations_take_the_dtype_of_the_env():
    mixture = mix([Constant(1, dtype=torch.float64), Constant(2, dtype=torch.int64)], [0.5, 0.5])
    mixture.expect_spaces(SPACES)
    assert mixture.sample_batch(BatchSize(8), 0).obs["x"].dtype == torch.float32
    assert mixture[0].obs["x"].dtype == torch.float32


@pytest.mark.parametrize("sole_reader", [True, False])
def test_a_buffer_that_starts_empty_ramps_up_and_resumes(tmp_path, sole_reader):
    def build():
        disk = DiskTrajDataset(tmp_path, "online", dset_min_size=0)
        mixture = mix([disk, Constant(1)], [0.5, 0.5], smooth_sudden_starts=4)
        mixture.expect_spaces(SPACES)
        return mixture, mixture.open_writer("traj", sole_reader)

    mixture, writer = build()
    with writer:
        writer.write([episode()])
    assert first_weights(mixture, 2) == pytest.approx([1 / 5, 2 / 6])
    resumed, _ = build()
    resumed.load_state_dict(json.loads(json.dumps(mixture.state_dict())))
    assert first_weights(resumed, 3) == pytest.approx([3 / 7, 1 / 2, 1 / 2])
    assert set(resumed.sample_batch(BatchSize(20), 0).obs["x"][:, 0, 0].tolist()) == {1, 7}


def test_initial_weights_ramp_both_ways_and_need_a_ramp():
    members = [Constant(0), Constant(1)]
    ramped = mix(members, [0.2, 0.8], [1.0, 0.0], 4)
    assert first_weights(ramped, 5) == pytest.approx([0.8, 0.6, 0.4, 0.2, 0.2])
    assert first_weights(mix(members, [0.2, 0.8], [1.0, 0.0]), 1) == pytest.approx([0.2])


def test_the_member_that_takes_files_is_reached(tmp_path):
    disk = DiskTrajDataset(tmp_path, "online", dset_min_size=0)
    mixture = mix([Constant(1), disk], [0.5, 0.5])
    assert mixture.save_new_trajs_to == disk.fifo_path
    with mixture.open_writer("npz", sole_reader=False) as writer:
        writer.write([episode()])
    metrics = mixture.on_end_of_collection(None)
    assert metrics["online Trajectories in FIFO"] == 1
    assert metrics["Constant Sampling Weight"] == 0.5
    assert mixture.arrivals.frames.total() == 2
    mixture.delete()
    assert not list(tmp_path.rglob("*.npz")) and mixture.arrivals is disk.arrivals


def test_mistakes_are_named(tmp_path):
    with pytest.raises(ConfigError, match="sum to 0.9"):
        mix([Constant(0), Constant(1)], [0.5, 0.4])
    with pytest.raises(ConfigError, match="1 entries for 2 datasets"):
        mix([Constant(0), Constant(1)], [1])
    with pytest.raises(ConfigError, match="Only one dataset"):
        mix([DiskTrajDataset(tmp_path, name) for name in "ab"], [0.5, 0.5])
    with pytest.raises(ConfigError, match="shape of 'x'"):
        mix([Constant(0), Constant(1, width=2)], [0.5, 0.5]).sample_batch(BatchSize(20), 0)
    idle = mix([DoNothingDataset(), Constant(0)], [1, 0])
    assert not idle.ready_for_training
    with pytest.raises(RunError, match="ready"):
        idle[0]
