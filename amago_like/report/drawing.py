"""Draws charts. Only this module uses matplotlib, and never through pyplot's state."""

import io
import itertools
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from amago_like.errors import ConfigError, import_extra, warn
from amago_like.files import OUR_MARK, atomic_write, require_replaceable, require_writable
from amago_like.report.charts import ATTEMPT, Chart, IntervalChart, LineChart, TimeChart
from amago_like.report.groups import Group
from amago_like.report.tables import overall_title
from amago_like.report.text import compact, wrapped
from amago_like.report.text import figure as figure_text

__all__: list[str] = []

# Okabe and Ito's, which readers with any common colour blindness can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_MARKERS = "os^DvPX*<>ph"
_NEUTRAL = "#555555"
_DASHES = ("-", "--", ":", "-.")
_ACTIVITY_COLOURS = {
    "env": "#009e73",
    "acting": "#8fd3bf",
    "loading": "#56b4e9",
    "update": "#0072b2",
    "waiting": "#d55e00",
    "other": "#b8bec6",
    "evaluation": "#e69f00",
}
_WIDTH_INCHES, _LINE_INCHES, _DOTS_PER_INCH = 4.8, 0.18, 200
_MARKED_POINTS, _MARKERS_ON_A_LINE = 12, 5
FORMATS = ("png", "pdf", "svg")
_STYLE = {
    "text.parse_math": False,  # or a name with two dollar signs would be read as a formula
    "font.size": 9,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a929c",
    "axes.axisbelow": True,
    "grid.color": "#e6e9ed",
    "xtick.color": "#59626d",
    "ytick.color": "#59626d",
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "legend.handlelength": 3,  # long enough to show its dashes
}


def colour_of(group: Group) -> str:
    """A method has one colour, in every chart and on every task."""
    return _COLOURS[group.colour % len(_COLOURS)]


