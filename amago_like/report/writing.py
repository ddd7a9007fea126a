"""From run folders to the files of a report."""

import importlib.util
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from amago_like.errors import ConfigError, import_extra, warn
from amago_like.files import require_writable
from amago_like.report.aggregates import compare, key_of
from amago_like.report.charts import Chart, plan_sections, score_charts
from amago_like.report.drawing import draw_all
from amago_like.report.groups import group_runs
from amago_like.report.media import newest_pictures
from amago_like.report.output import PAGE, replace_report
from amago_like.report.page import Drawn, render, render_glance
from amago_like.report.runs import find_runs, read_run
from amago_like.report.tables import runs_csv, scores_csv, scores_latex
from amago_like.settings.checks import checked, suggestion


def write_report(
    places: Sequence[Path],
    out: Path,
    labels: Sequence[str] = (),
    metric: str | None = None,
    formats: Sequence[str] = (),
    references: Mapping[str, float] | None = None,
    normalize: bool = False,
) -> list[Path]:
    """With the flags of `amago-like report`. Returns the page's path, and then each PNG's."""
    import_extra("matplotlib", "report")
    formats = [formats] if isinstance(formats, str) else formats
    kinds = dict.fromkeys(
        ["png", *checked("formats", formats, Sequence[Literal["png", "pdf", "svg"]])]
    )
    runs = find_runs(places, labels, metric)
    if metric is not None and not any(key_of(run, metric) for run in runs):
        known = {re.sub(r"^val/(Average )?| in .*", "", key) for run in runs for key in run.series}
        raise ConfigError(f"No run has logged '{metric}'.{suggestion(metric, known)}")
    require_writable(out)
    for run in runs:
        if not run.series:
            run.complain(f"{run.name} has logged nothing to draw yet.")
    groups = group_runs(runs)
    comparison = compare(groups, metric, normalize)
    sections = plan_sections(groups, comparison, metric, references)
    charts = [chart for section in sections for chart in section.charts]
    names, files = _file_names(charts), draw_all(charts, groups, list(kinds))
    drawn = list(map(Drawn, charts, names, (own["png"] for own in files)))
    pictures = [picture for run in runs for picture in newest_pictures(run)]
    for problem in (problem for run in runs for problem in run.problems):
        warn(problem)

    contents = {
        "runs.csv": runs_csv(groups).encode(),
        "scores.csv": scores_csv(comparison).encode(),
        "scores.tex": scores_latex(comparison).encode(),
    }
    for name, own in zip(names, files, strict=True):
        contents |= {f"{Path(name).stem}.{kind}": content for kind, content in own.items()}
    replace_report(out, render(groups, comparison, sections, drawn, pictures), contents)
    return [out / name for name in (PAGE, *names)]


def glance(path: Path) -> str:
    """A run's score and learning curve, as HTML. The curve needs matplotlib."""
    groups = group_runs([run := read_run(path, path.name)])
    charts = score_charts(groups)[-2:-1] if importlib.util.find_spec("matplotlib") else []
    return render_glance(run, draw_all(charts, groups)[0]["png"] if charts else None)


def _file_names(charts: list[Chart]) -> list[str]:
    names: list[str] = []
    for chart in charts:
        stem = re.sub(r"[^a-z0-9]+", "-", chart.name.lower())[:100].strip("-")
        numbered = (f"{stem}-{number}.png" for number in itertools.count(2))
        names.append(next(n for n in itertools.chain([f"{stem}.png"], numbered) if n not in names))
    return names
