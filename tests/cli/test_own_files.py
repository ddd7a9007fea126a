"""No command replaces a file that the user made."""

import pytest

from amago_like.cli import main
from amago_like.envs.builtin.point import PointGoal


@pytest.fixture
def run(experiment):
    trained = experiment("PointGoal.length = 2", make_train_env=PointGoal, epochs=1)
    trained.learn()
    return str(trained.folder.path)


@pytest.mark.parametrize(
    ("flag", "name"),
    [
        ("--video", "a.gif"),
        ("--attention", "a.png"),
        pytest.param("--video", "a.mp4", marks=pytest.mark.extras),
        pytest.param("--attention", "a.pdf", marks=pytest.mark.extras),
        pytest.param("--attention", "a.svg", marks=pytest.mark.extras),
    ],
)
def test_evaluate_replaces_only_its_own_pictures(run, tmp_path, capsys, flag, name):
    path = tmp_path / name
    command = ["evaluate", run, "--episodes", "1", flag, str(path)]
    assert main(command) == main(command) == 0
    path.write_text("mine")
    assert main(command) == 2 and "did not write it" in capsys.readouterr().err
    assert path.read_text() == "mine"


def test_an_export_replaces_nothing(run, tmp_path):
    (mine := tmp_path / "out/policy.json").parent.mkdir()
    mine.write_text("mine")
    assert main(["export", run, str(mine.parent)]) == main(["export", run, str(mine)]) == 2
    assert mine.read_text() == "mine"
