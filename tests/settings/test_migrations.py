"""What a release stored opens after classes have moved, and settings were renamed or deleted."""

import json
import re
import shutil

import gin
import pytest
import torch

from amago_like import Run, load_config, load_policy, train
from amago_like.runs.launch import TrainRequest, configure
from amago_like.settings import gin_state, migrations
from tests.formats import envs
from tests.support import ROOT, same_weights

STORED = ROOT / "tests/formats/v2/auto"


def rewrite(run, change):
    """Apply a change of text to every record of a run's settings."""
    for name in ("settings.gin", "settings.json", "policy.json"):
        path = run / "ckpts" / name
        path.write_text(change(path.read_text()))
    (path,) = run.glob("ckpts/training_states/*/state.pt")
    state = torch.load(path)
    state["settings"] = json.loads(change(json.dumps(state["settings"])))
    torch.save(state, path)


def assert_goes_on_unchanged(run, capsys):
    weights = (load_policy(one).agent.state_dict() for one in (run, STORED / "discrete"))
    assert same_weights(*weights)
    load_config(run / "ckpts/settings.gin")
    assert Run(run).evaluate(2, env=envs.Dial)["episodes"] == 2
    train(envs.Dial, run_dir=run, resume=True, settings={"epochs": 3})
    changes = [line for line in capsys.readouterr().err.splitlines() if " -> " in line]
    assert changes == ["  Experiment.epochs: 2 -> 3"]


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED / "discrete", tmp_path / "run")


def test_a_class_is_found_in_whichever_module_it_now_lies(run, capsys):
    before = (run / "ckpts/policy.json").read_text()
    rewrite(run, lambda text: re.sub(r"amago_like(\.[a-z_]+)+(?=\"|\.[A-Z])", "amago_like.a", text))
    assert (run / "ckpts/policy.json").read_text() != before
    assert_goes_on_unchanged(run, capsys)


def test_a_renamed_class_is_found(run, capsys, monkeypatch):
    monkeypatch.setitem(migrations.RENAMED_CLASSES, "Formerly", "IdentityTrajEncoder")
    monkeypatch.setitem(migrations.RENAMED_CLASSES, "Critics", "NCritics")
    rewrite(run, lambda text: text.replace("IdentityTrajEncoder", "Formerly"))
    rewrite(run, lambda text: re.sub(r"\bNCritics\b", "Critics", text))
    assert "Formerly" in (run / "ckpts/settings.gin").read_text()
    assert_goes_on_unchanged(run, capsys)


@pytest.mark.parametrize(
    ("setting", "now"), [("d_hidden", "d_hidden"), ("dropout_p", None)], ids=["renamed", "deleted"]
)
def test_a_setting_is_renamed_or_dropped(run, setting, now, capsys, monkeypatch):
    for owner in ("Actor", "NCritics", "FFTstepEncoder", "GRUTrajEncoder", "LSTMTrajEncoder"):
        monkeypatch.setitem(migrations.RENAMED_SETTINGS, f"{owner}.old", now and f"{owner}.{now}")
    rewrite(run, lambda text: re.sub(rf"(\bActor\.|\"){setting}\b", r"\1old", text))
    if now is None:
        with open(run / "ckpts/settings.gin", "a") as file:
            file.write("Actor.old = \\\n    [1,\n     2]\n")
    assert '"old"' in (run / "ckpts/policy.json").read_text()
    assert_goes_on_unchanged(run, capsys)


@pytest.mark.parametrize("name", ["discrete", "action-memory", "offline"])
def test_a_run_that_was_probed_resumes_with_exactly_its_settings(name, tmp_path):
    run = shutil.copytree(STORED / name, tmp_path / name)
    listed = json.loads((run / "ckpts/settings.json").read_text())["settings"]
    assert any(row["source"].startswith("probe: ") for row in listed.values())
    load_config(run / "ckpts/settings.gin")
    recorded = {str(key): repr(one.value) for key, one in gin_state.current_layer().items()}
    gin.clear_config()
    configure(TrainRequest(run_dir=run, resume=True, bind=["import tests.formats.envs"]))
    resumed = {str(key): repr(one.value) for key, one in gin_state.current_layer().items()}
    of_one_start = {f"Experiment.{name}" for name in ("resume", "run_name", "ckpt_base_dir")}
    assert resumed.keys() - recorded.keys() == of_one_start
    assert all(listed[key]["source"] == "default" for key in recorded.keys() - resumed.keys())
    assert all(resumed[key] == recorded[key] for key in resumed.keys() - of_one_start)
