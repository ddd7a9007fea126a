"""The buffer, the window sampler, and episodes that are sampled before they end."""

import dataclasses
import random
import shutil
import sys
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces

from amago_like.envs import AMAGOEnv, EnvPool
from amago_like.envs.vector.group import EnvGroup
from amago_like.errors import AmagoWarning
from amago_like.loading import (
    MAGIC_PAD_VAL,
    BatchSize,
    DoNothingDataset,
    MixtureOfDatasets,
    TrajectoryWriter,
    read_trajectories,
)
from amago_like.loading.batch import window_bounds
from amago_like.loading.formats import inspect_file
from amago_like.loading.replay.buffer import RowBuffer
from amago_like.loading.replay.mirror import DeviceMirror
from amago_like.loading.replay.states import MEMORY, StateTable
from tests.loading.test_disk import dataset, fill, numbered
from tests.methods.presets import PPO
from tests.probes import Counter


def lines_run(function):
    """A measure of work in Python that does not depend on the machine."""
    count, before = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


def holding(root, lengths, **options):
    data = dataset(root, **options)
    data.open_writer("traj", True).write([numbered(*pair) for pair in enumerate(lengths)])
    return data


@pytest.mark.parametrize("mirrored_bytes", [None, 20_000, 10**6])
def test_rows_survive_growth_and_reuse_and_evicted_ones_are_used_again(mirrored_bytes):
    buffer, held, rng = RowBuffer(), [], np.random.default_rng(0)
    for number in range(1500):
        if number == 5 and mirrored_bytes:
            buffer.mirror = DeviceMirror(torch.device("cpu"), mirrored_bytes)
        count = int(rng.integers(1, 50))
        held.append((buffer.insert({"x": np.full((count, 2), number)}), count, number))
        if number % 7 == 0:
            starts, _, numbers = np.array(held).T
            assert buffer.gather(starts, ["x"])["x"][:, 0].tolist() == numbers.tolist()
        if len(held) > 100:
            buffer.free(*held.pop(1)[:2])  # the first stays, as a protected file does
    assert all((buffer.read("x", at, at + count) == number).all() for at, count, number in held)
    rows = np.array([[held[-1][0], 0]])
    assert buffer.gather(rows, ["x"])["x"][..., 0].tolist() == [[1499, MAGIC_PAD_VAL]]
    assert max(at + count for at, count, _ in held) < 1.5 * 100 * 25


@pytest.mark.parametrize("cache_bytes", [10**6, 500])
@pytest.mark.parametrize("mirrored_bytes", [10**6, 300, 0])
def test_a_mirrored_buffer_gives_the_same_batches(tmp_path, cache_bytes, mirrored_bytes):
    batches = []
    for name in ("arrays", "tensors"):
        data = dataset(tmp_path / name, cache_bytes=cache_bytes)
        fill(data, range(2))
        if name == "tensors":
            assert data.gather_on(torch.device("cpu"), mirrored_bytes)
            data.sample_batch(BatchSize(30), 0)
        fill(data, range(2, 9))
        batches.append(vars(data.sample_batch(BatchSize(30), 0)))
    torch.testing.assert_close(*batches)


@pytest.mark.parametrize("size", [BatchSize(20), BatchSize(None, 300), BatchSize(None, 1)])
@pytest.mark.parametrize("mode", ["none", "both", "clamped"])
def test_each_window_takes_two_uniforms_of_the_seed(tmp_path, size, mode):
    lengths = [3, 30, 8, 1, 12]
    data, uniform = holding(tmp_path, lengths, mode=mode), random.Random(7).random

    def draw():
        episode = int(uniform() * len(lengths))
        start, stop = window_bounds(lengths[episode], 8, mode, uniform())
        return episode, start, stop - start

    expected = size.fill(draw, lambda window: window[2])
    for _ in range(2):
        batch = data.sample_batch(size, 7)
        assert (
            list(zip(*batch.obs["x"][:, 0, :2].T.tolist(), batch.lengths, strict=True)) == expected
        )


def test_work_depends_on_neither_the_windows_nor_the_lengths_nor_the_buffer(tmp_path):
    def work(name, lengths, rows, **options):
        data = holding(tmp_path / name, lengths, **options)
        data.sample_batch(BatchSize(rows), 0)
        return lines_run(lambda: data.sample_batch(BatchSize(rows), 1))

    few = work("few", [5] * 20, 4)
    assert work("many", [5] * 900, 400) == few
    assert work("one long", [5] * 900 + [100_000], 400, weight_by_length=True) < 1.5 * few


