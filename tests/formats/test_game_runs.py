"""A stored run of self-play acts, and resumes with its past versions. See write_game.py."""

import json
import shutil
from pathlib import Path

import pytest

from amago_like import train
from tests.formats.write_game import weights_of
from tests.games.counter_games import Duel
from tests.support import metric_rows


@pytest.mark.parametrize("version", ["v2"])
def test_it_acts_and_resumes_with_its_past_versions(version, tmp_path):
    sample = Path(__file__).with_name(version) / "self-play"
    folder = shutil.copytree(sample / "run", tmp_path / "run")
    expected = json.loads((sample / "expected.json").read_text())
    assert weights_of(folder) == pytest.approx(expected["weights"], rel=1e-5)
    run = train(Duel, run_dir=folder, resume=True, settings={"epochs": 3})
    assert run.policy().seats == ["left", "right"]
    assert len(metric_rows(folder, "self-play/Rating")) == 3
    assert len(list(folder.glob("ckpts/past_versions/*.pt"))) == 3
