import base64
import re
import sys

import markupsafe
import numpy as np
import pytest

from amago_like.cli import main
from amago_like.engine.logging.media import Video
from amago_like.system.files import digest, write_json
from tests.report.folders import row, scores, write_run


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report(*arguments):
    return main(["report", *map(str, arguments)])


def embedded(page):
    return [base64.b64decode(data) for data in re.findall(r'src="data:[^,]+,([^"]+)"', page)]


def test_a_real_run_gives_one_page_that_needs_no_other_file(experiment, tmp_path, capsys):
    run = experiment(epochs=1, train_batches_per_epoch=0)
    run.log({"film": Video(np.zeros((2, 4, 4, 3), np.uint8))}, key="video")
    run.learn()
    assert report(run.folder.path) == 0 and not capsys.readouterr().err
    page = (tmp_path / "report/index.html").read_text()
    charts = {path.stem: path.read_bytes() for path in tmp_path.glob("report/*.png")}
    assert {"score-by-frames", "score-by-seconds", "time-by-activity"} <= charts.keys()
    (video,) = run.folder.path.glob("videos/*.gif")
    assert sorted(embedded(page)) == sorted([*charts.values(), video.read_bytes()])
    assert not re.search(r'<script|<link|(src|href)="(?!data:|#)', page)
    assert f"<td>{run.outcome['score']:.4g}</td>" in page

    # A later report takes the place of this one, and leaves other files alone.
    (tmp_path / "report/mine.png").touch()
    assert report(write_run(tmp_path / "new", [])) == 0
    assert "nothing to draw yet" in capsys.readouterr().err
    assert {path.name for path in tmp_path.glob("report/*")} == {
        ".report-checksums.json",
        "index.html",
        "mine.png",
        "runs.csv",
        "scores.csv",
        "scores.tex",
    }


def test_names_stay_text_and_only_final_scores_are_averaged(tmp_path, monkeypatch):
    name, drawn = r'_<b>"$\oops{$&', set()
    for seed, score in enumerate([1, 3, None]):
        rows = [row(n, **{f"suite/../{name}/Score": n + seed}) for n in (100, 200)]
        write_run(tmp_path / name / f"seed-{seed}", rows, seed, score, f"A.b = '{name}'")
    write_run(tmp_path / "other", [row(100, **{"val/Episodes": 1})], config="A.b = 2")

    from matplotlib.backends.backend_agg import RendererAgg

    draw_text = RendererAgg.draw_text

    def noting(renderer, context, x, y, text, *rest, **options):
        drawn.add((text, options["ismath"]))
        draw_text(renderer, context, x, y, text, *rest, **options)

    monkeypatch.setattr(RendererAgg, "draw_text", noting)
    assert report(name, "other", "--out", "out") == 0
    assert {(f"{name} (2 of 3 seeds)", False), (f"Suite ../{name}", False)} <= drawn
    page = (tmp_path / "out/index.html").read_text()
    assert "<b>" not in page and f"<td>&#39;{markupsafe.escape(name)}&#39;</td>" in page
    assert "<td>2</td><td>± 12.7</td>" in page and "2 of 3 finished" in page
    assert [path.name for path in tmp_path.rglob("*.png")] == ["suite-b-oops-by-frames.png"]


def test_only_pictures_in_the_run_folder_are_embedded(tmp_path, capsys):
    logged = {"a": "good.png", "b": "../private.png", "c": "gone.gif", "d": "text.gif"}
    run = write_run(tmp_path / "run", [row(0, a="old.png"), row(10, **logged)])
    (run / "good.png").write_bytes(b"\x89PNG good")
    (tmp_path / "private.png").write_bytes(b"\x89PNG private")
    (run / "text.gif").write_text("text")
    assert report(run) == 0
    page, error = (tmp_path / "report/index.html").read_text(), capsys.readouterr().err
    assert embedded(page) == [b"\x89PNG good"]
    for reason in ("outside the run", "no such file", "not a GIF"):
        assert reason in error and reason in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere", "does not exist"),
        ("site", "no run in site"),
        ("run/metrics.jsonl", "is not a folder"),
        ("newer", "format version 99"),
        ("run --out site", "is not ours"),
        ("run --out site/index.html", "Cannot write"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, capsys, arguments, message):
    write_run(tmp_path / "run", scores(1))
    (write_run(tmp_path / "newer", []) / "summary.json").write_text('{"format_version": 99}')
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").write_text("mine")
    assert report(*arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and (tmp_path / "site/index.html").read_text() == "mine"


def test_the_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert report(".") == 2 and "'report' extra" in capsys.readouterr().err


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["scores.csv", "scores.tex", "runs.csv", "score-by-seconds.png"])
def test_a_file_of_the_users_is_never_replaced(tmp_path, capsys, name):
    (tmp_path / "report").mkdir()
    (tmp_path / "report" / name).write_text("mine")
    assert report(write_run(tmp_path / "run", scores(1))) == 2
    assert name in capsys.readouterr().err and contents(tmp_path / "report") == {name: b"mine"}


def test_a_report_replaces_only_what_is_still_as_it_wrote_it(tmp_path):
    run, out = write_run(tmp_path / "run", scores(1, 2)), tmp_path / "report"
    assert report(run) == 0
    for name in ("scores.tex", "index.html"):
        written = (out / name).read_bytes()
        (out / name).write_bytes(written + b"my note")
        before = contents(out)
        assert report(run) == 2 and contents(out) == before
        (out / name).write_bytes(written)
    mine = {"score-by-frames.pdf": b"my figure", "score-by-seconds.png": b"retouched"}
    for name, content in mine.items():
        (out / name).write_bytes(content)
    assert report(write_run(tmp_path / "empty", [])) == 0
    assert contents(out).items() > mine.items() and "score-by-frames.png" not in contents(out)


def test_a_list_of_checksums_deletes_nothing_outside_its_folder(tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    listed = {"../mine.txt": [digest(b"mine")], str(tmp_path / "mine.txt"): [digest(b"mine")]}
    write_json(tmp_path / "report/.report-checksums.json", listed)
    assert report(write_run(tmp_path / "run", [])) == 0
    assert (tmp_path / "mine.txt").read_text() == "mine"
