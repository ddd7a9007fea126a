import json

import gin
import pytest

from amago_like import Experiment, load_config
from amago_like.engine.checkpoints.saved_settings import write_settings
from amago_like.errors import ConfigError
from amago_like.runs.launch import TrainRequest, configure
from amago_like.settings import gin_state, handover
from amago_like.settings.config_files import resolve_settings, suggest_settings
from tests.support import TINY


def bound(key):
    return gin.query_parameter(key), gin_state.source_of(key)


@pytest.mark.parametrize("top", range(6))
def test_each_layer_beats_those_before_it(tmp_path, top):
    (file := tmp_path / "mine.gin").write_text("Agent.tau = 0.3")
    layers = [
        ("recipe", "popgym", 0.1, "recipe popgym"),
        ("probe", {"Agent.tau": 0.2}, 0.2, "probe: why"),
        ("configs", [file], 0.3, f"file {file.resolve()}"),
        ("flags", {"Agent.tau": 0.4}, 0.4, "flag"),
        ("bindings", ["Agent.tau = 0.5"], 0.5, "--bind"),
        ("from_python", {"amago.agent.Agent.tau": 0.6}, 0.6, "Python"),
    ]
    given = {name: layer for name, layer, _, _ in layers[: top + 1]}
    suggested = given.pop("probe", {})
    resolve_settings(**given)
    suggest_settings(suggested, "why")
    assert bound("Agent.tau") == layers[top][2:]


def test_the_probe_loses_to_a_binding_that_repeats_the_recipe():
    resolve_settings(recipe="popgym", bindings=["Agent.tau = 0.1"])
    assert suggest_settings({"Agent.tau": 0.9, "Agent.gamma": 0.5}, "why") == {"Agent.gamma": 0.5}
    assert bound("Agent.tau") == (0.1, "--bind")
    assert bound("Agent.gamma") == (0.5, "probe: why")


@pytest.mark.parametrize(
    ("suggested", "message"), [({"Agent.tua": 1}, "Did you mean"), ({"Agent.gamma": 2}, "0 to 1")]
)
def test_what_the_probe_suggests_is_checked(suggested, message):
    with pytest.raises(ConfigError, match=message):
        suggest_settings(suggested, "why")


def test_load_config_adds_and_a_source_lasts_as_long_as_its_binding():
    load_config("popgym")
    load_config(bindings=["Agent.gamma = 0.5"])
    assert bound("Agent.gamma") == (0.5, "Python")
    parcel = handover.pack(None)
    gin.clear_config()
    assert gin_state.source_of("Agent.tau") is None
    handover.unpack(parcel)
    with gin_state.only({}):
        pass
    assert bound("Agent.tau") == (0.1, "config popgym")
    gin.bind_parameter("Agent.tau", 0.1)
    assert bound("Agent.tau") == (0.1, "Python")


def test_a_run_records_each_value_and_its_source(tmp_path):
    bind = ["Agent.gamma = 0.5", "Experiment.traj_encoder_type = @GRUTrajEncoder"]
    bind += ["Experiment.pretrain_updates = 1e1", "Experiment.action_repeat = 2"]
    bind += ["Experiment.sample_actions = False"]
    configure(TrainRequest(config=[TINY], run_dir=tmp_path / "run", max_minutes=2, bind=bind))
    with Experiment(batches_per_update=2, l2_coeff=1e-3, verbose=False) as run:
        run.action_repeat = 3
        run.start()
        write_settings(run.folder, run)
    record = json.loads((tmp_path / "run/ckpts/settings.json").read_text())
    found = {key: (one["value"], one["source"]) for key, one in record["settings"].items()}
    assert record["format_version"] == 1
    expected = {
        "Agent.gamma": (0.5, "--bind"),
        "Agent.tau": (0.1, "recipe auto"),
        "Experiment.critic_loss_weight": found["Agent.critic_loss_weight"],
        "Experiment.sample_actions_val": (False, "--bind"),
        "Agent.n_step": (1, "default"),
        "Experiment.max_seq_len": (run.max_seq_len, f"file {TINY.resolve()}"),
        "Experiment.max_minutes": (2, "flag"),
        "Experiment.pretrain_updates": (10, "--bind"),
        "Experiment.keep_checkpoints": (5, "default"),
        "Experiment.seed": (run.seed, "default"),
        "Experiment.batches_per_update": (2, "Python"),
        "Experiment.l2_coeff": (1e-3, "Python"),
        "Experiment.action_repeat": (3, "Python"),
    }
    assert {key: found[key] for key in expected} == expected
    encoder, source = found["Experiment.traj_encoder_type"]
    assert (encoder["name"], source) == ("GRUTrajEncoder", "--bind")
    assert "Agent.gamma = 0.5" in run.folder.config.read_text()
    assert "Experiment.action_repeat" in run.folder.settings.read_text()
