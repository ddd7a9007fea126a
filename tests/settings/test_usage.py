import gin
import pytest

from amago_like import load_config
from tests.probes import Counter


@gin.configurable
def late_reward(amount=0.0):
    return amount


@gin.configurable
def never_called(amount=0.0):
    return amount


class Late(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        with gin.config_scope("inner"):
            return observation, late_reward(), *rest


def unused(recwarn):
    return [str(one.message) for one in recwarn if "no effect" in str(one.message)]


def test_one_warning_lists_what_had_no_effect_with_its_intent(experiment, recwarn):
    run = experiment(
        *("learning_rate = 1e-5", "batchsize = 3", "eval/Agent.gamma = 0.5"),
        *("PPOAgent.gamma = 0.9", "GRUTrajEncoder.d_hidden = 8", "never_called.amount = 1"),
        *("rate = 0.1", "Agent.tau = %rate"),
        epochs=1,
    )
    run.learn()
    (warning,) = unused(recwarn)
    lines = dict(line.strip().split(": ", 1) for line in warning.splitlines()[1:])
    assert {key: why.partition(". ")[2] for key, why in lines.items()} == {
        "learning_rate": "Did you mean Experiment.learning_rate?",
        "batchsize": "Did you mean Experiment.batch_size?",
        "eval/Agent.gamma": "Did you mean Agent.gamma?",
        "PPOAgent.gamma": "Did you mean Agent.gamma?",
        "GRUTrajEncoder.d_hidden": "It has a TformerTrajEncoder in that place.",
        "never_called.amount": "",
    }


def test_calls_in_workers_and_included_shipped_configs_are_no_alarm(experiment, recwarn, tmp_path):
    (file := tmp_path / "mine.gin").write_text("include 'dreamer.gin'\nPPOAgent.gamma = 0.5\n")
    load_config(file)
    options = {"make_train_env": Late, "env_mode": "async", "epochs": 1}
    bindings = "Experiment.agent_type = @Agent", "inner/late_reward.amount = 2"
    experiment(*bindings, "AMAGOEnv.env_name = 'late'", **options).learn()
    (warning,) = unused(recwarn)
    assert [line.split()[0] for line in warning.splitlines()[1:]] == ["PPOAgent.gamma:"]


@pytest.mark.parametrize("line", ["import amago.agent", "from amago.nets import transformer"])
def test_a_config_may_import_amagos_modules(line):
    load_config(bindings=[line, "amago.agent.Agent.gamma = 0.5"])
    assert gin.query_parameter("Agent.gamma") == 0.5
    assert "import amago." not in gin.config_str() and "from amago." not in gin.config_str()
