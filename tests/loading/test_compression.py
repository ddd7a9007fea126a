"""Files of frames are small, and give back every byte."""

import json
import shutil

import gymnasium as gym
import numpy as np
import pytest
from safetensors import safe_open

from amago_like.errors import FormatError
from amago_like.loading import BatchSize, DiskTrajDataset, TrajectoryWriter, read_trajectories
from amago_like.loading.formats import inspect_file
from amago_like.trajectory import Trajectory, build_rl2s
from tests.formats.write import sample_frames
from tests.support import ROOT, fingerprint, random_trajectory, stored


def written(folder, trajectories):
    with TrajectoryWriter(folder) as writer:
        writer.write(trajectories)
    return max(folder.iterdir(), key=lambda path: path.name.rpartition("_")[2])


def version_of(path):
    with safe_open(path, "np") as file:
        return file.metadata()["amago_like_trajectories"]


def test_any_range_of_rows_is_read_alone(tmp_path):
    shard = inspect_file(path := written(tmp_path, episodes := sample_frames()))
    assert version_of(path) == "2" and 20 * path.stat().st_size < shard.nbytes
    assert list(map(fingerprint, read_trajectories(path))) == list(map(fingerprint, episodes))
    frames, rl2s = (
        np.concatenate(parts)
        for parts in zip(*((one.obs["camera"], one.rl2s) for one in episodes), strict=True)
    )
    for start in range(len(frames)):
        for stop in range(start + 1, len(frames) + 1):
            rows = shard.rows(start, stop)
            assert np.array_equal(rows["obs/camera"], frames[start:stop])
            assert np.array_equal(rows["rl2s"], rl2s[start:stop]) and rows["rl2s"].flags.writeable


def test_what_does_not_shrink_stays_in_the_first_format(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(4, 500), dtype=np.uint8)
    for number, obs in enumerate([{"noise": noise}, {"zeros": np.zeros((4, 3))}]):
        one = Trajectory(obs, random_trajectory(3).rl2s)
        assert version_of(written(tmp_path / str(number), [one])) == "1"


@pytest.mark.parametrize("value", [1, 0.5])
def test_a_wide_action_takes_a_few_bytes(tmp_path, value):
    actions = np.zeros((40, 100_000), np.float32)
    actions[np.arange(40), np.arange(40) * 2500] = actions[::3, -1] = value
    one = Trajectory({"x": np.zeros((41, 1))}, build_rl2s(np.arange(40.0) - 1, actions))
    assert (path := written(tmp_path, [one])).stat().st_size < 4000
    assert fingerprint(*read_trajectories(path)) == fingerprint(one)
    with safe_open(path, "np") as file:
        assert ("action_indices" in json.loads(file.metadata()["compressed"])["columns"]) == (
            value == 1
        )


def test_a_buffer_of_both_formats_gives_the_same_batches_from_disk_and_memory(tmp_path):
    fifo = tmp_path / "run/buffer/fifo"
    shutil.copytree(ROOT / "tests/formats/v2/trajectories/frames", fifo)
    noisy = sample_frames()[0]
    noisy.obs["camera"][:] = np.random.default_rng(0).integers(256, size=noisy.obs["camera"].shape)
    written(fifo, [noisy])
    assert sorted(map(version_of, fifo.iterdir())) == ["1", "2"]
    batches = []
    for cache in (0, 1 << 30):
        data = DiskTrajDataset(tmp_path, "run", cache_bytes=cache)
        data.configure(1, 3, "none", True)
        batches.append(data.sample_batch(BatchSize(30, 1), seed=0))
        assert len(data.store) == 3
    assert batches[0].obs["camera"].equal(batches[1].obs["camera"])
    assert batches[0].rl2s.equal(batches[1].rl2s)


def test_a_flipped_bit_is_noticed_even_in_one_window(tmp_path):
    path = written(tmp_path, sample_frames())
    with safe_open(path, "np") as file:
        blocks = file.get_tensor("blocks/obs/camera").tobytes()
    data = bytearray(path.read_bytes())
    data[data.index(blocks) + 40] ^= 4
    path.write_bytes(data)
    with pytest.raises(FormatError, match="is damaged"):
        read_trajectories(path)


def test_a_small_file_that_unpacks_to_too_much_is_refused_unread(tmp_path):
    with pytest.raises(FormatError, match="unpacks to .* the limit is 100,000"):
        inspect_file(written(tmp_path, sample_frames()), max_bytes=100_000)


def minigrid_pixels():
    from minigrid.wrappers import ImgObsWrapper, RGBImgPartialObsWrapper

    return ImgObsWrapper(RGBImgPartialObsWrapper(gym.make("MiniGrid-DoorKey-8x8-v0")))


@pytest.mark.extras
@pytest.mark.parametrize("env", ["ALE/Breakout-v5", "MiniGrid-DoorKey-8x8-v0", minigrid_pixels])
def test_real_frames_take_a_fifth_of_the_disk_at_most(experiment, env):
    options = {"parallel_actors": 1, "train_timesteps_per_epoch": 300, "val_interval": None}
    run = experiment(make_train_env=env, **options)
    run.collect_new_training_data()
    run.train_envs.close_open_trajectories()
    run.flush_trajectories()
    files = list((run.folder.path / "buffer/fifo").iterdir())
    assert sum(map(len, stored(run.folder.path))) == 300
    assert sum(5 * path.stat().st_size - inspect_file(path).nbytes for path in files) < 0
