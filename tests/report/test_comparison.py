"""Methods over tasks and seeds: the statistics, the tables, and long logs."""

import csv
import json
import os
import re

import numpy as np
import pytest
from scipy import stats

from amago_like.cli import main
from amago_like.engine.run.folder import RunFolder
from amago_like.report.aggregates import compare, estimate, interquartile_mean
from amago_like.report.charts import plan_sections
from amago_like.report.drawing import draw_all, shown_range
from amago_like.report.groups import group_runs
from amago_like.report.runs import find_runs, read_run
from amago_like.report.series import SCORE
from amago_like.runs.seeds import describe_seeds
from amago_like.sweeps.ranking import describe_best


def write_run(path, score, seed, env="a", **settings):
    settings = {"Experiment.make_train_env": env} | {
        k.replace("__", "."): v for k, v in settings.items()
    }
    (path / "ckpts").mkdir(parents=True)
    (path / "ckpts/settings.gin").write_text("".join(f"{k} = {v!r}\n" for k, v in settings.items()))
    record = {key: {"value": value, "source": "--bind"} for key, value in settings.items()}
    (path / "ckpts/settings.json").write_text(json.dumps({"format_version": 1, "settings": record}))
    at = {"seconds": 1.0, "total_frames": 10, "gradient_steps": 2}
    (path / "metrics.jsonl").write_text(
        json.dumps(at | {SCORE: score, "val/Average hit in a": -score}) + "\n"
    )
    outcome = {"format_version": 1, "score": score, "seed": seed, "stopped_by": "epochs"}
    (path / "summary.json").write_text(json.dumps(at | outcome))


def report(out, *arguments):
    assert main(["report", *map(str, arguments), "--out", str(out)]) == 0
    rows = csv.DictReader((out / "scores.csv").read_text().splitlines())
    return {(row["method"], row["task"]): row for row in rows}


def test_the_interquartile_mean_by_hand():
    assert interquartile_mean(np.array([100, 1, 2, 3, 4, 5, 6, -50])) == 3.5
    assert interquartile_mean(np.array([100, 1, 2, 3, 4, 5, -50])) == 3


def test_the_spread_between_tasks_is_no_part_of_an_interval():
    assert estimate([np.zeros(3), np.full(3, 100.0)], True).interval == (50, 50)
    assert estimate([np.array([1.0, 2]), np.zeros(1)], True).interval is None


def test_every_table_gives_the_same_interval(tmp_path):
    scores = [3.0, 4.0, 8.0]
    for seed, score in enumerate(scores):
        write_run(tmp_path / f"runs/seed-{seed}", score, seed)
    low, high = stats.t.interval(0.95, 2, 5, stats.sem(scores))
    for row in report(out := tmp_path / "out", tmp_path / "runs").values():
        assert (float(row["low"]), float(row["high"])) == pytest.approx((low, high))
    assert (out / "scores.tex").read_text().count(f"[{low:.4g}, {high:.4g}]") == 2
    assert f"± {high - 5:.3g}" in (out / "index.html").read_text()
    folders = [RunFolder(path) for path in (tmp_path / "runs").iterdir()]
    assert f"5 ± {high - 5:.3g}" in describe_seeds(folders)


def write_sweep(folder):
    """Two methods on two tasks, in an order that gives no method the same place twice."""
    trials = [("Easy-v0", 0.0, 9), ("Easy-v0", 0.5, 7), ("Hard-v0", 0.5, 3), ("Hard-v0", 0.0, 2)]
    for number, (env, aux, score) in enumerate(trials):
        for seed in range(2):
            place = folder / f"trial-{number}/seed-{seed}"
            write_run(place, score + seed, seed, env, Agent__aux=aux, Experiment__epochs=len(env))
    return group_runs(find_runs([folder]))


def test_a_method_has_one_name_and_one_colour_in_every_chart(tmp_path):
    groups = write_sweep(tmp_path)
    sections = plan_sections(groups, compare(groups, None, False))
    charts = [chart for section in sections[:2] for chart in section.charts]
    *curves, overall = (own["svg"].decode() for own in draw_all(charts, groups, ["svg"]))
    assert len(curves) == 2
    for svg in curves:
        legend = svg.partition('id="legend_1"')[2]
        entries = re.findall(r"(?s)stroke: (#\w+).*?<!-- (.*?) -->", legend)
        assert sorted(entries) == [
            ("#0072b2", "Agent.aux=0.0 (2 seeds)"),
            ("#d55e00", "Agent.aux=0.5 (2 seeds)"),
        ]
    assert re.findall(r"<!-- (Agent.*) -->", overall) == ["Agent.aux=0.0", "Agent.aux=0.5"]
    assert re.findall(r"fill: (#\w+); opacity", overall) == ["#0072b2", "#d55e00"]


