"""A run folder is data: someone else's runs no code that the command does not name."""

import json
import shlex
import shutil
import sys

import pytest

import amago_like.nets.ff
from amago_like import Run, train
from amago_like.agent.blueprint import from_json_value, is_unsaved
from amago_like.cli import main
from amago_like.errors import ConfigError
from tests.support import ROOT

QUICK = {
    "epochs": 1,
    "parallel_actors": 2,
    "train_timesteps_per_epoch": 12,
    "train_batches_per_epoch": 1,
    "Evaluator.final_episodes": 2,
    "verbose": False,
}
TRAP = "open('sprung', 'w')\n\n\ndef make(**arguments):\n    raise SystemExit\n"
OWN_CODE = """
import gin
from amago_like.nets.traj_encoders import GRUTrajEncoder

@gin.configurable
class OwnMemory(GRUTrajEncoder):
    pass
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("theirs") / "run"
    return train("CartPole-v1", config="popgym", settings=QUICK, run_dir=folder).path


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "trap.py").write_text(TRAP)
    yield
    sys.modules.pop("trap", None)


@pytest.fixture
def become_someone_else(tmp_path, monkeypatch):
    return lambda: monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other-home"))


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def use_in_every_way(run):
    """Return the exit statuses of evaluating and resuming it."""
    assert main(["export", str(run), "export"]) == 0
    Run(run).policy()
    resume = ["train", "--run-dir", str(run), "--resume", "--bind", "Experiment.epochs = 2"]
    return main(["evaluate", str(run), "--episodes", "2"]), main(resume)


@pytest.mark.parametrize(
    "lines",
    [
        "import trap",
        "from trap import make",
        "include 'more.gin'",
        "Experiment.make_train_env = 'trap:make'\nmake.size = 1",
        "Experiment.make_train_env = 'trap:Some-v0'",
        "Experiment.make_val_env = ['os:mkdir']\nExperiment.env_kwargs = {'path': 'sprung'}",
        "name = 'trap' ':make'\nExperiment.make_val_env = %name",
        "Experiment:\n  make_val_env = 'trap:make'",
        "Experiment.make_val_env = @KAttempts\nKAttempts.env = 'trap:make'",
        "Experiment.callbacks = [@EvaluationSuite()]\nEvaluationSuite.envs = 'trap:make'",
    ],
)
def test_edited_settings_run_nothing(run, lines, tmp_path):
    (tmp_path / "more.gin").write_text("import trap")
    with open(run / "ckpts/settings.gin", "a") as file:
        file.write(f"\n{lines}\n")
    assert use_in_every_way(run) == (2, 2)
    assert not (tmp_path / "sprung").exists()


def test_a_reference_cannot_reach_into_an_imported_module(run, tmp_path):
    settings = run / "ckpts/settings.gin"
    call = "os.mkdir.path = 'sprung'\nExperiment.make_val_env = @os.mkdir"
    header = "from __gin__ import dynamic_registration\nimport os"
    settings.write_text(f"{header}\n{call}\n{settings.read_text()}")
    use_in_every_way(run)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("line", "statuses"),
    [
        ('# As JSON: Experiment.env_kwargs = {"dict": [["inner", "trap:make"]]}', (2, 2)),
        ('# As JSON: Experiment.make_val_env = "trap:make"', (0, 0)),
        ("# make_val_env = 'trap:make', make.size", (0, 0)),
    ],
)
def test_comments_in_edited_settings_run_nothing(run, line, statuses, tmp_path):
    with open(run / "ckpts/settings.gin", "a") as file:
        file.write(f"\n{line}\n")
    assert use_in_every_way(run) == statuses
    train("CartPole-v1", settings=QUICK, init_from=run)
    assert not (tmp_path / "sprung").exists()


def test_an_edited_policy_runs_nothing(run, tmp_path):
    import amago_like.envs.attempts as attempts

    path = run / "ckpts/policy.json"
    policy = json.loads(path.read_text())
    wrapper = {"module": attempts.__name__, "name": "KAttempts"}
    policy["traj_encoder_type"] = {"partial": [wrapper, ["trap:make"], {"dict": []}]}
    path.write_text(json.dumps(policy))
    with pytest.raises(ConfigError, match="KAttempts"):
        Run(run).policy()
    assert not (tmp_path / "sprung").exists()


def test_a_policy_cannot_name_what_a_module_of_networks_imports():
    assert amago_like.nets.ff.checked
    assert is_unsaved(from_json_value({"module": "amago_like.nets.ff", "name": "checked"}))


def test_a_run_that_names_no_code_needs_no_flag(run, become_someone_else):
    become_someone_else()
    assert use_in_every_way(run) == (0, 0)


def test_addresses_and_labels_are_not_taken_for_code(run):
    with open(run / "ckpts/settings.gin", "a") as file:
        file.write("Experiment.wandb_group_name = 'test:1'\nsource = 'http://localhost/x.csv'\n")
    assert use_in_every_way(run) == (0, 0)


def test_a_resume_does_not_vouch_for_the_folders_that_a_record_names(run, tmp_path):
    with open(run / "ckpts/settings.gin", "a") as file:
        file.write(f'\n# Source: "file {tmp_path}/theirs/x.gin"\nExperiment.parallel_actors = 3\n')
    assert use_in_every_way(run) == (0, 0) and main(["evaluate", str(run)]) == 0
    assert str(tmp_path / "theirs") not in sys.path


def flag_in_refusal(arguments, capsys):
    capsys.readouterr()
    assert main(arguments) == 2
    return shlex.split(capsys.readouterr().err.rpartition(", add ")[2].rstrip(".\n"))


@pytest.mark.parametrize("command", [["evaluate"], ["train", "--resume", "--run-dir"]])
def test_the_refusal_gives_the_flag_that_an_env_needs(command, become_someone_else, capsys):
    train("tests.probes:Noise", config="popgym", settings=QUICK, run_dir="made")
    shutil.move("made", "moved")
    assert main([*command, "moved"]) == 0
    become_someone_else()
    flag = flag_in_refusal([*command, "moved"], capsys)
    assert flag == ["--env", "tests.probes:Noise"] and main([*command, "moved", *flag]) == 0


def test_a_module_is_imported_for_an_own_run_or_when_it_is_named(launch, tmp_path):
    def command(*arguments, status=0, **variables):
        return launch("-m", "amago_like", *arguments, fork=True, **variables).finish(status)

    (tmp_path / "own_code.py").write_text(OWN_CODE)
    lines = ["import own_code", "Experiment.traj_encoder_type = @OwnMemory"]
    lines += [f"{key if '.' in key else f'Experiment.{key}'} = {v}" for key, v in QUICK.items()]
    flags = [f"--bind={line}" for line in lines]
    command("train", "--config", "popgym", "--env", "CartPole-v1", "--run-dir", "r", *flags)
    command("evaluate", "r")
    other = {"XDG_STATE_HOME": tmp_path / "other-home"}
    assert "add --import own_code" in command("evaluate", "r", status=2, **other)
    command("evaluate", "r", "--import", "own_code", **other)
    assert "add --import own_code" in command("export", "r", "out", status=2)
    command("export", "r", "out", "--import", "own_code")


def test_an_edited_sweep_runs_nothing(tmp_path, capsys):
    sweep = shutil.copytree(ROOT / "tests/formats/v2/auto/sweep", tmp_path / "sweep")
    record = json.loads((sweep / "sweep.json").read_text())
    record["trials"].append({"settings": {"Agent.gamma": "0.7\nimport trap"}})
    (sweep / "sweep.json").write_text(json.dumps(record))
    flags = [f"--bind={line}" for line in record["options"]["bind"]]
    flags += ["--env", record["options"]["env"], "--grid", "Agent.gamma = [0.5, 0.9]"]
    assert main(["sweep", *flags, "--run-dir", str(sweep)]) == 2
    assert "this command does not give" in capsys.readouterr().err
    assert not (tmp_path / "sprung").exists()
