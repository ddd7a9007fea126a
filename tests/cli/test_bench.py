import json

import pytest
import torch

from amago_like.bench.counting import count_launches
from amago_like.bench.gpu import GpuCheck
from amago_like.bench.measure import measure_case
from amago_like.cli import main
from tests.engine.graphs.cases import QUIET


@pytest.mark.extras
def test_bench_reports_rates_beside_their_limits(launch):
    output = launch(
        "-m", "amago_like", "bench", "load", "context-512", "collect-small-a", "--json"
    ).finish()
    report = json.loads(output[output.index("{") :])
    assert list(report["cases"]) == ["collect-small-async", "load", "context-512"]
    assert all(case["rate"] > 0 < case["share_of_limit"] for case in report["cases"].values())
    assert report["cases"]["context-512"]["memory_growth_mb"] > 0
    assert report["yardsticks"]["Gymnasium async frames/s"] > 0


WITHOUT_SIDE_NETWORKS = ["explorer = False", "reward_model = False", "transition_width = 0"]


@pytest.mark.extras
@pytest.mark.parametrize(
    ("settings", "most"), [(WITHOUT_SIDE_NETWORKS, (100, 700)), ([], (130, 1200))]
)
def test_the_recipes_cases_count_launches(settings, most):
    yardsticks, bindings = {"float32 matmul GFLOP/s": 100}, [f"Agent.{one}" for one in settings]
    cases = ("recipe-update", "recipe-act")
    update, act = (measure_case(name, yardsticks, bindings) for name in cases)
    assert 20 < act["launches"] < most[0] < update["launches"] < most[1]
    assert 0 < act["share_of_limit"] < update["share_of_limit"] < 1


def test_views_and_allocations_are_no_launches(experiment):
    run, x = experiment(), torch.ones(2, 3)
    assert count_launches(run, lambda: (x.T[0].exp() + torch.empty(2)).view(-1).split(1)) == 2


def test_the_check_of_the_gpu_needs_one(launch):
    child = launch("-m", "amago_like", "bench", "--gpu", fork=True, CUDA_VISIBLE_DEVICES="")
    assert "but torch" in child.finish(status=2)


@pytest.mark.simulated
def test_the_check_of_the_gpu_runs_its_parts(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    small = [*QUIET, "Experiment.epochs = 2", "Experiment.parallel_actors = 4"]
    small += ["Experiment.traj_encoder_type = @IdentityTrajEncoder", "Agent.reward_model = False"]
    small += ["Agent.explorer = False", "Evaluator.final_episodes = 4"]
    check = GpuCheck(tmp_path, [*small, "Experiment.batch_size = 2", "Experiment.max_seq_len = 4"])
    (again,), (ranks,) = check.recording_again(), check.two_ranks()
    assert again.passed and "0 updates skipped" in again.text
    assert "32 updates, 84% graphed" in ranks.text and not ranks.passed  # five are eager


def test_an_unknown_case_is_refused(capsys):
    assert main(["bench", "lode"]) == 2
    assert "Did you mean 'load'?" in capsys.readouterr().err
