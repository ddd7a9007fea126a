import io
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.numpy

from amago_like.errors import ConfigError, FormatError
from amago_like.loading import TrajectoryWriter, load_traj_from_disk, read_trajectories
from amago_like.loading.formats import inspect_file
from tests.support import fingerprint, random_trajectory

FORMATS = ["traj", "npz", "npz-compressed"]


def write(folder, trajectories, save_as):
    with TrajectoryWriter(folder, save_as) as writer:
        writer.write(trajectories)
    return sorted(folder.iterdir())


@pytest.mark.parametrize("save_as", FORMATS)
def test_everything_about_a_trajectory_survives(tmp_path, save_as):
    originals = [
        random_trajectory(n, seed=n, terminated=n == 1, truncated=n == 4, start_time=n - 1)
        for n in (1, 4, 9)
    ]
    for n, trajectory in enumerate(originals):
        trajectory.env_name, trajectory.weights_version = f"../é_{n}/<b>", n
        trajectory.obs["a/pixels"] = np.full((len(trajectory) + 1, 2, 2), n, np.uint8)
        trajectory.extras["log_prob"] = np.arange(len(trajectory), dtype=np.float32)
    assert len(write(tmp_path, originals, save_as)) == (1 if save_as == "traj" else 3)
    for original, back in zip(originals, read_trajectories(tmp_path), strict=True):
        assert fingerprint(back) == fingerprint(original)
        assert (back.env_name, back.weights_version) == (
            original.env_name,
            original.weights_version,
        )
        assert (back.extras["log_prob"] == original.extras["log_prob"]).all()


def amago_arrays():
    """Two transitions from the middle of an episode, laid out as AMAGO writes them."""
    return {
        "_OBS_KEY_observation": np.float32([[1], [2], [3]]),
        "rl2s": np.float32([[0.5, 0, 1], [7, 1, 0], [8, 0, 1]]),
        "time_idxs": np.int64([[4], [5], [6]]),
        "actions": np.float32([[1, 0], [0, 1]]),
        "rews": np.float32([[7], [8]]),
        "dones": np.array([[False], [True]]),
    }


def test_amagos_layout_is_read_and_written(tmp_path):
    theirs = tmp_path / "CartPole-v1_3fa94c1e_1718000000.123456.npz"
    np.savez(theirs, **amago_arrays())
    frozen = load_traj_from_disk(theirs)
    assert frozen.rl2s[0].tolist() == [0.5, 0, 1] and frozen.time_idxs[0] == 4
    (ours,) = write(tmp_path / "again", read_trajectories(theirs), "npz")
    assert ours.name.split("_")[0] == "CartPole-v1" and ours.name.count("_") == 2
    with np.load(ours) as written:
        for name, array in amago_arrays().items():
            assert written[name].dtype == array.dtype and (written[name] == array).all()


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickles_are_refused_without_being_run(tmp_path):
    bomb = Bomb(tmp_path / "exploded")
    (tmp_path / "a.traj").write_bytes(pickle.dumps(bomb))
    (tmp_path / "b.npz").write_bytes(pickle.dumps(bomb))
    np.savez(tmp_path / "c.npz", **amago_arrays() | {"rews": np.array([bomb, bomb], object)})
    for name, reason in [("a.traj", "pickle"), ("b.npz", "damaged"), ("c.npz", "pickled")]:
        with pytest.raises(FormatError, match=reason):
            read_trajectories(tmp_path / name)
    assert not bomb.path.exists()


def test_sizes_are_checked_before_anything_is_loaded(tmp_path):
    np.savez_compressed(tmp_path / "big.npz", **amago_arrays(), filler=np.zeros(10**6))
    with pytest.raises(FormatError, match="unpacks to 8,00"):
        inspect_file(tmp_path / "big.npz", max_bytes=10**5)
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (10**12,)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "liar.npz", "w") as archive:
        archive.writestr("rl2s.npy", header.getvalue())
    with pytest.raises(FormatError, match="shorter than its header"):
        inspect_file(tmp_path / "liar.npz")


def test_a_newer_format_is_refused_by_name(tmp_path):
    newer = tmp_path / "new.safetensors"
    safetensors.numpy.save_file({"x": np.zeros(1)}, newer, {"amago_like_trajectories": "3"})
    with pytest.raises(FormatError, match="new.safetensors has format version 3.*Upgrade"):
        read_trajectories(newer)


@pytest.mark.parametrize("save_as", FORMATS)
def test_damage_anywhere_in_a_file_gives_a_format_error_or_a_trajectory(tmp_path, save_as):
    (path,) = write(tmp_path, [random_trajectory(5)], save_as)
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for trial in range(300):
        damaged = bytearray(whole[: rng.integers(len(whole))] if trial % 3 == 0 else whole)
        if trial % 3:
            damaged[rng.integers(len(whole))] = rng.integers(256)
        path.write_bytes(damaged)
        try:
            assert [len(trajectory) for trajectory in read_trajectories(path)] == [5]
        except FormatError:
            refused += 1
    assert refused > 100


def test_rows_zeroed_by_a_power_cut_are_noticed(tmp_path):
    (path,) = write(tmp_path, [random_trajectory(50)], "traj")
    path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    with pytest.raises(FormatError, match="checksum"):
        read_trajectories(path)


def test_notes_of_any_length_come_back_with_their_own_trajectories(tmp_path):
    notes = [{"a": np.ones((2, 3))}, {}, {"a": np.zeros((1, 3)), "b/c": np.arange(4)}]
    with TrajectoryWriter(tmp_path) as writer:
        for own in notes:
            writer.write([random_trajectory(3, notes=own)])
    np.testing.assert_equal([trajectory.notes for trajectory in read_trajectories(tmp_path)], notes)
    with pytest.raises(ConfigError, match="Only the format 'traj'"):
        TrajectoryWriter(tmp_path, "npz").write([random_trajectory(3, notes=notes[0])])
