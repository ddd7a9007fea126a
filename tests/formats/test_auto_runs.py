"""What the commands of a release stored by default opens, acts and resumes. See write_auto.py."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from amago_like import Run, load_policy, train
from amago_like.cli import main
from amago_like.loading import read_trajectories
from amago_like.spaces import action_codec
from tests.formats import envs
from tests.formats.write_auto import RUNS, SMALL, behaviour
from tests.support import metric_rows

RELEASES = sorted(Path(__file__).parent.glob("*/auto"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.parent.name)
def stored(request, tmp_path):
    """Copies one of a release's samples, and returns its place and what is expected of it."""
    expected = json.loads((request.param / "expected.json").read_text())

    def copy(name):
        place = shutil.copytree(request.param / name, tmp_path / name)
        return place, expected.get(name.removesuffix("-export"))

    return copy


def assert_acts_as_expected(policy, env, expected):
    found = behaviour(policy, env)
    assert found["weights"] == pytest.approx(expected["weights"], rel=1e-5)
    np.testing.assert_allclose(found["actions"], expected["actions"], atol=1e-3)


def network_of(run):
    """The spaces, classes and shapes that a policy is built from."""
    policy = load_policy(run)
    shapes = {name: tensor.shape for name, tensor in policy.agent.state_dict().items()}
    return policy.observation_space, policy.action_space, policy.agent.describe(), shapes


def resume(run, capsys, **options):
    """Train for one more epoch, which must be the only setting that changes."""
    before, network = Run(run).summary, network_of(run)
    after = train(run_dir=run, resume=True, settings={"epochs": 3}, **options).summary
    said = capsys.readouterr().err.splitlines()
    assert [line for line in said if line.startswith(("warning", "  "))] == [
        "warning: Settings have changed since the checkpoint:",
        "  Experiment.epochs: 2 -> 3",
    ]
    assert after["gradient_steps"] == before["gradient_steps"] * 3 // 2
    assert after["total_frames"] == before["total_frames"] * 3 // 2
    assert network_of(run) == network


def test_there_are_files_to_open():
    assert RELEASES


@pytest.mark.parametrize("name", RUNS)
def test_a_run_acts_scores_and_resumes(stored, name, capsys):
    (run, expected), (env, arguments) = stored(name), RUNS[name]
    assert_acts_as_expected(Run(run).policy(), env(**arguments), expected)
    assert Run(run).evaluate(4, env=env)["score"] == pytest.approx(expected["score"], abs=1e-2)
    trajectories = len(read_trajectories(run / "buffer/fifo"))
    resume(run, capsys, env=env)
    key = "dataset/Trajectories in FIFO"
    assert metric_rows(run, key)[-1][key] > trajectories > 0


@pytest.mark.parametrize("name", ["action-memory", "market", "orders"])
def test_an_export_acts_and_scores(stored, name, capsys):
    (export, expected), (env, _) = stored(f"{name}-export"), RUNS[name]
    assert_acts_as_expected(load_policy(export), env(), expected)
    flags = ["--env", f"{envs.__name__}:{env.__name__}", "--episodes", "4", "--json"]
    assert main(["evaluate", str(export), *flags]) == 0
    score = json.loads(capsys.readouterr().out)["score"]
    assert score == pytest.approx(expected["score"], abs=1e-2)


def test_an_import_opens_and_its_run_acts_and_resumes(stored, capsys):
    (data, _), (run, expected) = stored("import"), stored("offline")
    episodes = read_trajectories(data / "buffer/protected")
    assert list(map(len, episodes)) == [5] * 4
    assert np.mean([one.rews.sum() for one in episodes]) == pytest.approx(-7.24275)
    assert_acts_as_expected(Run(run).policy(), envs.Dial(), expected)
    resume(run, capsys, data=data)


@pytest.mark.extras
def test_a_sweep_is_reported_and_goes_on(stored, tmp_path):
    sweep, _ = stored("sweep")
    scores = [Run(sweep / f"trial-{trial}/seed-0").score for trial in range(2)]
    assert main(["report", str(sweep), "--out", str(tmp_path / "report")]) == 0
    flags = [f"--bind={key} = {value}" for key, value in SMALL.items()]
    flags += ["--env", "tests.formats.envs:Dial", "--grid", "Agent.gamma = [0.5, 0.9, 0.99]"]
    assert main(["sweep", *flags, "--run-dir", str(sweep), "--seeds", "0"]) == 0
    rows = list(csv.DictReader((sweep / "results.csv").open(encoding="utf-8-sig")))
    assert [row["status"] for row in rows] == ["finished"] * 3
    assert [float(row["score"]) for row in rows[:2]] == pytest.approx(scores, rel=1e-3)


def test_a_resume_keeps_its_averaged_weights_under_new_callbacks(stored):
    run, _ = stored("discrete")
    callbacks = "Experiment.callbacks = [@ParameterDrift()]"
    train(envs.Dial, run_dir=run, resume=True, bind=callbacks, settings={"epochs": 3})
    state = torch.load(run / "ckpts/training_states/discrete_epoch_2/state.pt", weights_only=True)
    assert {"callback 0 EMA", "callback 0 ParameterDrift"} <= state["parts"].keys()


def test_capped_actions_keep_their_amounts_as_data_and_as_first_weights(stored, tmp_path):
    run, expected = stored("orders")
    amounts = sorted(5 * (1 + one.actions.mean()) for one in read_trajectories(run / "buffer/fifo"))
    bare = shutil.copytree(run / "buffer/fifo", tmp_path / "bare")
    quick = {"budget": "1 updates", "learning_rate": 0, "Evaluator.final_episodes": 2}
    new = train(envs.Orders, data=bare, settings=quick, run_dir=tmp_path / "new")
    codec = action_codec(envs.Orders().action_space)
    copies = read_trajectories(new.path / "buffer/protected")
    assert sorted(codec.to_env(one.actions).mean() for one in copies) == pytest.approx(
        amounts, 1e-3
    )
    tuned = train(envs.Orders, init_from=run, settings=quick, run_dir=tmp_path / "tuned")
    actions = behaviour(tuned.policy(sample=False), envs.Orders())["actions"]
    np.testing.assert_allclose(actions, expected["actions"], atol=0.3)


def test_unbounded_actions_of_a_new_run_are_not_taken_for_capped_ones(experiment, tmp_path):
    (run := experiment(make_train_env=envs.Orders, epochs=1)).learn()
    bare = shutil.copytree(run.folder.path / "buffer/fifo", tmp_path / "bare")
    other = experiment(make_train_env=envs.Orders, data_from=bare)
    folders = bare, other.folder.path / "buffer/protected"
    first, copy = (np.sort([one.actions.sum() for one in read_trajectories(f)]) for f in folders)
    np.testing.assert_allclose(first, copy)
