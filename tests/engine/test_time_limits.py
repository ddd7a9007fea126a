"""One setting makes a time limit the task's real end, for every method."""

import shutil

import pytest
import torch

from amago_like import train
from tests.probes import Endless
from tests.support import ROOT, stored


@pytest.mark.parametrize("second_core", [False, True])
@pytest.mark.parametrize("is_done", [False, True])
def test_a_time_limit_is_recorded_as_an_end_only_if_asked(experiment, is_done, second_core):
    run = experiment(
        f"Speedups.second_core = {second_core}",
        make_train_env=lambda: Endless(False, True),
        truncated_is_done=is_done,
    )
    run.collect_new_training_data()
    assert {(one.terminated, one.truncated) for one in stored(run.folder.path)} == {(is_done, True)}


def test_a_stored_ppo_run_that_did_not_bootstrap_resumes_that_way(tmp_path, capsys):
    run = shutil.copytree(ROOT / "tests/formats/v1/ppo", tmp_path / "ppo")
    with open(run / "ckpts/settings.gin", "a") as file:
        file.write("\nPPOAgent.bootstrap_truncation = False\n")
    (path,) = run.glob("ckpts/training_states/*/state.pt")
    state = torch.load(path)
    state["settings"]["PPOAgent.bootstrap_truncation"] = "False"
    torch.save(state, path)
    resumed = train(run_dir=run, resume=True, settings={"epochs": 3})
    assert resumed.summary["epochs"] == 3 and "truncated_is_done" not in capsys.readouterr().err
    assert "Experiment.truncated_is_done = True" in (run / "ckpts/settings.gin").read_text()
