import pytest

from amago_like.envs.vector.histories import OVERALL_RETURN
from amago_like.errors import AmagoWarning
from amago_like.report.groups import differing_settings, group_runs
from amago_like.report.runs import find_runs
from amago_like.report.series import SCORE
from amago_like.report.writing import write_report
from tests.report.folders import row, scores, write_run

pytestmark = pytest.mark.filterwarnings("error::amago_like.errors.AmagoWarning")


def values(run):
    return [value for _, value in run.series[SCORE]]


def append(path, data):
    with open(path / "metrics.jsonl", "ab") as file:
        file.write(data)


def test_a_resumed_live_run_has_no_summary_and_its_half_line_is_no_damage(tmp_path):
    write_run(tmp_path, [row(0, **{f"val/{OVERALL_RETURN}": 1})], score=5)
    assert find_runs([tmp_path])[0].final_score == 5
    append(tmp_path, b'{"seconds": 9, "total_frames": 9, "gradient_steps": 9, "val/Score": 2}\n{"s')
    (run,) = find_runs([tmp_path])
    assert values(run) == [1, 2] and run.final_score is None and not run.finished


def test_damage_costs_a_warning_and_no_more_than_itself(tmp_path):
    write_run(tmp_path, scores(1, None, float("inf"), 10**400, 2))
    append(tmp_path, b'\xff\x00\n[1]\n{"seconds": "soon"}\n')
    (tmp_path / "summary.json").write_text("{")
    (tmp_path / "ckpts/config.txt").write_bytes(b"\xff")
    with pytest.warns(AmagoWarning) as caught:
        write_report([tmp_path], tmp_path / "report")
    (run,) = find_runs([tmp_path])
    assert values(run) == [1, 2] and len(caught) == 4
    for part in ("no settings", "3 in all, from line 6", "not finite", "not valid JSON"):
        assert part in " ".join(run.problems)


def test_a_curve_never_folds_back(tmp_path):
    write_run(tmp_path, scores(1, 2, 3) + scores(4, 5))
    (run,) = find_runs([tmp_path])
    assert values(run) == [4, 5] and "go back" in run.problems[0]


def test_runs_are_grouped_by_their_settings_as_text(tmp_path):
    wrapped = "import no_such_module\nA.sizes = \\\n    [1,\n     {}]"
    for name, size in (("small", 2), ("big", 3)):
        for seed in (10, 2):
            write_run(
                tmp_path / name / f"seed-{seed}", scores(1), seed, config=wrapped.format(size)
            )
    groups = group_runs(find_runs([tmp_path, tmp_path / "big/seed-2"]))
    assert [group.label for group in groups] == ["big (2 seeds)", "small (2 seeds)"]
    assert [run.name for run in groups[0].runs] == ["big/seed-2", "big/seed-10"]
    assert differing_settings(groups) == {"A.sizes": ["[1, 3]", "[1, 2]"]}


def test_runs_that_only_look_alike_are_not_taken_for_seeds(tmp_path):
    for name in ("a/run", "b/run", "b/again"):
        write_run(tmp_path / name, scores(1), seed=0)
    write_run(tmp_path / "c", [row(5, **{"total_frames-Other": 5})], seed=1)
    assert [g.label for g in group_runs(find_runs([tmp_path]))] == ["a/run", "again", "b/run", "c"]
