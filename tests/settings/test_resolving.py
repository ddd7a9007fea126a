import json
import sys
from collections import Counter

import gin
import numpy as np
import pytest

from amago_like import Experiment, load_config, train
from amago_like.engine.checkpoints.saved_settings import settings_as_gin, write_settings
from amago_like.errors import AmagoWarning, ConfigError
from amago_like.runs.launch import TrainRequest, configure
from amago_like.settings import gin_state, gin_text, handover
from tests.support import TINY


def bound(key):
    return gin.query_parameter(key), gin_state.source_of(key)


def configured(**flags):
    configure(TrainRequest(**flags))
    return gin_state.current_layer()


def values(layer):
    return {str(key): repr(binding.value) for key, binding in layer.items()}


@pytest.mark.parametrize("top", range(5))
def test_each_layer_beats_those_before_it(tmp_path, top):
    (file := tmp_path / "mine.gin").write_text("Experiment.max_minutes = 2")
    layers = [
        ("config", [file], 2, f"file {file.resolve()}"),
        ("max_minutes", 3, 3, "flag"),
        ("bind", ["Experiment.max_minutes = 4"], 4, "--bind"),
        ("settings", {"amago.experiment.Experiment.max_minutes": 5}, 5, "settings"),
    ][:top]
    configure(TrainRequest(**{name: given for name, given, _, _ in layers}))
    assert gin_state.source_of("Experiment.max_seq_len") == "recipe auto"
    if layers:
        assert bound("Experiment.max_minutes") == layers[-1][2:]


@pytest.mark.parametrize(
    "binding",
    [
        "Agent.n_step = 1",
        "Agent.fake_filter = True",
        "Agent.entropy_coeff = 0.3",
        "Experiment.agent_type = @MultiTaskAgent",
        "Experiment.max_seq_len = 7",
        "DiskTrajDataset.weight_by_length = False",
    ],
)
def test_a_binding_changes_only_what_it_names(binding):
    key, value = binding.split(" = ")
    plain = values(configured(env="CartPole-v1"))
    assert values(configured(env="CartPole-v1", bind=[binding])) == plain | {key: value}


@pytest.mark.parametrize(
    ("flags", "recipe"),
    [
        ({"config": ["cartpole"]}, "popgym"),
        ({"config": ["includes.gin"]}, "popgym"),
        ({"bind": ["include 'ppo.gin'"]}, "popgym"),
        ({"config": ["auto", "cartpole"]}, "auto"),
        ({"config": ["plain.gin", "gpu"]}, "auto"),
    ],
)
def test_a_config_brings_its_recipe(flags, recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "includes.gin").write_text('include "cartpole.gin"')
    (tmp_path / "plain.gin").write_text("Agent.gamma = 0.5")
    (tmp_path / "popgym.gin").write_text("not what a shipped config includes")
    configured(**flags)
    assert gin_state.source_of("Experiment.optimizer_type") == f"recipe {recipe}"


def test_an_included_recipe_undoes_no_earlier_config():
    configured(config=[TINY, "ppo", "cartpole"])
    assert bound("Experiment.learning_rate") == (3e-3, "config ppo")
    assert bound("Actor.d_hidden") == (32, f"file {TINY}")
    gin.clear_config()
    load_config(TINY)
    load_config("ppo")
    assert bound("Actor.d_hidden")[0] == 32 and bound("Actor.activation")[1] == "recipe popgym"


def test_gpu_enlarges_auto_and_leaves_other_sizes():
    plain, larger = (values(configured(config=configs)) for configs in ([], ["gpu"]))
    assert int(larger["Actor.d_hidden"]) > int(plain["Actor.d_hidden"])
    configured(config=["amago", "gpu"])
    assert bound("Actor.d_hidden") == (256, "config amago")


