import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from amago_like.errors import AmagoWarning, RunError
from amago_like.hindsight import Relabeler, Trajectory
from amago_like.loading import DiskTrajDataset, TrajectoryWriter, read_trajectories
from amago_like.loading.datasets.base import BatchSize
from amago_like.loading.datasets.loader import make_loader
from amago_like.trajectory import build_rl2s
from tests.support import collate, random_trajectory

FIELDS = ("rl2s", "rews", "dones", "actions", "time_idxs")


def numbered(episode, length):
    """Observations are (episode, step, length); action t earns t."""
    steps = np.arange(length + 1)
    obs = np.stack([np.full_like(steps, episode), steps, np.full_like(steps, length)], -1)
    return Trajectory({"x": obs}, build_rl2s(steps[:-1], np.ones((length, 1))), terminated=True)


def dataset(root, mode="none", window=8, **options):
    made = DiskTrajDataset(root, "d", **options)
    made.configure(100, window, mode, has_edit_rights=True)
    return made


def episodes_in(data):
    return set(data.sample_batch(BatchSize(3000), 0).obs["x"][:, 0, 0].tolist())


def fill(data, episodes, save_as="traj", sole_reader=True):
    with data.open_writer(save_as, sole_reader) as writer:
        for episode in episodes:
            writer.write([numbered(episode, 3)])
            data.on_end_of_collection()


@pytest.mark.parametrize("mode", ["none", "left", "right", "both"])
@pytest.mark.parametrize(("save_as", "cache_bytes"), [("traj", 2**30), ("traj", 0), ("npz", 2**30)])
def test_windows_are_consecutive_steps_of_one_live_episode(tmp_path, mode, save_as, cache_bytes):
    data = dataset(tmp_path, mode, dset_max_size=32, cache_bytes=cache_bytes)
    lengths = [1, 2, 8, 9, 20, 999] * 10
    with data.open_writer(save_as, True) as writer:
        for episode, length in enumerate(lengths):
            writer.write([numbered(episode, length)])
            data.on_end_of_collection()
    batch, seen = data.sample_batch(BatchSize(1500), seed=1), set()
    for row, length in enumerate(batch.lengths):
        episode, steps, total = batch.obs["x"][row, : length + 1].numpy().T
        assert 1 <= length <= 8 and len(set(episode)) == 1 and episode[0] >= 60 - 32
        assert (np.diff(steps) == 1).all()
        assert (batch.time_idxs[row, : length + 1, 0].numpy() == steps).all()
        assert (batch.rews[row, :length, 0].numpy() == steps[:-1]).all()
        assert (batch.dones[row, :length, 0].numpy() == (steps[1:] == total[0])).all()
        seen |= {(total[0], step) for step in steps}
    assert {(total, step) for total in (1, 2, 8, 9, 20) for step in range(total + 1)} <= seen


def test_the_fast_path_builds_the_batch_that_collating_would(tmp_path):
    data, trajectories = dataset(tmp_path), [numbered(0, 2), numbered(1, 7)]
    trajectories[1].terminated, trajectories[1].start_time = False, 30
    data.open_writer("traj", True).write(trajectories)
    fast = data.sample_batch(BatchSize(10), 0)
    slow = collate([trajectories[episode] for episode in fast.obs["x"][:, 0, 0]])
    assert torch.equal(fast.obs["x"], slow.obs["x"])
    assert all(torch.equal(getattr(fast, name), getattr(slow, name)) for name in FIELDS)
    assert 40 <= data.sample_batch(BatchSize(None, 40), 0).lengths.sum() < 47


@pytest.mark.parametrize("save_as", ["traj", "npz"])
@pytest.mark.parametrize("sole_reader", [True, False])
def test_the_oldest_go_first_and_protected_ones_stay(tmp_path, save_as, sole_reader):
    data = dataset(tmp_path, dset_max_size=48)
    with TrajectoryWriter(data.protected_path, "npz-compressed") as writer:
        writer.write([numbered(-1, 3)])
    fill(data, range(120), save_as, sole_reader)
    data.on_end_of_collection()
    assert episodes_in(data) == {-1, *range(72, 120)}
    assert 48 <= len(read_trajectories(data.fifo_path)) <= 48 + 3
    reopened = dataset(tmp_path, dset_max_size=48)
    reopened.on_end_of_collection()
    assert episodes_in(reopened) == episodes_in(data)
    data.delete()
    assert episodes_in(data) == {-1} and not Path(data.fifo_path).exists()


