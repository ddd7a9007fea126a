import pytest

from amago_like.report.aggregates import compare
from amago_like.report.charts import MAX_POINTS, curve_of, plan_sections
from amago_like.report.groups import group_runs
from amago_like.report.runs import find_runs
from tests.report.folders import row, scores, write_run


def charts_of(folder):
    groups = group_runs(find_runs([folder]))
    sections = plan_sections(groups, compare(groups, None, False))
    return {chart.name: chart for section in sections for chart in section.charts}


def only_group(chart):
    (seeds,) = chart.curves.values()
    return seeds


def test_the_mean_and_its_interval_cover_what_all_finished_seeds_do(tmp_path):
    write_run(tmp_path / "seed-0", scores(0, 1, 2, 3), 0, score=3)
    write_run(tmp_path / "seed-1", scores(2, 6, every=200), 1, score=6)
    write_run(tmp_path / "seed-2", scores(50, 50), 2)
    charts = charts_of(tmp_path)
    assert list(charts) == ["Score by frames", "Score by seconds"]
    seeds = only_group(charts["Score by frames"])
    assert len(seeds.curves) == 3
    assert seeds.mean.x.tolist() == [0, 100, 200] and seeds.mean.y.tolist() == [1, 2.5, 4]
    assert seeds.band[1] - seeds.mean.y == pytest.approx([12.706, 19.059, 25.412], rel=1e-3)


def test_a_run_without_frames_is_charted_against_updates(tmp_path):
    keys = (
        "val/Score",
        "val/Loss",
        "suite/push/Score",
        "train-update/Loss",
        "train-update/Goal Loss",
    )
    write_run(tmp_path, [row(0, updates, **dict.fromkeys(keys, 1)) for updates in (0, 10)])
    assert list(charts_of(tmp_path)) == [
        "Score by updates",
        "Score by seconds",
        "Suite push by updates",
        "Training loss by updates",
        "Held-out loss by updates",
        "Goal loss by updates",
    ]


@pytest.mark.parametrize(("word", "first"), [("Attempt", 0), ("Trial", 0), ("Episode", 1)])
def test_attempts_count_from_one_and_come_from_the_latest_evaluation(tmp_path, word, first):
    def attempts(env, *rates):
        return {f"val/Average {word} {n} Success in {env}": r for n, r in enumerate(rates, first)}

    latest = attempts("A", 0, 0.5) | attempts("B", 0.5, 1)
    write_run(tmp_path, [row(0, **attempts("C", 9, 9, 9)), row(100, **latest)])
    x, y = only_group(charts_of(tmp_path)["Success by attempt"]).mean
    assert x.tolist() == [1, 2] and y.tolist() == [0.25, 0.75]


def test_time_that_no_activity_claims_is_shown_too(tmp_path):
    spent = {"time/update (seconds)": 3, "time/evaluation (seconds)": 20}
    write_run(tmp_path, [row(100, **spent), row(900)])
    (seconds,) = charts_of(tmp_path)["Time by activity"].seconds.values()
    assert seconds == {"update": 3, "evaluation": 20, "other": 2}


def test_a_long_curve_is_shortened_and_keeps_its_ends():
    x, y = curve_of({n: 2.0 * n for n in range(5000)})
    assert len(x) <= MAX_POINTS and (x[0], x[-1]) == (0, 4999) and y == pytest.approx(2 * x)
