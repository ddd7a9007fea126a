"""The HTML page. It has no scripts, and refers to no other file."""

import base64
import html
import re
import statistics
import time
from collections.abc import Iterable
from typing import NamedTuple

from amago_like.intervals import interval_of_mean
from amago_like.report.aggregates import Comparison, Estimate
from amago_like.report.charts import Chart, Section, TimeChart
from amago_like.report.drawing import colour_of
from amago_like.report.findings import findings
from amago_like.report.groups import Group, differing_settings
from amago_like.report.media import Picture
from amago_like.report.output import OPENING
from amago_like.report.runs import Run
from amago_like.report.series import SCORE, Moment
from amago_like.report.tables import grid_of
from amago_like.report.text import describe_interval, figure, printable, shortened
from amago_like.version import __version__

__all__: list[str] = []

_NOTHING = "\N{EN DASH}"
_STYLE = """
* { box-sizing: border-box }
body { margin: 0; background: #f5f6f8; color: #1c2430; font: 15px/1.5 system-ui, sans-serif }
main { max-width: 1280px; margin: auto; padding: 36px 24px 64px }
h1 { margin: 0; font-size: 28px; line-height: 1.25; overflow-wrap: anywhere }
h2 { margin: 40px 0 0; font-size: 19px }
p { margin: 4px 0 14px; max-width: 880px; color: #59626d }
nav { display: flex; flex-wrap: wrap; gap: 8px }
nav a { padding: 3px 13px; color: #0b5c94; text-decoration: none }
nav a, figure, .table, ul { background: white; border: 1px solid #dfe3e8; border-radius: 8px }
ul { padding: 12px 16px 12px 34px; background: #fff8e8; overflow-wrap: anywhere }
.grid { display: grid; gap: 14px; grid-template-columns: repeat(auto-fill, minmax(310px, 1fr)) }
.large { grid-template-columns: repeat(auto-fill, minmax(min(100%, 440px), 1fr)) }
figure { margin: 0; padding: 10px }
figure.wide { grid-column: 1 / -1 }
img { display: block; width: 100% }
img.logged { height: 230px; object-fit: contain; image-rendering: pixelated }
figcaption { margin-top: 8px; font-size: 13px; overflow-wrap: anywhere }
.table { overflow-x: auto }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 7px 16px; text-align: left; vertical-align: top }
th { font-size: 13px; color: #59626d }
td { border-top: 1px solid #e6e9ed }
.scores :is(th, td):not(:first-child, :last-child) { text-align: right; white-space: nowrap }
.scores td:first-child { min-width: 200px; overflow-wrap: anywhere }
.scores td:last-child { white-space: nowrap }
.group td:nth-child(-n + 3) { font-weight: 600 }
.seed td { padding-block: 2px 5px; border: 0; font-size: 13px; color: #59626d }
.seed td:first-child { padding-left: 35px }
.settings td { font: 13px/1.5 ui-monospace, monospace }
.settings td + td { min-width: 130px; overflow-wrap: anywhere }
.key { display: inline-block; width: 11px; height: 11px; margin-right: 8px; border-radius: 3px }
small { font-size: 13px; font-weight: 400; color: #59626d }
"""


class Drawn(NamedTuple):
    chart: Chart
    file_name: str
    png: bytes


class _Html(str):
    """Markup made here. Every other string is escaped as it goes into an element."""


def _element(tag: str, *content: str, **attributes: str) -> _Html:
    inside = "".join(c if isinstance(c, _Html) else html.escape(printable(c)) for c in content)
    settings = "".join(
        f' {name.rstrip("_")}="{html.escape(text if text.isprintable() else printable(text))}"'
        for name, text in attributes.items()
        if text
    )
    return _Html(f"<{tag}{settings}>" + ("" if tag == "img" else f"{inside}</{tag}>"))


def _image(kind: str, content: bytes, **attributes: str) -> _Html:
    source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    return _element("img", src=source, **attributes)


