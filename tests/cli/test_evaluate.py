"""`amago-like evaluate` and `amago-like export`."""

import json
import os
import sys

import gin
import pytest
from gymnasium import spaces
from PIL import Image

from amago_like import load_policy
from amago_like.cli import main
from amago_like.envs.builtin.point import PointGoal
from amago_like.system.intervals import interval_of_mean
from tests.methods.presets import VIDEO
from tests.probes import Counter, Noise
from tests.support import same_weights


@pytest.fixture
def evaluate(capsys):
    def call(*flags, status=0):
        gin.clear_config()
        capsys.readouterr()
        assert main(["evaluate", *map(str, flags)]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in flags else out

    return call


def trained(run):
    run.learn()
    return run.folder.path


def test_intervals_by_hand():
    assert interval_of_mean([[1] * 10]) == pytest.approx((0.025**0.1, 1))
    width = 2.776445 * (2 / 3) ** 0.5 / 2
    assert interval_of_mean([[1, 2, 3], [5, 6, 7]]) == pytest.approx((4 - width, 4 + width))


def test_the_runs_env_is_found_with_settings_that_only_its_workers_used(experiment, evaluate):
    settings = ("Counter.lengths = (2, 4)", "WorkerProcesses.workers = 1")
    run = trained(experiment(*settings, make_train_env=Counter, env_mode="async", epochs=1))
    result = evaluate(run, "--json", "--bind", "Experiment.env_mode = 'sync'")
    width = 2.364624 * (14 / 8) ** 0.5
    assert (result["score"], result["episodes"]) == (6.5, 8)
    assert result["interval"] == pytest.approx([6.5 - width, 6.5 + width])
    changes = [
        "Counter.lengths = (3,)",
        "Evaluator.metric = 'Length'",
        "Experiment.env_mode = 'sync'",
    ]
    text = evaluate(run, "--episodes", 2, *(f"--bind={change}" for change in changes))
    assert text.endswith("Length: 3 (95% interval 3 to 3, 2 episodes)\n")


def test_an_export_scores_as_its_run_does(experiment, evaluate, tmp_path, capsys):
    run = trained(experiment(make_train_env=lambda: Noise(), sample_actions_val=False))
    assert "names no env. Give --env" in evaluate(run, status=2)
    assert main(["export", str(run), str(out := tmp_path / "a b"), "--checkpoint", "0"]) == 0
    assert same_weights(load_policy(out).agent.state_dict(), load_policy(run, 0).agent.state_dict())
    flags = ("--env", "tests.probes:Noise", "--episodes", 5, "--json")
    score = evaluate(out, *flags)["score"]
    assert score == evaluate(run, *flags, "--checkpoint", 0)["score"]
    assert score != evaluate(out, *flags, "--first-level", 5)["score"]
    started = experiment(init_from=out)
    assert same_weights(started.policy.state_dict(), load_policy(out).agent.state_dict())

    assert main(["export", str(run), str(out)]) == 2
    assert "is not empty" in capsys.readouterr().err
    (out / "policy.safetensors").write_bytes(b"cut off")
    assert "policy.safetensors is damaged" in evaluate(out, *flags, status=2)


def test_mistakes_are_named(experiment, evaluate, tmp_path):
    run = trained(experiment("N = 2", "Experiment.parallel_actors = %N", epochs=1))
    for flags, message in [
        ([tmp_path / "nowhere"], "is not a run folder"),
        ([run, "--episodes", 0], "--episodes is 0"),
        ([run, "--env", "Pendulum-v1"], "need the same spaces"),
        ([run, "--env", "Nope-v0"], "Cannot make the env"),
        ([run, "--checkpoint", "newest"], "must be 'latest', 'best' or an epoch"),
        ([run, "--video", tmp_path / "a.avi"], "must end in .gif or .mp4"),
        ([run, "--video", tmp_path / "a.gif"], "cannot render"),
        ([run, "--bind", "Experiment.max_seq_len = 7"], "plays no part in an evaluation"),
        ([run, "--bind", "Actor.d_hidden = 7"], "do not fit"),
    ]:
        assert message in evaluate(*flags, status=2)


def test_a_video_has_a_whole_episode(experiment, evaluate, tmp_path):
    run = trained(experiment("PointGoal.length = 6", make_train_env=PointGoal, epochs=1))
    evaluate(run, "--episodes", 1, "--video", tmp_path / "new" / "play.gif")
    with Image.open(tmp_path / "new" / "play.gif") as video:
        assert video.size == (128, 128) and 1 < video.n_frames <= 7


def test_the_planner_of_a_world_model_can_be_changed(experiment, evaluate):
    run = trained(experiment(*VIDEO, epochs=1))
    search = ("--bind", "MPC.search_type = @GradientDescent", "--bind")
    assert "Return" in evaluate(run, *search, "GradientDescent.iterations = 1", "--episodes", 1)
    assert "CEM.elites must be" in evaluate(run, "--bind", "CEM.elites = 9", status=2)


@pytest.mark.parametrize("command", ["evaluate", "data"])
def test_a_reader_that_has_gone_away_is_no_error(experiment, monkeypatch, command):
    run, (reading, writing) = trained(experiment(epochs=1)), os.pipe()
    os.close(reading)
    with open(writing, "w", buffering=1) as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert main([command, str(run)]) == 0


class UnusualSpaces(Noise):
    """Once saved, none of them is equal to itself under Gymnasium's `==`."""

    def __init__(self):
        bits, narrow = spaces.MultiBinary([3]), spaces.MultiDiscrete([2, 3], "int32")
        observed = spaces.Dict([("z", bits), ("text", spaces.Text(5)), ("a", narrow)])
        super().__init__(observed, spaces.Dict([("z", bits), ("a", narrow)]))


@pytest.mark.filterwarnings("error:Actions in")
def test_a_run_fits_its_own_env_however_its_spaces_were_written(experiment, evaluate):
    name = f"{__name__}:UnusualSpaces"
    assert evaluate(trained(experiment(make_train_env=name, epochs=1)), "--json")["episodes"]
