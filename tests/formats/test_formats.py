"""What each release stored must open, whole, in this one. See write.py."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

from amago_like import Experiment, load_config, train
from amago_like.errors import AmagoWarning
from amago_like.loading import read_trajectories
from amago_like.report.runs import read_run
from tests.formats.write import behaviour, sample_frames, sample_trajectories
from tests.methods.presets import METHODS
from tests.support import fingerprint, metric_rows, summary

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def test_there_are_files_to_open():
    assert RELEASES


@every_release
@pytest.mark.parametrize("form", ["traj", "npz", "npz-compressed"])
def test_trajectories_open_whole(release, form):
    found = read_trajectories(release / "trajectories" / form)
    assert list(map(fingerprint, found)) == list(map(fingerprint, sample_trajectories()))
    assert (found[1].weights_version, found[1].env_name) == (3, "Noise")
    assert found[1].extras["x"].tolist() == [0, 1, 2]


def test_compressed_frames_open_whole():
    found = read_trajectories(Path(__file__).parent / "v2/trajectories/frames")
    assert list(map(fingerprint, found)) == list(map(fingerprint, sample_frames()))


@every_release
@pytest.mark.parametrize("method", METHODS)
def test_a_run_acts_is_read_and_resumes(release, method, tmp_path):
    expected = json.loads((release / "expected.json").read_text())[method]
    run = Path(shutil.copytree(release / method, tmp_path / method))
    for place in (run, run / "export"):
        found = behaviour(place, method)
        assert found["weights"] == pytest.approx(expected["weights"], rel=1e-5)
        np.testing.assert_allclose(found["actions"], expected["actions"], atol=1e-3)
    read, before = read_run(run, method), summary(run)
    assert not read.problems and read.final_score == before["score"] and read.series["val/Score"]

    load_config(run / "ckpts/settings.gin")
    with warnings.catch_warnings():
        warnings.simplefilter("error", AmagoWarning)
        warnings.filterwarnings("ignore", "Settings have changed")
        with Experiment(run_name=method, ckpt_base_dir=tmp_path, resume=True, epochs=3) as again:
            again.learn()
    assert again.resumed
    assert summary(run)["gradient_steps"] == before["gradient_steps"] * 3 // 2
    if expected["trajectories"]:
        sizes = [
            row[key] for key in ["dataset/Trajectories in FIFO"] for row in metric_rows(run, key)
        ]
        assert sizes[-1] >= sizes[-2] == expected["trajectories"]


@pytest.mark.parametrize("method", METHODS)
def test_the_command_resumes_a_run_of_the_first_release_with_its_defaults(method, tmp_path):
    run = Path(shutil.copytree(RELEASES[0] / method, tmp_path / method))
    before = summary(run)["gradient_steps"]
    for epochs in (3, 4):
        train(run_dir=run, resume=True, settings={"epochs": epochs})
        assert summary(run)["gradient_steps"] == before * epochs // 2
        clips = "ClipDataset.clip_actions = True" in (run / "ckpts/settings.gin").read_text()
        assert clips == (method == "video")
