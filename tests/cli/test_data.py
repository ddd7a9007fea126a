import json
import shutil

import numpy as np
import pytest

from amago_like.cli import main
from amago_like.loading import TrajectoryWriter, read_trajectories
from amago_like.loading.formats import time_in_name
from tests.support import fingerprint, random_trajectory, stored


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def data(*arguments):
    return main(["data", *map(str, arguments)])


def write(folder, trajectories, save_as="traj"):
    with TrajectoryWriter(folder, save_as) as writer:
        writer.write(trajectories)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def everything_in(folder):
    return [
        (
            *fingerprint(t),
            t.env_name,
            t.weights_version,
            {k: v.tolist() for k, v in t.extras.items()},
        )
        for t in read_trajectories(folder)
    ]


def test_a_run_its_buffer_and_its_files_are_counted_alike(experiment, capsys):
    run = experiment(epochs=1, train_batches_per_epoch=0, val_interval=None)
    run.learn()
    trajectories = stored(run.folder.path)
    for inner in ("", "buffer", "buffer/fifo"):
        assert data(run.folder.path / inner, "--json") == 0
        facts = json.loads(capsys.readouterr().out)
        assert facts["trajectories"] == len(trajectories) > 0 and not facts["bad_files"]
        assert facts["steps"] == sum(map(len, trajectories))
        assert facts["bytes"] == sum(map(len, contents(run.folder.path / "buffer").values()))
        mean = np.mean([t.rews.sum() for t in trajectories])
        assert facts["return"]["mean"] == pytest.approx(mean, abs=1e-5)


def test_pieces_of_episodes_and_bad_files_are_told_apart(tmp_path, capsys):
    whole, piece = random_trajectory(4), random_trajectory(2, start_time=7, env_name="Other")
    piece.rl2s[0, 0] = 100  # the reward before it began
    write("b/fifo", [whole])
    write("b/protected", [piece], "npz")
    (sound,) = (tmp_path / "b/fifo").iterdir()
    flipped = bytearray(sound.read_bytes())
    flipped[-1] ^= 1
    sound.with_name("flipped.safetensors").write_bytes(flipped)
    for name in ("empty.npz", "old.traj", ".young.partial"):
        sound.with_name(name).touch()
    sound.with_name("link.npz").symlink_to("nowhere")

    assert data("b", "--json") == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["length"] == {"min": 2, "median": 3, "mean": 3, "max": 4}
    assert facts["episode_return"]["mean"] == pytest.approx(whole.rews.sum())
    assert facts["envs"]["Other"]["return"]["mean"] == pytest.approx(piece.rews.sum())
    assert [part["steps"] for part in facts["folders"].values()] == [4, 2]
    assert data("b") == 0
    text = capsys.readouterr().out
    assert "2 sound, 4 bad" in text and "checksum" in text and "pickle" in text
    assert data("b", "--convert", "npz", "--out", "copy") == 0
    assert capsys.readouterr().err.count("It is not copied") == 4


def test_a_round_trip_through_every_format_keeps_all_and_its_order(tmp_path):
    def some(lengths, **fields):
        return [random_trajectory(n, extras={"x": np.arange(n)}, **fields) for n in lengths]

    write("0/buffer/fifo", some(range(20, 3, -1), env_name="z_z", weights_version=3))
    write("0/buffer/fifo", some(range(1, 18), terminated=False, truncated=True, start_time=2))
    write("0/buffer/protected", some([5, 4]))
    before = contents(tmp_path / "0")
    for step, target in enumerate(["npz", "npz-compressed", "traj"]):
        assert data(step, "--convert", target, "--out", step + 1) == 0
    for part in ("buffer/fifo", "buffer/protected"):
        assert everything_in(f"3/{part}") == everything_in(f"0/{part}")
    assert contents(tmp_path / "0") == before
    old, new = ([time_in_name(p.name) for p in tmp_path.glob(f"{n}/*/fifo/*")] for n in "03")
    assert len(new) == 17 and max(new) == pytest.approx(max(old), abs=1e-4, rel=0)


def test_unlike_files_are_not_merged_and_one_that_is_never_evicted_stays_so(tmp_path):
    trajectories = [random_trajectory(2, "box" if n == 5 else "discrete", n) for n in range(32)]
    trajectories[7].obs["observation"] = np.asfortranarray(trajectories[7].obs["observation"])
    write("files", trajectories, "npz")
    shutil.copy(next((tmp_path / "files").iterdir()), "files/demo.npz")
    assert data("files", "--convert", "traj", "--out", "copy") == 0
    assert everything_in("copy") == everything_in("files")
    (kept,) = (path for path in (tmp_path / "copy").iterdir() if time_in_name(path.name) is None)
    assert everything_in(kept) == everything_in("files/demo.npz")


def test_what_a_copy_lacks_is_named(tmp_path, capsys):
    write("b/fifo", [random_trajectory(3, notes={"memory": np.ones(2)})])
    assert data("b", "--convert", "traj", "--out", "same") == 0
    assert not capsys.readouterr().err and "memory" in read_trajectories("same/fifo")[0].notes
    (tmp_path / "b/latents").mkdir()
    assert data("b", "--convert", "npz", "--out", "less") == 0
    error = capsys.readouterr().err
    assert "cannot hold notes" in error and "memory" in error and "latents" in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere", "does not exist"),
        ("taken", "no trajectory files"),
        ("taken/file", "is not a folder"),
        ("b --convert npz", "go together"),
        ("b --out new", "go together"),
        ("b --convert csv --out new", "invalid choice"),
        ("b --convert npz --out taken", "not empty"),
        ("b --convert npz --out taken/file", "Cannot write"),
        ("b --convert npz --out b/protected", "never changed"),
        ("idle --convert npz --out new", "no sound trajectories"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_no_file(tmp_path, capsys, arguments, message):
    write("b/fifo", [random_trajectory(3)])
    (tmp_path / "idle/fifo").mkdir(parents=True)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/file").touch()
    before = contents(tmp_path)
    assert data(*arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and contents(tmp_path) == before and not list(tmp_path.glob("new/*"))