@pytest.mark.parametrize(
    ("flags", "is_offline"),
    [
        ({"data": "logs"}, True),
        ({"bind": ["Experiment.train_timesteps_per_epoch = 0"]}, True),
        ({"data": "logs", "bind": ["Experiment.train_timesteps_per_epoch = 5"]}, False),
        ({"data": "logs", "config": ["popgym"]}, False),
    ],
)
def test_auto_keeps_to_the_logs_where_nothing_is_collected(flags, is_offline):
    assert (values(configured(**flags)).get("Agent.keep_to_logs") == "2") == is_offline


def test_a_run_parses_once_and_builds_one_experiment(tmp_path):
    calls = Counter()

    def count(frame, event, _):
        if event == "call" and frame.f_code is gin_text.read_text.__code__:
            calls[frame.f_locals["path"]] += frame.f_back.f_code.co_name == "_read_file"
        elif event == "call" and frame.f_code is Experiment.__post_init__.__code__:
            calls["built"] += 1

    sys.setprofile(count)
    try:
        train(config=TINY, settings={"epochs": 0, "verbose": False}, run_dir=tmp_path)
    finally:
        sys.setprofile(None)
    assert calls["built"] == calls[TINY.resolve()] == 1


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
    assert bound("Agent.tau") == (0.1, "recipe popgym")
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
        "Agent.burn_in": (0, "default"),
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


def test_a_config_has_all_of_gins_syntax_and_what_its_imports_bind(tmp_path):
    (tmp_path / "binds_tau.py").write_text("import gin\ngin.bind_parameter('Agent.tau', 0.25)")
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/rate.gin").write_text("scope/RATE = 0.5\ninclude 'beside.gin'\n")
    (tmp_path / "beside.gin").write_text("eval/Agent.gamma = 0.25\n")
    text = "import binds_tau\ninclude 'parts/rate.gin'\nAgent:\n  gamma = %scope/RATE\n"
    (tmp_path / "mine.gin").write_text(text)
    configured(config=[tmp_path / "mine.gin"])
    assert gin.get_bindings("Agent")["gamma"] == 0.5 and bound("Agent.tau") == (0.25, "Python")
    assert bound("eval/Agent.gamma") == (0.25, f"file {tmp_path.resolve()}/beside.gin")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("include 'nowhere.gin'", "mine.gin: it includes 'nowhere.gin', which is not in"),
        ("include 'mine.gin'", "mine.gin: a config includes itself"),
        ("Agent.gama = 1", "mine.gin, line 2: Agent has no setting 'gama'"),
        ("Experiment.agent_type = @Agnt", "mine.gin, line 2: gin knows nothing called 'Agnt'"),
    ],
)
def test_a_mistake_in_a_file_is_located_and_binds_nothing(tmp_path, line, said):
    (tmp_path / "mine.gin").write_text(f"Agent.tau = 0.5\n{line}\n")
    with pytest.raises(ConfigError, match=said):
        load_config(tmp_path / "mine.gin")
    assert not gin_state.current_layer()


def test_a_record_that_cannot_repeat_its_run_says_so(tmp_path):
    record = settings_as_gin(Experiment(env_kwargs={"prices": np.ones(2)}))
    (tmp_path / "record.gin").write_text(record)
    with pytest.warns(AmagoWarning, match="holds Experiment.env_kwargs .* Give it again"):
        load_config(tmp_path / "record.gin")


@pytest.mark.parametrize(("flags", "said"), [({"seeds": []}, "one seed"), ({"mode": "x"}, "mode")])
def test_a_wrong_keyword_of_train_is_named(flags, said):
    with pytest.raises(ConfigError, match=said):
        train("CartPole-v1", **flags)


def test_an_env_with_the_name_of_a_class_in_the_recipe_gets_none_of_its_settings():
    env = type("Actor", (), {"__init__": lambda self: None})
    with gin_state.isolated():
        configured(env=env)
        assert gin_state.source_of("Actor.d_hidden") == "recipe auto"
