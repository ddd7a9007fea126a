"""Grids and searches, with a real process for each run."""

import csv
import json
import signal

import gymnasium as gym
import pytest

from amago_like.cli import main
from amago_like.report.groups import group_runs
from amago_like.report.runs import find_runs
from amago_like.sweeps.axes import Axis, parse_axis
from tests.report.folders import readable_files_with
from tests.support import ROOT, TINY, is_gone, wait_until

ENV = ("--config", TINY, "--env", f"{__name__}:Pays")


class Pays(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, pay=0.0):
        self.pay = float(pay)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.pay, True, False, {}


def results(folder):
    return list(csv.DictReader((folder / "results.csv").read_text().splitlines()))


def test_axes_keep_gins_text():
    assert parse_axis("--grid", "A.b = [@x.Y, 'é,%', (1, 2), %M]").choices == (
        "@x.Y",
        "'é,%'",
        "(1, 2)",
        "%M",
    )
    assert parse_axis("--search", "A.b=loguniform(1e-3, 1)") == Axis(
        "A.b", (), "loguniform", (1e-3, 1)
    )


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--grid", "Agent.gama = [1]"], "Did you mean 'gamma'"),
        (["--grid", "Pays.pya = [1]"], "Did you mean 'pay'"),
        (["--grid", "Agent.gamma = 0.9, 0.99"], "must be Class.setting = [x, y]"),
        (["--grid", "Agent.gamma = [1]", "--grid", "Agent.gamma = [0]"], "varied twice"),
        (["--grid", "Experiment.seed = [1]"], "--seeds sets Experiment.seed"),
        (["--search", "Agent.gamma = loguniform(0, 1)", "--trials", "2"], "loguniform(low, high)"),
        (["--search", "Agent.gamma = [1]"], "--trials N go together"),
        (["--search", "Evaluator.metric = ['a', 'b']", "--trials", "2"], "Use --grid"),
        (["--jobs", "0"], "--jobs is 0"),
    ],
)
def test_a_mistake_is_refused_before_any_run(tmp_path, capsys, flags, said):
    assert main(["sweep", *map(str, ENV), *flags, "--run-dir", str(tmp_path / "s")]) == 2
    assert said in capsys.readouterr().err and not (tmp_path / "s").exists()


@pytest.mark.parametrize("name", ["results.csv", "sweep.json", "lock", "trial-0/seed-0/stop"])
def test_a_file_of_the_users_is_kept(tmp_path, capsys, name):
    (mine := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    mine.write_text('{"mine": 1}')
    assert main(["sweep", *map(str, ENV), "--run-dir", str(tmp_path)]) == 2
    assert mine.read_text() == '{"mine": 1}' and name.split("/")[0] in capsys.readouterr().err


def refuses(api_key, url):
    raise ValueError(f"{api_key} was refused by {url}")


@pytest.mark.extras
def test_secrets_stay_out_of_the_table_and_an_edited_table_is_kept(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    flags = ["--env", f"{__name__}:refuses", "--env-kwargs", "url=db://me:SWEEP-1@db"]
    command = ["sweep", *flags, "--grid", "refuses.api_key = ['SWEEP-2']", "--run-dir", tmp_path]
    assert main(list(map(str, command))) == 1
    (row,) = results(tmp_path)
    assert "<hidden> was refused by db://me:<hidden>@db" in row["error"]
    assert row["refuses.api_key"] == "<hidden 1>" and "SWEEP-" not in "".join(capsys.readouterr())
    assert readable_files_with("SWEEP-", tmp_path) == []

    edited = (tmp_path / "results.csv").read_text() + "my note\n"
    (tmp_path / "results.csv").write_text(edited)
    assert main(list(map(str, command))) == 2
    assert (tmp_path / "results.csv").read_text() == edited


@pytest.mark.extras
def test_a_grid_outlives_a_failure_and_a_kill(launch, tmp_path):
    def sweep(*more):
        grid = ("--grid", "Pays.pay = ['=x', 1, 2]", "--seeds", 0, 1, "--jobs", 2)
        return launch(
            "-m", "amago_like", "sweep", *ENV, *grid, "--run-dir", folder, *more, fork=True
        )

    folder = tmp_path / "s"
    (first := sweep()).wait_for((folder / "trial-2/seed-1/train.log").exists)
    others = first.descendants()
    first.process.send_signal(signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, others)), 20)
    done = (folder / "trial-1/seed-0/summary.json").stat().st_mtime_ns

    assert "Each trial has a task of its own" in sweep().finish()
    rows = [(row["Pays.pay"], row["seed"], row["status"], row["score"]) for row in results(folder)]
    failed = [("'=x", seed, "failed", "") for seed in "01"]
    assert rows == failed + [(pay, seed, "finished", f"{pay}.0") for pay in "12" for seed in "01"]
    assert "could not convert" in results(folder)[0]["error"]
    assert (folder / "trial-1/seed-0/summary.json").stat().st_mtime_ns == done
    names = [group.name for group in group_runs(find_runs([folder], (), None))]
    assert names[-2:] == ["trial-1: Pays.pay=1", "trial-2: Pays.pay=2"]
    assert "holds another sweep: its bind was" in sweep("--bind", "Agent.tau = 1").finish(2)


@pytest.mark.extras
def test_a_search_prunes_what_is_below_the_median_and_goes_on_from_its_record(launch, tmp_path):
    def sweep(trials):
        flags = ("--search", "Pays.pay = uniform(0, 1)", "--trials", trials, "--jobs", 2)
        limit = ("--bind", "Experiment.epochs = 60", "--bind", "Experiment.val_interval = 2")
        limit += ("--bind", "Experiment.ckpt_interval = 1000")
        return launch(
            "-m", "amago_like", "sweep", *ENV, *flags, *limit, "--run-dir", tmp_path / "s"
        ).finish()

    sweep(4)
    first = results(tmp_path / "s")
    record = json.loads((path := tmp_path / "s/sweep.json").read_text())
    record["trials"] += [{"settings": {"Pays.pay": pay}} for pay in ("0.0", "1.0")]  # as if killed
    path.write_text(json.dumps(record))
    sweep(6)
    *earlier, worst, best = results(tmp_path / "s")
    assert earlier == first and len({row["Pays.pay"] for row in first}) == 4
    assert all(float(row["score"]) == pytest.approx(float(row["Pays.pay"])) for row in first)
    assert (worst["status"], best["status"]) == ("pruned", "finished")


@pytest.mark.extras
def test_runs_are_tasks_on_ray(launch, tmp_path):
    flags = ("--grid", "Pays.pay = [1, 2]", "--ray", "local", "--jobs", 2)
    launch("-m", "amago_like", "sweep", *ENV, *flags, "--run-dir", tmp_path / "s").finish()
    assert [row["score"] for row in results(tmp_path / "s")] == ["1.0", "2.0"]
