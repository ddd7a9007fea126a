"""Fills the HTML templates beside this module. Jinja escapes every value that goes into them."""

import base64
import re
import statistics
import time
from collections.abc import Mapping
from typing import NamedTuple

import jinja2

from amago_like.engine.logging.reporting import describe_estimate
from amago_like.errors import FormatError
from amago_like.report.aggregates import Comparison
from amago_like.report.charts import Chart, Section
from amago_like.report.drawing import colour_of
from amago_like.report.findings import findings
from amago_like.report.groups import Group, differing_settings
from amago_like.report.runs import RunRecord
from amago_like.report.series import SCORE, Moment
from amago_like.report.tables import grid_of
from amago_like.report.text import describe_interval, figure, printable, shortened
from amago_like.system.intervals import interval_of_mean
from amago_like.system.version import __version__

_MAX_PICTURE_BYTES = 20_000_000
_SIGNATURES = {b"GIF8": "gif", b"\x89PNG": "png"}


class LoggedPicture(NamedTuple):
    """An image file that a run logged. `kind` is "gif" or "png"."""

    run: RunRecord
    key: str
    moment: Moment
    kind: str
    content: bytes


def newest_pictures(run: RunRecord) -> list[LoggedPicture]:
    """Read the newest picture of each key. All of them would make the page too big to send."""
    pictures = []
    for key, (moment, logged) in run.pictures.items():
        try:
            pictures.append(LoggedPicture(run, key, moment, *_read_picture(run, logged)))
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            run.problems.append(f"{logged!r}, logged by {run.name}, is left out: {reason}.")
    return pictures


def _read_picture(run: RunRecord, logged: str) -> tuple[str, bytes]:
    path = (run.path / logged).resolve()
    # Someone else's run must not pull this user's private files into a report.
    if not path.is_relative_to(run.path.resolve()):
        raise FormatError("it lies outside the run's folder")
    if not path.is_file():
        raise FormatError("there is no such file")
    if path.stat().st_size > _MAX_PICTURE_BYTES:
        raise FormatError(f"it has more than {_MAX_PICTURE_BYTES:,} bytes")
    content = path.read_bytes()
    if content[:4] not in _SIGNATURES:
        raise FormatError("it is not a GIF or a PNG")
    return _SIGNATURES[content[:4]], content


class ScoreRow(NamedTuple):
    """The score of a run or a group. `is_interim` marks one that comes from validations."""

    score: str
    is_interim: bool
    interval: str
    reached: Moment
    status: str


def _score_row(runs: list[RunRecord]) -> ScoreRow:
    """Average the final scores or, without any, the latest validations. The two are never mixed."""
    final = {run: run.final_score for run in runs if run.finished and run.final_score is not None}
    latest = {run: run.series[SCORE][-1][1] for run in runs if SCORE in run.series}
    scored = final or latest
    counters = zip(*(run.reached for run in scored or runs), strict=True)
    reached = Moment(*map(statistics.fmean, counters))
    if len(runs) > 1:
        status = f"{sum(run.finished for run in runs)} of {len(runs)} finished"
    elif runs[0].summary:
        status = f"{'finished' if runs[0].finished else 'interrupted'} ({runs[0].stopped_by})"
    else:
        status = "running, or killed"
    if not scored:
        return ScoreRow("\N{EN DASH}", False, "", reached, status)
    mean = statistics.fmean(scored.values())
    interval = interval_of_mean([list(scored.values())])
    described = "" if interval is None else describe_interval(mean, interval)
    return ScoreRow(figure(mean), not final, described, reached, status)


def _render(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("amago_like.report", "."),
        autoescape=True,
        extensions=["jinja2.ext.do"],
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {
        "base64": lambda content: base64.b64encode(content).decode(),
        "colour": colour_of,
        "described": lambda estimate: describe_estimate(estimate.model_dump()),
        "figure": figure,
        "findings": findings,
        "score_row": _score_row,
        "whole": "{:,.0f}".format,
    }
    return environment.get_template(template).render(values)


def render_notebook_view(run: RunRecord, png: bytes | None) -> str:
    """Return a run's score, findings and learning curve as a fragment of HTML."""
    return _render("notebook.html", run=run, png=png)


def render_page(
    groups: list[Group],
    comparison: Comparison,
    sections: list[Section],
    pngs: Mapping[Chart, tuple[str, bytes]],
    pictures: list[LoggedPicture],
) -> str:
    """Return the report's page. `pngs` has the name and the contents of each chart's file."""
    runs = [run for group in groups for run in group.runs]
    names = [re.sub(r"^(trial-\d+): .*", r"\1", group.name) for group in groups[:3]]
    # Another agent or encoder brings dozens of settings that the other runs lack. Those go last.
    settings = sorted(differing_settings(groups).items(), key=lambda row: row[1].count(None))
    return _render(
        "page.html",
        names=[shortened(name, 60) for name in names],
        written=f"{time.strftime('%Y-%m-%d %H:%M %Z')}. amago_like {__version__}",
        runs=runs,
        groups=groups,
        comparison=comparison,
        grid=grid_of(comparison),
        findings=[f"{run.name}: {finding}" for run in runs for finding in findings(run)],
        problems=[problem for run in runs for problem in run.problems],
        sections=sections,
        pngs=pngs,
        pictures=pictures,
        settings=settings,
    )