def test_a_sweeps_best_trial_is_named_for_each_task(tmp_path):
    trials = {f"trial {n}": group.runs for n, group in enumerate(write_sweep(tmp_path))}
    assert describe_best(trials) == [
        "Best on Easy-v0: trial 0, with a mean of 9.5 ± 6.35 (95% interval).",
        "Best on Hard-v0: trial 2, with a mean of 3.5 ± 6.35 (95% interval).",
    ]
    (line,) = describe_best({name: trials[name] for name in ("trial 0", "trial 2")})
    assert "not ranked" in line


def test_runs_that_are_scored_in_one_env_share_a_task(tmp_path):
    for env in ("Easy-v0", "Hard-v0"):
        write_run(tmp_path / env, 2, 0, env, Experiment__make_val_env="Test-v0")
    named = [(group.task, group.method) for group in group_runs(find_runs([tmp_path]))]
    assert named == [("Test-v0", "Easy-v0"), ("Test-v0", "Hard-v0")]


def test_methods_are_compared_over_tasks_at_any_depth(tmp_path):
    runs = tmp_path / "runs"
    for gamma, lead in ((0.9, 0), (0.99, 1)):
        for delay in (0, 10):
            for seed in range(2):
                place = runs / f"{gamma}/deep/down/{delay}/seed-{seed}"
                own = {"Agent__gamma": gamma, "Experiment__env_kwargs": {"delay": delay}}
                write_run(place, delay + lead + 2 * seed, seed, **own)
    os.symlink(runs, runs / "0.9" / "loop")
    rows = report(out := tmp_path / "out", runs, "--format", "pdf", "svg", "--reference", "rule=3")
    assert [rows["Agent.gamma=0.99", "a (delay=10)"][k] for k in ("value", "runs")] == ["12.0", "2"]
    assert [rows[f"Agent.gamma={gamma}", "all"]["value"] for gamma in (0.9, 0.99)] == ["6.0", "7.0"]
    assert (out / "interquartile-mean.pdf").read_bytes().startswith(b"%PDF")
    assert "rule (3)" in (out / "a-delay-0-by-frames.svg").read_text()

    labelled = [runs / "0.99", runs / "0.9/deep", "--labels", "=1+1 & 50%", "-x_y"]
    rows = report(out, *labelled[:-1], "[b]_c", "--metric", "hit", "--normalize")
    assert float(rows["'=1+1 & 50%", "all"]["value"]) == pytest.approx(1 / 3)
    assert r"Task & =1+1 \& 50\% & {[}b{]}\_c \\" in (out / "scores.tex").read_text()
    assert not list(out.glob("*.pdf"))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--metric", "hti"], "Did you mean 'hit'?"),
        (["--labels", "a", "b"], "2 labels for 1 folders"),
    ],
)
def test_a_wrong_flag_is_explained(tmp_path, capsys, flags, said):
    write_run(tmp_path / "run", 1, 0)
    assert main(["report", str(tmp_path / "run"), "--out", str(tmp_path / "out"), *flags]) == 2
    assert said in capsys.readouterr().err


def test_a_wild_first_score_is_off_the_chart_but_an_ordinary_rise_is_not():
    rise = np.linspace(0, 10, 12)
    assert shown_range([np.append(-1e4, rise)]) == (0, 10)
    assert shown_range([np.append(-9, rise)]) == (-9, 10)
    assert shown_range([np.array([9.0, 500, 500, 500, 500])]) == (9, 500)


def test_a_long_log_is_thinned_but_keeps_its_ends_and_extremes(tmp_path):
    rows = (
        {"seconds": n, "total_frames": n, "gradient_steps": n, SCORE: n % 997}
        for n in range(50_000)
    )
    (path := tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    log = read_run(path.parent, "")
    assert 1900 < len(points := log.series[SCORE]) <= 2000 and log.extremes[SCORE] == (0, 996)
    assert (points[0][1], points[-1]) == (0, ((49_999,) * 3, 49_999 % 997))
