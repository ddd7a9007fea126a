"""A finding is made only where the log shows it. Each case has a twin for which it is true."""

import json

import pytest

from amago_like.report.findings import findings
from amago_like.report.runs import TRAINING_RETURN, read_run
from tests.report.folders import row, write_run


def found(path, scores, config="", margin=0.0, reward=1, returns=(22, 23, 24), first_update=0):
    """Of a run with episodes of 200 steps, and validations of 4 episodes."""
    rows = []
    for index, (score, trained) in enumerate(zip(scores, returns, strict=True)):
        metrics = {"val/Score": score, "val/Score Margin (95%)": margin, "val/Episodes": 4}
        metrics |= {TRAINING_RETURN: trained, "train-rollout/Episode Length": 200}
        metrics |= {f"train-steps/{end} Reward": reward for end in ("Lowest", "Highest")}
        rows.append(row(1000 * (index + 1), first_update + 100 * index, **metrics))
    write_run(path, rows, score=scores[-1], config=f"Experiment.max_seq_len = 3\n{config}")
    return " ".join(findings(read_run(path, "run")))


RANDOM = "Evaluator.random_score = 22"


@pytest.mark.parametrize(
    ("scores", "options", "is_stuck"),
    [
        ([9, 21, 24], {"config": RANDOM, "margin": 8}, True),
        ([9, 100, 223], {"config": RANDOM, "margin": 150}, False),
        ([9, 60, 90], {"config": RANDOM, "margin": 200}, False),
        ([400, 21, 24], {"config": RANDOM, "margin": 8}, False),
        ([22, 22, 22], {}, True),
        ([223, 223, 223], {"returns": [223, 224, 222], "first_update": 100}, False),
        ([223] * 3, {"returns": [223, 224, 222], "config": "Experiment.init_from = 'a'"}, False),
        (
            [9, 223, 223],
            {"returns": [500, 499, 498], "config": "Experiment.agent_type = @CloningAgent"},
            False,
        ),
    ],
)
def test_the_score_has_not_risen(tmp_path, scores, options, is_stuck):
    assert ("has not risen" in found(tmp_path, scores, **options)) == is_stuck


@pytest.mark.parametrize(
    ("scores", "config", "has_nothing"),
    [
        ([0, 0, 0], "", True),
        ([0, 0.5, 0.82], "Evaluator.metric = 'Success'", False),
        ([0, 0.5, 0.82], "", False),
        ([0, 0, 0], "Experiment.agent_type = @DiffusionPlanner", False),
        ([0, 0, 0], "Experiment.data_from = '/logs'", False),
        ([0, 0, 0], "DiskTrajDataset.relabeler = @Hindsight()", False),
    ],
)
def test_there_was_nothing_to_learn_from(tmp_path, scores, config, has_nothing):
    said = found(tmp_path, scores, config, reward=0, returns=[0, 0, 0])
    assert ("nothing to learn from" in said) == has_nothing


@pytest.mark.parametrize(("activity", "cause"), [("env", "The env"), ("waiting", "Collecting")])
def test_waiting_for_another_process_is_not_blamed_on_the_env(tmp_path, activity, cause):
    summary = write_run(tmp_path, [row(200)], score=1) / "summary.json"
    timed = json.loads(summary.read_text()) | {"seconds_by_activity": {activity: 8}}
    summary.write_text(json.dumps(timed))
    (finding,) = findings(read_run(tmp_path, "run"))
    assert finding.startswith(f"{cause} is the bottleneck: 80%")