def _row(cells: Iterable[str], kind: str = "", tag: str = "td") -> _Html:
    return _element("tr", *(_element(tag, cell) for cell in cells), class_=kind)


def _table(kind: str, heads: Iterable[str], rows: Iterable[_Html]) -> _Html:
    table = _element("table", _row(heads, tag="th"), *rows, class_=kind)
    return _element("div", table, class_="table")


def _keyed(group: Group, name: str) -> _Html:
    key = _element("span", class_="key", style=f"background: {colour_of(group)}")
    return _element("span", key, name)


def _score_cells(runs: list[Run]) -> list[str]:
    """A final score and a validation are different measures, so they are never averaged."""
    finished = [run for run in runs if run.finished]
    scored = {run: score for run in finished if (score := run.final_score) is not None}
    final = bool(scored)
    scored = scored or {run: score for run in runs if (score := run.latest(SCORE)) is not None}
    scores = list(scored.values())
    mean = figure(statistics.fmean(scores)) if scores else _NOTHING
    interval = interval_of_mean([scores])
    counters = zip(*(run.reached for run in scored or runs), strict=True)
    reached = Moment(*map(statistics.fmean, counters))
    if len(runs) > 1:
        status = f"{sum(run.finished for run in runs)} of {len(runs)} finished"
    elif runs[0].summary:
        status = f"{'finished' if runs[0].finished else 'interrupted'} ({runs[0].stopped_by})"
    else:
        status = "running, or killed"
    return [
        mean if final or not scored else _element("span", _element("small", "so far "), mean),
        "" if interval is None else describe_interval(statistics.fmean(scores), interval),
        f"{reached.total_frames:,.0f}",
        f"{reached.gradient_steps:,.0f}",
        f"{reached.seconds:,.1f}",
        status,
    ]


def _scores(groups: list[Group]) -> list[_Html]:
    rows = []
    for group in groups:
        rows.append(_row([_keyed(group, group.label), *_score_cells(group.runs)], "group"))
        for run in group.runs if len(group.runs) > 1 else ():
            rows.append(_row([run.name, *_score_cells([run])], "seed"))
    caption = "Each run's final evaluation, or its latest validation where it says “so far”."
    if any(len(group.runs) > 1 for group in groups):
        caption += (
            " Runs that differ only in their seed are averaged, with a 95% interval. In "
            "the charts, thin lines are seeds, and the thick line and its band are their mean and "
            "interval as far as all have come. Once two have finished, only finished ones count."
        )
    heads = ("Run", "Score", "95% interval", "Frames", "Updates", "Seconds", "Status")
    return [_element("p", caption), _table("scores", heads, rows)]


def _comparison(comparison: Comparison) -> list[_Html]:
    def cell(one: Estimate | None) -> str:
        if one is None:
            return _NOTHING
        ends = " [{}, {}]".format(*map(figure, one.interval)) if one.interval else ""
        return _element("span", figure(one.value), _element("small", ends))

    rows = (_row([name, *map(cell, cells)]) for name, cells in grid_of(comparison))
    caption = (
        f"{comparison.measure} of the finished runs: means over seeds, and the interquartile mean "
        "(IQM) over tasks and seeds, with 95% intervals. scores.csv and scores.tex have "
        "the same figures."
    )
    return [_element("p", caption), _table("", ["Task", *comparison.means], rows)]


def render_glance(run: Run, png: bytes | None) -> str:
    """For a notebook."""
    score, _, frames, updates, seconds, status = _score_cells([run])
    facts = f"{frames} frames, {updates} updates, {seconds} seconds; {status}"
    parts = [_element("p", _element("b", f"{run.name}: score ", score), f" ({facts})")]
    parts += [_element("p", f"Finding: {finding}") for finding in findings(run)]
    if png is not None:
        parts.append(_image("png", png, alt="The learning curve", width="480"))
    return _element("div", *parts)