def test_an_epochs_refresh_does_not_grow_with_the_buffer(tmp_path):
    def work(size):
        data = dataset(tmp_path / str(size), dset_max_size=size, weight_by_length=True)
        writer = data.open_writer("traj", True)

        def epoch():
            writer.write([numbered(0, 3), numbered(1, 90)])
            data.on_end_of_collection()
            data.sample_batch(BatchSize(4), 0)

        for _ in range(size):
            epoch()
        return np.median([lines_run(epoch) for _ in range(21)])

    assert work(600) < 1.2 * work(200)


@pytest.mark.parametrize("lengths", [[2, 8, 16, 400], [8, 10, 12, 16]])
def test_weights_follow_the_lengths_through_eviction_and_across_folders(tmp_path, lengths):
    data = holding(tmp_path, [900] * (lengths[0] == 2), dset_max_size=3, weight_by_length=True)
    with data.open_writer("traj", True) as writer:
        writer.write([numbered(episode, lengths[episode]) for episode in range(3)])
    with type(writer)(data.protected_path) as protected:
        protected.write([numbered(3, lengths[3])])
    data.on_end_of_collection()
    weights = np.maximum(lengths, 8)
    shares = data.sample_batch(BatchSize(20_000), 0).obs["x"][:, 0, 0].bincount() / 20_000
    assert shares.tolist() == pytest.approx(weights / weights.sum(), rel=0.15)


def test_files_that_were_read_before_the_env_was_known_take_its_dtypes(tmp_path):
    data = dataset(tmp_path)
    fill(data, range(2))
    box = spaces.Box(0, 9, (3,), np.float32)
    data.expect_spaces(spaces.Dict(obs=spaces.Dict(x=box), rl2=spaces.Box(0, 9, (2,), np.float32)))
    assert data.sample_batch(BatchSize(4), 0).obs["x"].dtype == torch.float32
    assert data.sample_random_trajectory().obs["x"].dtype == torch.int64


def test_a_resumed_run_is_warned_of_a_lost_buffer_unless_it_keeps_none(tmp_path, experiment):
    data = dataset(tmp_path)
    fill(data, range(2))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        data.on_resume()
        experiment(*PPO).dataset.on_resume()
    shutil.rmtree(data.fifo_path)
    for one in (data, MixtureOfDatasets([DoNothingDataset(), data], [0.5, 0.5])):
        with pytest.warns(AmagoWarning, match="missing or empty"):
            one.on_resume()


def counters(data, *lengths, sole_reader=True):
    makers = [
        lambda tag=tag, own=own: AMAGOEnv(Counter(own, tag)) for tag, own in enumerate(lengths)
    ]
    envs = EnvPool(EnvGroup(makers), 0, writer=data.open_writer("traj", sole_reader))
    envs.reset()
    return envs


def collect(data, envs, steps):
    for _ in range(steps):
        envs.step(np.zeros((envs.num_envs, 1), np.int64))
    envs.save_finished_trajs()
    envs.writer.flush()
    return data.on_end_of_collection()


def transitions(trajectories):
    return sorted(tuple(obs) for one in trajectories for obs in one.obs["observation"][1:].tolist())


@pytest.mark.parametrize("sole_reader", [True, False])
def test_every_step_can_be_sampled_at_once_and_is_held_once(tmp_path, sole_reader):
    data = dataset(tmp_path, sample_open_episodes=True, weight_by_length=True)
    envs = counters(data, (3, 5, 8), (20, 2), (10**9,), sole_reader=sole_reader)
    for steps in (1, 2, 0, 5, 12, 1, 9, 7):
        collect(data, envs, steps)
        places = map(data.store.locate, range(len(data.store)))
        held = transitions(shard.trajectory(index) for shard, index in places)
        assert len(held) == len(set(held)) == 3 * envs.steps
        batch, seen = data.sample_batch(BatchSize(400), 0), set()
        for row, length in enumerate(batch.lengths):
            obs = batch.obs["observation"][row, : length + 1]
            assert len(obs[:, :2].unique(dim=0)) == 1 and (obs[:, 2].diff() == 1).all()
            assert torch.equal(obs[:, 2], batch.time_idxs[row, : length + 1, 0].float())
            assert torch.equal(obs[1:, 2], batch.rews[row, :length, 0])
            tag, episode, last = map(int, obs[-1])
            ends = tag < 2 and last == [(3, 5, 8), (20, 2)][tag][episode % (3 - tag)]
            assert batch.dones[row, :length].sum() == ends
            seen |= set(map(tuple, obs[1:].tolist()))
        assert seen == set(held)
    on_disk = read_trajectories(data.fifo_path)
    assert all(one.terminated and one.start_time == 0 for one in on_disk)
    assert len(transitions(on_disk)) == (2 * 16 + 3) + 22