def test_bytes_can_bound_the_buffer_and_the_cache(tmp_path):
    each = 4 * (3 * 8 + 2 * 4)
    data = dataset(tmp_path, dset_max_bytes=10 * each, cache_bytes=4 * each)
    fill(data, range(30))
    assert episodes_in(data) == set(range(20, 30))
    assert data.store.cached_bytes <= 4 * each


def test_training_waits_for_more_than_the_minimum_and_eviction_for_the_right(tmp_path):
    data = dataset(tmp_path, dset_max_size=1, dset_min_size=2)
    data.has_edit_rights = False
    fill(data, range(2))
    assert not data.ready_for_training
    fill(data, [2])
    assert data.ready_for_training and len(read_trajectories(data.fifo_path)) == 3


def test_fresh_data_is_sampled_before_it_is_written(tmp_path):
    data = dataset(tmp_path)
    writer = data.open_writer("traj", True)
    writer.write([numbered(5, 3)])
    assert episodes_in(data) == {5} and not read_trajectories(data.fifo_path)
    writer.flush()
    data.on_end_of_collection()
    assert len(data.store) == len(read_trajectories(data.fifo_path)) == 1


def test_bad_files_are_skipped_with_one_warning_each_and_never_deleted(tmp_path):
    data = dataset(tmp_path, dset_max_size=4)
    fill(data, [0])
    fifo, not_finite = Path(data.fifo_path), numbered(-1, 3)
    not_finite.rl2s[1, 0] = np.nan
    before = set(fifo.iterdir())
    for foreign in (random_trajectory(3), not_finite):
        with TrajectoryWriter(fifo) as writer:
            writer.write([foreign])
    for name in ("notes.txt", "env_00000000_1.0.npz", "env_00000000_2.0.safetensors", "old.traj"):
        (fifo / name).write_bytes(b"not a trajectory")
    (fifo / "folder").mkdir()
    bad = set(fifo.iterdir()) - before
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fill(data, range(1, 20))
    assert sorted(str(w.message).split()[0] for w in caught) == sorted(map(str, bad))
    assert episodes_in(data) == set(range(16, 20)) and bad <= set(fifo.iterdir())


@pytest.mark.parametrize("save_as", ["traj", "npz"])
def test_files_that_vanish_or_rot_under_a_reader_are_passed_over(tmp_path, save_as):
    data = dataset(tmp_path, dset_max_size=4, cache_bytes=0)
    fill(data, range(4), save_as)
    files = sorted(Path(data.fifo_path).iterdir(), key=lambda path: path.name.split("_")[2])
    files[0].unlink()
    files[1].unlink()
    files[2].write_bytes(b"rot")
    with pytest.warns(AmagoWarning) as caught:
        assert episodes_in(data) == {3}
    assert len(caught) == 2
    files[3].unlink()
    with pytest.raises(RunError, match="no trajectories"):
        episodes_in(data)


class Vandal(Relabeler):
    def __init__(self):
        self.calls = 0

    def relabel(self, traj):
        traj.rews += 100
        traj.obs["y"] = traj.obs.pop("x")
        return traj


def test_a_relabeler_gets_a_private_copy_at_every_load(tmp_path):
    data = dataset(tmp_path, relabeler=Vandal())
    fill(data, [0])
    batch = data.sample_batch(BatchSize(5), 0)
    assert list(batch.obs) == ["y"] and (batch.rews[..., 0] == torch.tensor([100, 101, 102])).all()


@pytest.mark.parametrize("relabeler", [None, lambda traj: traj])
def test_batch_k_follows_from_the_seed_with_or_without_workers(tmp_path, relabeler):
    data = dataset(tmp_path, relabeler=relabeler)
    fill(data, range(50))

    def episodes(seed, numbers, workers=0):
        loader = make_loader(data, BatchSize(6), seed, numbers, workers)
        return [batch.obs["x"][:, 0, 0].tolist() for _ in range(2) for batch in loader]

    two_passes = episodes(0, range(3))
    assert len({tuple(batch) for batch in two_passes}) == 6
    assert episodes(0, range(3), workers=2) == two_passes != episodes(1, range(3))
    assert episodes(0, range(2, 4)) == two_passes[2:]


def test_long_trajectories_can_be_weighted_by_their_windows(tmp_path):
    data = dataset(tmp_path, weight_by_length=True)
    data.open_writer("traj", True).write([numbered(0, 2), numbered(1, 8), numbered(2, 48)])
    shares = data.sample_batch(BatchSize(4000), 0).obs["x"][:, 0, 0].bincount() / 4000
    assert shares.tolist() == pytest.approx([1 / 8, 1 / 8, 6 / 8], abs=0.02)
    assert len(data.sample_batch(BatchSize(None, 1), 0).lengths) == 4