def _dashes_of(group: Group) -> str:
    """Methods that must share a colour differ in their dashes."""
    return _DASHES[group.colour // len(_COLOURS) % len(_DASHES)]


def draw_all(
    charts: Sequence[Chart], groups: list[Group], formats: Sequence[str] = ("png",)
) -> list[dict[str, bytes]]:
    """Each chart's files, by format."""
    style = import_extra("matplotlib.style", "report")
    # The default first, since a user's matplotlibrc may send all text through TeX.
    with style.context(["default", _STYLE]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        tasks = list(dict.fromkeys(group.task for group in groups))
        figures = (_draw(chart, tasks) for chart in charts)
        pictures = [{kind: _saved(figure, kind) for kind in formats} for figure in figures]
    # matplotlib warns once for each such character of each chart.
    others = [warning for warning in caught if "missing from" not in str(warning.message)]
    if len(others) < len(caught):
        warn("The charts' font lacks some characters of the names. The page's tables have them.")
    for message in dict.fromkeys(str(warning.message) for warning in others):
        warn(f"matplotlib: {message}")
    return pictures


def _saved(figure: Any, kind: str, **metadata: str) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format=kind, dpi=_DOTS_PER_INCH, metadata=metadata)
    return picture.getvalue()


def check_chart_file(flag: str, path: Path) -> None:
    if path.suffix.lower()[1:] not in FORMATS:
        raise ConfigError(f"{flag} {path} must end in .png, .pdf or .svg.")
    import_extra("matplotlib", "report")
    require_replaceable(flag, path)
    require_writable(path.parent)


def draw_attention(weights: np.ndarray, path: Path) -> None:
    """(layers, timesteps, lags), as a heat map for each layer."""
    with import_extra("matplotlib.style", "report").context(["default", _STYLE]):
        size = (1 + 0.7 * _WIDTH_INCHES * len(weights), 3.2)
        figure = import_extra("matplotlib.figure", "report").Figure(size, layout="constrained")
        panels = figure.subplots(1, len(weights), squeeze=False, sharey=True)[0]
        shades = import_extra("matplotlib.colors", "report").PowerNorm(0.5, 0, 1)
        for layer, (axes, own) in enumerate(zip(panels, weights, strict=True), 1):
            image = axes.imshow(own.T, "Blues", shades, aspect="auto", origin="lower")
            axes.set(title=f"Layer {layer}", xlabel="Timestep")
            axes.locator_params(integer=True)
        panels[0].set_ylabel("Lag (steps back)")
        figure.colorbar(image, label="Attention, as the mean over heads")
        with atomic_write(path) as file:
            file.write(_saved(figure, path.suffix.lower()[1:], Creator=OUR_MARK))


def _draw(chart: Chart, tasks: list[str]) -> Any:
    figure = import_extra("matplotlib.figure", "report").Figure(layout="constrained")
    axes = figure.subplots()
    title = wrapped(chart.title, 42)
    axes.set_title(title)
    axes.xaxis.set_major_formatter(lambda value, _: compact(value))
    if isinstance(chart, IntervalChart):
        _draw_intervals(axes, chart)
        figure.set_size_inches(1.4 * _WIDTH_INCHES, 1.0 + _height_of_rows(axes))
        return figure
    if isinstance(chart, LineChart):
        entries = _draw_lines(axes, chart, tasks)
        width, height = _WIDTH_INCHES, 3.0 + _LINE_INCHES * title.count("\n")
    else:
        entries = _draw_time(axes, chart, several_tasks=len(tasks) > 1)
        width, height = 2 * _WIDTH_INCHES, 1.1 + _height_of_rows(axes)
    labels = [wrapped(label, 58) for label, _ in entries]
    columns = max(1, min(len(labels), int(width * 14) // (max(map(len, labels)) + 9)))
    # matplotlib drops an entry whose label starts with an underscore, so the text is set after.
    handles = [handle for _, handle in entries]
    legend = figure.legend(handles, ["-"] * len(labels), loc="outside lower center", ncols=columns)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    lines = sum(1 + label.count("\n") for label in labels)
    figure.set_size_inches(width, height + _LINE_INCHES * math.ceil(lines / columns))
    return figure


def _height_of_rows(axes: Any) -> float:
    """Return the inches that a bar chart needs for the names of its rows."""
    lines = [1 + label.get_text().count("\n") for label in axes.get_yticklabels()]
    return _LINE_INCHES * len(lines) * max(2, *lines)


def _draw_intervals(axes: Any, chart: IntervalChart) -> None:
    overall = chart.comparison.overall
    for row, (method, one) in enumerate(overall.items()):
        low, high = one.interval or (one.value, one.value)
        axes.barh(row, high - low, 0.6, low, color=colour_of(chart.groups[method]), alpha=0.6)
        axes.vlines(one.value, row - 0.3, row + 0.3, color="black")
    names = [wrapped(chart.groups[method].legend, 44) for method in overall]
    axes.set_yticks(range(len(overall)), names)
    axes.set_xlabel(wrapped(f"{overall_title(chart.comparison)}: {chart.comparison.measure}", 50))
    axes.use_sticky_edges = False
    axes.invert_yaxis()
    axes.tick_params("y", length=0, labelcolor="black")
    axes.grid(axis="x")


def shown_range(curves: Sequence[np.ndarray]) -> tuple[float, float]:
    """Without first values that lie so far from all others that they would flatten them."""
    values = np.concatenate(curves)
    later = np.concatenate([curve[min(3, 1 + len(curve) // 20) :] for curve in curves])
    if len(later) >= 4 and (spread := np.ptp(later)):
        values = values[(values >= later.min() - 3 * spread) & (values <= later.max() + 3 * spread)]
    return values.min(), values.max()


def _markers_by_task(chart: LineChart, tasks: list[str]) -> dict[str, str]:
    """Where tasks share a chart, markers tell them apart, since colours stand for methods."""
    shown = {group.task for group in chart.bundles}
    markers = zip(tasks, itertools.cycle(_MARKERS))
    return {task: marker for task, marker in markers if task in shown and len(tasks) > 1}


def _draw_lines(axes: Any, chart: LineChart, tasks: list[str]) -> list[tuple[str, Any]]:
    markers, entries = _markers_by_task(chart, tasks), {}
    is_of_one_task = len(markers) < 2
    for group, bundle in chart.bundles.items():
        colour = colour_of(group)
        for curve in bundle.curves if len(bundle.curves) > 1 else ():
            dot = "." if len(curve.x) == 1 else ""
            axes.plot(*curve, color=colour, linewidth=0.6, alpha=0.4, marker=dot)
        x, y = bundle.mean or (np.empty(0), np.empty(0))
        measured = all(len(curve.x) >= len(x) for curve in bundle.curves if len(curve.x) > 1)
        dot = "o" if measured and len(x) <= _MARKED_POINTS else ""
        style = {"color": colour, "linestyle": _dashes_of(group), "lw": 1.7, "zorder": 3}
        if is_of_one_task:
            name = group.legend + group.describe_seeds(bundle.averaged)
            (entries[name],) = axes.plot(x, y, marker=dot, ms=3.5, **style)
        else:
            every = max(1, len(x) // _MARKERS_ON_A_LINE)
            axes.plot(x, y, marker=markers[group.task], markevery=every, ms=4.5, **style)
            (entries[group.legend],) = axes.plot([], [], **style)
        if bundle.band is None:
            continue
        if len(x) == 1:
            axes.vlines(x, *bundle.band, color=colour, alpha=0.4)
        else:
            axes.fill_between(x, *bundle.band, color=colour, alpha=0.14, linewidth=0)

    for task, marker in () if is_of_one_task else markers.items():
        (entries[task],) = axes.plot([], [], color=_NEUTRAL, linestyle="", marker=marker, ms=4.5)
    for group, bundle in chart.others.items():
        x, y = bundle.mean or (np.empty(0), np.empty(0))
        cross = "x" if len(x) <= _MARKED_POINTS else ""
        axes.plot(x, y, color=colour_of(group), linestyle=":", lw=1.4, marker=cross, ms=4)
    if chart.others:
        (entries[chart.other],) = axes.plot([], [], color=_NEUTRAL, linestyle=":", marker=cross)
    levels = {
        name: axes.axhline(level, color=_NEUTRAL, linestyle=dashes, lw=1)
        for (name, level), dashes in zip(chart.levels.items(), itertools.cycle(_DASHES[1:]))
    }

    # The interval of two seeds is 13 standard errors each way, and would flatten every curve.
    bundles = [*chart.bundles.values(), *chart.others.values()]
    least, most = shown_range([curve.y for bundle in bundles for curve in bundle.curves])
    reach = 3 * (most - least) or np.inf  # a level that is further off would do so too
    near = [level for level in chart.levels.values() if least - reach <= level <= most + reach]
    least, most = min([least, *near]), max([most, *near])
    if margin := (most - least) / 4:
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, least - margin), min(high, most + margin))
    for name, level in chart.levels.items():
        remark = "" if level in near else ", off the chart"
        entries[f"{name} ({figure_text(level)}{remark})"] = levels[name]
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    axes.locator_params(nbins=6)
    if chart.x_label != "Seconds":
        axes.locator_params("x", integer=True, min_n_ticks=1)
    if chart.x_label == ATTEMPT:
        axes.locator_params("x", nbins=12)
    axes.grid()
    return list(entries.items())


def _draw_time(axes: Any, chart: TimeChart, several_tasks: bool) -> list[tuple[str, Any]]:
    rows, entries = list(chart.seconds.values()), []
    ends, totals = np.zeros(len(rows)), np.array([sum(row.values()) for row in rows])
    for name in dict.fromkeys([*_ACTIVITY_COLOURS, *(name for row in rows for name in row)]):
        seconds = np.array([row.get(name, 0.0) for row in rows])
        if not seconds.any():
            continue
        colour = _ACTIVITY_COLOURS.get(name, "#cc79a7")
        bars = axes.barh(range(len(rows)), seconds, 0.68, ends, color=colour, edgecolor="white")
        shares = [
            f"{part / total:.0%}" if part > totals.max() / 20 else ""
            for part, total in zip(seconds, totals, strict=True)
        ]
        ink = "white" if name in ("env", "update", "waiting") else "#1c2430"
        axes.bar_label(bars, shares, label_type="center", color=ink, fontsize=8)
        entries.append((name, bars))
        ends = ends + seconds
    names = [f"{one.task}: {one.legend}" if several_tasks else one.legend for one in chart.seconds]
    axes.set_yticks(range(len(rows)), [wrapped(name, 50) for name in names])
    axes.set(xlabel="Seconds", xlim=(0, totals.max() * 1.02), ylim=(len(rows) - 0.5, -0.5))
    axes.tick_params("y", length=0, labelcolor="black")
    axes.grid(axis="x")
    return entries