def _charts(section: Section, drawn: list[Drawn]) -> list[_Html]:
    figures = [
        _element(
            "figure",
            _image("png", png, alt=chart.name, title=file_name),
            class_="wide" * isinstance(chart, TimeChart),
        )
        for chart, file_name, png in drawn
        if any(chart is own for own in section.charts)
    ]
    size = "grid" if section.small and len(figures) not in (2, 4) else "grid large"
    return [_element("p", section.caption), _element("div", *figures, class_=size)]


def _settings(groups: list[Group]) -> list[_Html]:
    if not (differing := differing_settings(groups)):
        return [_element("p", "No setting that gin recorded differs, other than seeds and names.")]
    heads = ["Setting", *(_keyed(group, group.name) for group in groups)]
    # Another agent or encoder brings dozens of settings that the other runs simply lack.
    known = [index for index, group in enumerate(groups) if group.runs[0].settings]
    keys = sorted(differing, key=lambda key: any(differing[key][i] is None for i in known))
    rows = (_row([key, *(text or _NOTHING for text in differing[key])]) for key in keys)
    caption = "Those that differ between the runs. A dash marks one that a run did not record."
    return [_element("p", caption), _table("settings", heads, rows)]


def _pictures(pictures: list[Picture]) -> list[_Html]:
    figures = []
    for run, key, moment, kind, content in pictures:
        when = f"{moment.total_frames:,.0f} frames"
        when = when if moment.total_frames else f"{moment.gradient_steps:,.0f} updates"
        name = key.removeprefix("video/")
        caption = _element("figcaption", f"{run.name} ", _element("small", f"{name}, at {when}"))
        image = _image(kind, content, alt=f"{name} of {run.name}", class_="logged")
        figures.append(_element("figure", image, caption))
    return [_element("p", "The newest of each kind."), _element("div", *figures, class_="grid")]


def render(
    groups: list[Group],
    comparison: Comparison,
    sections: list[Section],
    drawn: list[Drawn],
    pictures: list[Picture],
) -> str:
    runs = [run for group in groups for run in group.runs]
    parts = {"Scores": _scores(groups)}
    if len(comparison.tasks) * len(comparison.means) > 1:
        parts["By task"] = _comparison(comparison)
    if found := [_element("li", f"{run.name}: {one}") for run in runs for one in findings(run)]:
        parts["Findings"] = [_element("ul", *found)]
    if problems := [_element("li", problem) for run in runs for problem in run.problems]:
        parts["Warnings"] = [_element("ul", *problems)]
    parts |= {section.title: _charts(section, drawn) for section in sections}
    if pictures:
        parts["Videos and pictures"] = _pictures(pictures)
    if len(groups) > 1:
        parts["Settings"] = _settings(groups)

    names = (re.sub(r"^(trial-\d+): .*", r"\1", group.name) for group in groups[:3])
    title = ", ".join(shortened(name, 60) for name in names)
    title += f" and {len(groups) - 3} more" * (len(groups) > 3)
    count = f"{len(runs)} run{'s' * (len(runs) > 1)}"
    written = f"{count}, as of {time.strftime('%Y-%m-%d %H:%M %Z')}. amago_like {__version__}"
    anchors = {name: re.sub(r"\W", "-", name.lower()) for name in parts}
    body = [
        _element("h1", title),
        _element("p", written),
        _element("nav", *(_element("a", name, href=f"#{anchors[name]}") for name in parts)),
        *(
            _element("section", _element("h2", name), *content, id=anchors[name])
            for name, content in parts.items()
        ),
    ]
    head = '<meta charset="utf-8">\n<meta name="viewport" content="width=device-width">\n'
    head += f"{_element('title', title)}\n<style>{_STYLE}</style>\n"
    return OPENING + head + "<main>\n" + "\n".join(body) + "\n</main>\n</html>\n"
