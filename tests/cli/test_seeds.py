import os
import signal
from pathlib import Path

import pytest

from amago_like import Experiment
from amago_like.cli import main
from amago_like.report.groups import group_runs
from amago_like.report.runs import find_runs
from tests.support import TINY, metric_rows, summary, train_arguments

BRIEF = {"epochs": 1, "train_batches_per_epoch": 1, "val_interval": None}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(*flags, run_dir="sweep", **settings):
    return main(["train", *train_arguments(run_dir, *flags, **BRIEF | settings)])


def losses(run_dir):
    return [row["train-update/Loss"] for row in metric_rows(run_dir, "train-update/Loss")]


def test_each_seed_trains_as_it_would_alone_in_a_folder_that_report_reads(tmp_path, capsys):
    brief = [f"--bind=Experiment.{name} = {value}" for name, value in BRIEF.items()]
    assert main(["train", "--config", str(TINY), "--seeds", "3", "5", *brief]) == 0
    (sweep,) = (tmp_path / "runs").iterdir()
    output = capsys.readouterr().out
    assert "Score over 2 seeds" in output and f"amago-like report runs/{sweep.name}" in output
    (group,) = group_runs(find_runs([sweep]))
    assert group.name == sweep.name and [run.seed for run in group.runs] == ["3", "5"]
    assert train("--seed", 5, run_dir="alone") == 0
    assert losses(sweep / "seed-3") != losses(sweep / "seed-5") == losses("alone")

    assert train("--seeds", 4, 5, run_dir=sweep) == 2
    assert "seed-5 already holds a run. Add --resume" in capsys.readouterr().err
    assert not (sweep / "seed-4").exists()
    assert train("--seeds", 0, "--resume", run_dir="alone") == 2
    assert "holds a single run" in capsys.readouterr().err


def test_ctrl_c_stops_all_and_a_resume_does_only_what_is_left(tmp_path, monkeypatch, capsys):
    collect = Experiment.collect_new_training_data

    def interrupted_in_seed_1(run):
        collect(run)
        if run.seed == 1:
            os.kill(os.getpid(), signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(Experiment, "collect_new_training_data", interrupted_in_seed_1)
        assert train("--seeds", 0, 1, 2) == 130
    assert sorted(os.listdir("sweep")) == ["seed-0", "seed-1"]
    before = metric_rows("sweep/seed-0")
    assert train("--seeds", 0, 1, "--resume") == 0
    assert "Seed 0 (1 of 2) is finished" in capsys.readouterr().out
    assert metric_rows("sweep/seed-0") == before
    assert summary("sweep/seed-1")["stopped_by"] == "epochs"
    assert train("--seeds", 0, "--resume", epochs=2) == 0  # a raised limit reopens it
    assert summary("sweep/seed-0")["epochs"] == 2


def test_a_seed_does_not_get_its_minutes_twice(capsys):
    for _ in range(2):
        assert train("--seeds", 0, "--resume", "--max-minutes", 1e-6) == 0
    assert capsys.readouterr().out.count("is finished") == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seed", 1], "cannot go together"),
        (["--mode", "collect"], "cannot go with --mode collect"),
        (["--mode", "learn"], "cannot go with --mode learn"),
        ([0], "0 more than once"),
        ([-1], "is -1"),
        (["--bind", "Experiment.seed=4"], "sets Experiment.seed"),
        (["--bind", "DiskTrajDataset.dset_name = 'one'"], "Every seed would collect into"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(tmp_path, capsys, flags, message):
    assert train("--seeds", 0, 1, *flags) == 2
    error = capsys.readouterr().err
    assert message in error and len(error.splitlines()) <= 2 and not list(tmp_path.iterdir())


def test_resuming_needs_the_folder(capsys):
    assert main(["train", "--env", "CartPole-v1", "--seeds", "0", "1", "--resume"]) == 2
    assert "Add --run-dir" in capsys.readouterr().err


def test_actors_are_not_handed_the_list_of_seeds():
    assert train("--seeds", 1, "--actors", 1) == 0
    assert os.listdir("sweep") == ["seed-1"] and not any(Path("sweep/seed-1").glob("seed-*"))
    assert summary("sweep/seed-1")["gradient_steps"] == 1