def test_an_endless_episode_costs_each_epoch_alike(tmp_path):
    data = dataset(tmp_path, sample_open_episodes=True, dset_min_size=2)
    envs, starts, ready = counters(data, (10**9,)), [], []
    for _ in range(100):
        assert collect(data, envs, 8)["Open Episodes"] == 1
        starts.append(data.store.open.shards[0].row)
        ready.append(data.ready_for_training)
    assert ready == [False] + [True] * 99
    assert np.count_nonzero(np.diff(starts)) == 6  # it moves only as it doubles, from 16 to 1024
    envs.step(np.zeros((1, 1), np.int64))
    _, new_steps = envs._recorder.take_new_steps([""])
    assert (new_steps[0].start_time, len(new_steps[0])) == (800, 1)


def test_open_episodes_go_on_after_the_buffer_is_deleted(tmp_path):
    data = dataset(tmp_path, sample_open_episodes=True)
    envs = counters(data, (10**9,))
    collect(data, envs, 5)
    data.delete()
    collect(data, envs, 2)
    assert data.sample_batch(BatchSize(1), 0).time_idxs.flatten().tolist() == [5, 6, 7]


@pytest.mark.parametrize("sampled", [True, False])
def test_a_run_learns_from_an_endless_env_only_if_open_episodes_are_sampled(experiment, sampled):
    settings = (f"DiskTrajDataset.sample_open_episodes = {sampled}", "Counter.lengths = (10000,)")
    run = experiment(*settings, make_train_env=Counter, val_interval=None, epochs=2)
    run.learn()
    assert run.outcome["gradient_steps"] == 8 * sampled


@pytest.mark.parametrize("cache_bytes", [10**6, 0])
@pytest.mark.parametrize(
    ("key", "shape", "dtype"),
    [("x", (3,), "f4"), ("observation", (2, 3), "f4"), ("observation", (3,), "?")],
)
def test_a_relabeler_gets_fresh_steps_unchanged_whatever_the_files_hold(
    tmp_path, key, shape, dtype, cache_bytes
):
    data = dataset(
        tmp_path, relabeler=lambda traj: traj, sample_open_episodes=True, cache_bytes=cache_bytes
    )
    (tmp_path / "d/buffer/protected").mkdir(parents=True)
    with TrajectoryWriter(data.protected_path) as writer:
        writer.write([dataclasses.replace(numbered(0, 1), obs={key: np.ones((2, *shape), dtype)})])
    assert len(data.store) == 1
    envs = counters(data, (5,))
    for steps in (2, 1, 4, 2):
        collect(data, envs, steps)
    places = map(data.store.locate, (0, 2))  # the ended episode and the open one
    held = transitions(shard.trajectory(index) for shard, index in places)
    assert held == [(0, step // 5, 1 + step % 5) for step in range(9)]


@pytest.mark.parametrize("save_as", ["traj", "npz"])
def test_stored_states_are_read_without_the_observations(tmp_path, save_as):
    frames, states = np.zeros((4, 10**6), np.uint8), np.ones((3, 2), np.float16)
    with TrajectoryWriter(tmp_path, save_as) as writer:
        writer.write(
            [dataclasses.replace(numbered(0, 3), obs={"x": frames}, extras={MEMORY: states})]
        )
    shard = inspect_file(next(tmp_path.iterdir()))
    tracemalloc.start()
    try:
        assert StateTable(2, tmp_path).first_states(shard).sum() == 6
        assert tracemalloc.get_traced_memory()[1] < frames.nbytes / 4
    finally:
        tracemalloc.stop()
