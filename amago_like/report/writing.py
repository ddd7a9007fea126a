"""Writes the files of a report, given run folders."""

import importlib.util
import itertools
import re
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Literal

from amago_like.errors import ConfigError, import_extra, warn
from amago_like.report.aggregates import compare, key_of
from amago_like.report.charts import Chart, plan_sections, score_charts
from amago_like.report.drawing import draw_all
from amago_like.report.groups import group_runs
from amago_like.report.output import replace_own_files
from amago_like.report.page import newest_pictures, render_notebook_view, render_page
from amago_like.report.runs import find_runs, read_run
from amago_like.report.tables import runs_csv, scores_csv, scores_latex
from amago_like.settings.checks import checked, suggestion
from amago_like.system.files import require_writable


def write_report(
    places: Sequence[Path],
    out: Path,
    labels: Sequence[str] = (),
    metric: str | None = None,
    formats: Sequence[str] = (),
    references: Mapping[str, float] | None = None,
    normalize: bool = False,
) -> Path:
    """Do what `amago-like report` does, with its flags. Return the path of the page."""
    import_extra("matplotlib", "report")
    formats = [formats] if isinstance(formats, str) else formats
    checked("formats", formats, Sequence[Literal["png", "pdf", "svg"]])
    runs = find_runs(places, labels, metric)
    if metric is not None and not any(key_of(run, metric) for run in runs):
        known = {re.sub(r"^val/(Average )?| in .*", "", key) for run in runs for key in run.series}
        raise ConfigError(f"No run has logged '{metric}'.{suggestion(metric, known)}")
    require_writable(out)
    pictures = []
    for run in runs:
        if not run.series:
            run.problems.append(f"{run.name} has logged nothing to draw yet.")
        pictures += newest_pictures(run)
        for problem in run.problems:
            warn(problem)

    groups = group_runs(runs)
    comparison = compare(groups, metric, normalize)
    sections = plan_sections(groups, comparison, metric, references)
    charts = [chart for section in sections for chart in section.charts]
    files = {
        "runs.csv": runs_csv(groups).encode(),
        "scores.csv": scores_csv(comparison).encode(),
        "scores.tex": scores_latex(comparison).encode(),
    }
    pngs = {}
    drawings = draw_all(charts, groups, list(dict.fromkeys(["png", *formats])))
    for chart, by_format in zip(charts, drawings, strict=True):
        stem = _unused_stem(chart, files)
        files |= {f"{stem}.{kind}": content for kind, content in by_format.items()}
        pngs[chart] = f"{stem}.png", by_format["png"]
    files["index.html"] = render_page(groups, comparison, sections, pngs, pictures).encode()
    replace_own_files(out / ".report-checksums.json", files)
    return out / "index.html"


def notebook_view(path: Path) -> str:
    """Return a run's score and learning curve as HTML. The curve needs matplotlib."""
    run = read_run(path, path.name)
    groups = group_runs([run])
    charts = [chart for chart in score_charts(groups) if chart.x_label != "Seconds"]
    if not (charts and importlib.util.find_spec("matplotlib")):
        return render_notebook_view(run, None)
    return render_notebook_view(run, draw_all(charts[-1:], groups)[0]["png"])


def _unused_stem(chart: Chart, taken: Container[str]) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", chart.name.lower())[:100].strip("-")
    numbered = (f"{stem}-{number}" for number in itertools.count(2))
    return next(one for one in itertools.chain([stem], numbered) if f"{one}.png" not in taken)
