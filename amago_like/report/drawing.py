"""Draws charts with matplotlib. It avoids pyplot, whose state belongs to the user."""

import io
import itertools
import math
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from amago_like.errors import ConfigError, import_extra, warn
from amago_like.report.charts import ATTEMPT, Chart, IntervalChart, LineChart, TimeChart
from amago_like.report.groups import Group
from amago_like.report.text import compact, wrapped
from amago_like.report.text import figure as format_number
from amago_like.system.files import OUR_MARK, atomic_write, require_replaceable, require_writable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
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
_MAX_MARKED_POINTS, _MARKERS_ON_A_LINE = 12, 5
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

Legend = dict[str, Any]  # each label, with the artist that it stands for


def colour_of(group: Group) -> str:
    """Return the colour of the group's method, which is the same in every chart and task."""
    return _COLOURS[group.colour % len(_COLOURS)]


def _our_style() -> AbstractContextManager[None]:
    # The default comes first, since a user's matplotlibrc may send all text through TeX.
    return import_extra("matplotlib.style", "report").context(["default", _STYLE])


def _new_figure() -> "Figure":
    return import_extra("matplotlib.figure", "report").Figure(layout="constrained")


def _encode(figure: "Figure", kind: str, **metadata: str) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format=kind, dpi=_DOTS_PER_INCH, metadata=metadata)
    return picture.getvalue()


def draw_all(
    charts: Sequence[Chart], groups: list[Group], formats: Sequence[str] = ("png",)
) -> list[dict[str, bytes]]:
    """Return the contents of each chart's files, by format."""
    tasks = list(dict.fromkeys(group.task for group in groups))
    with _our_style(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        figures = (_draw(chart, tasks) for chart in charts)
        pictures = [{kind: _encode(figure, kind) for kind in formats} for figure in figures]
    # matplotlib warns once for each missing character of each chart.
    others = [warning for warning in caught if "missing from" not in str(warning.message)]
    if len(others) < len(caught):
        warn("The charts' font lacks some characters of the names. The page's tables have them.")
    for message in dict.fromkeys(str(warning.message) for warning in others):
        warn(f"matplotlib: {message}")
    return pictures


def check_chart_file(flag: str, path: Path) -> None:
    """Refuse a path at which no chart could be saved, before any work is done for it."""
    if path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ConfigError(f"{flag} {path} must end in .png, .pdf or .svg.")
    import_extra("matplotlib", "report")
    require_replaceable(flag, path)
    require_writable(path.parent)


def draw_attention(weights: np.ndarray, path: Path) -> None:
    """Save (layers, timesteps, lags) attention weights as a heat map for each layer."""
    with _our_style():
        figure = _new_figure()
        figure.set_size_inches(1 + 0.7 * _WIDTH_INCHES * len(weights), 3.2)
        panels = figure.subplots(1, len(weights), squeeze=False, sharey=True)[0]
        shades = import_extra("matplotlib.colors", "report").PowerNorm(0.5, 0, 1)
        for layer, (axes, own) in enumerate(zip(panels, weights, strict=True), 1):
            image = axes.imshow(own.T, "Blues", shades, aspect="auto", origin="lower")
            axes.set(title=f"Layer {layer}", xlabel="Timestep")
            axes.locator_params(integer=True)
        panels[0].set_ylabel("Lag (steps back)")
        figure.colorbar(image, label="Attention, as the mean over heads")
        with atomic_write(path) as file:
            file.write(_encode(figure, path.suffix.lower()[1:], Creator=OUR_MARK))


def _draw(chart: Chart, tasks: list[str]) -> "Figure":
    figure = _new_figure()
    axes = figure.add_subplot()
    title = wrapped(chart.title, 42)
    axes.set_title(title)
    axes.xaxis.set_major_formatter(lambda value, _: compact(value))
    if isinstance(chart, LineChart):
        figure.set_size_inches(_WIDTH_INCHES, 3.0 + _LINE_INCHES * title.count("\n"))
        _add_legend(figure, _draw_lines(axes, chart, tasks) | _draw_levels(axes, chart))
    elif isinstance(chart, IntervalChart):
        figure.set_figwidth(1.4 * _WIDTH_INCHES)
        _draw_intervals(axes, chart)
        _name_rows(figure, [chart.groups[method].legend for method in chart.comparison.overall])
    else:
        figure.set_figwidth(2 * _WIDTH_INCHES)
        legend = _draw_time(axes, chart)
        names = [f"{g.task}: {g.legend}" if len(tasks) > 1 else g.legend for g in chart.seconds]
        _name_rows(figure, names)
        _add_legend(figure, legend)
    return figure


def _add_legend(figure: "Figure", entries: Legend) -> None:
    """Put a legend under the chart, and make the figure taller by its height."""
    labels = [wrapped(label, 58) for label in entries]
    characters_across = int(figure.get_figwidth() * 14)
    columns = max(1, characters_across // (max(map(len, labels)) + 9))
    # matplotlib drops an entry whose label starts with an underscore, so the text is set after.
    blanks = ["-"] * len(labels)
    legend = figure.legend(entries.values(), blanks, loc="outside lower center", ncols=columns)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    lines = sum(1 + label.count("\n") for label in labels)
    figure.set_figheight(figure.get_figheight() + _LINE_INCHES * math.ceil(lines / columns))


def _name_rows(figure: "Figure", names: list[str]) -> None:
    """Label the rows of a bar chart from the top down, and make it tall enough for them."""
    (axes,) = figure.axes
    labels = [wrapped(name, 46) for name in names]
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.tick_params("y", length=0, labelcolor="black")
    axes.grid(axis="x")
    lines_in_a_row = max(2, *(1 + label.count("\n") for label in labels))
    figure.set_figheight(1.1 + _LINE_INCHES * lines_in_a_row * len(labels))


def _draw_intervals(axes: "Axes", chart: IntervalChart) -> None:
    comparison = chart.comparison
    for row, (method, one) in enumerate(comparison.overall.items()):
        low, high = one.interval or (one.value, one.value)
        axes.barh(row, high - low, 0.6, low, color=colour_of(chart.groups[method]), alpha=0.6)
        axes.vlines(one.value, row - 0.3, row + 0.3, color="black")
    axes.set_xlabel(wrapped(f"{comparison.overall_title}: {comparison.measure}", 50))
    axes.use_sticky_edges = False


def _draw_time(axes: "Axes", chart: TimeChart) -> Legend:
    rows = list(chart.seconds.values())
    totals = np.array([sum(row.values()) for row in rows])
    starts = np.zeros(len(rows))
    legend: Legend = {}
    for name in dict.fromkeys(itertools.chain(_ACTIVITY_COLOURS, *rows)):
        seconds = np.array([row.get(name, 0.0) for row in rows])
        if not seconds.any():
            continue
        colour = _ACTIVITY_COLOURS.get(name, "#cc79a7")
        bars = axes.barh(range(len(rows)), seconds, 0.68, starts, color=colour, edgecolor="white")
        shares = [
            f"{part / total:.0%}" if part > totals.max() / 20 else ""
            for part, total in zip(seconds, totals, strict=True)
        ]
        ink = "white" if name in ("env", "update", "waiting") else "#1c2430"
        axes.bar_label(bars, shares, label_type="center", color=ink, fontsize=8)
        legend[name] = bars
        starts = starts + seconds
    axes.set(xlabel="Seconds", xlim=(0, totals.max() * 1.02))
    return legend


def _draw_lines(axes: "Axes", chart: LineChart, tasks: list[str]) -> Legend:
    """Draw each group's seeds, mean and band. Colours stand for methods, and markers for tasks."""
    shown_tasks = {group.task for group in chart.curves}
    markers = dict(zip(tasks, itertools.cycle(_MARKERS)))
    legend: Legend = {}
    for group, seeds in chart.curves.items():
        colour = colour_of(group)
        if len(seeds.curves) > 1:
            for curve in seeds.curves:
                dot = "." if len(curve.x) == 1 else ""
                axes.plot(*curve, color=colour, linewidth=0.6, alpha=0.4, marker=dot)
        x, y = seeds.mean
        if seeds.band is not None and len(x) == 1:
            axes.vlines(x, *seeds.band, color=colour, alpha=0.4)
        elif seeds.band is not None:
            axes.fill_between(x, *seeds.band, color=colour, alpha=0.14, linewidth=0)
        # Methods that must share a colour differ in their dashes.
        dashes = _DASHES[group.colour // len(_COLOURS) % len(_DASHES)]
        plot = partial(axes.plot, color=colour, linestyle=dashes, linewidth=1.7, zorder=3)
        if len(shown_tasks) > 1:
            every = max(1, len(x) // _MARKERS_ON_A_LINE)
            plot(x, y, marker=markers[group.task], markevery=every, ms=4.5)
            legend[group.legend] = plot([], [])[0]
        else:
            measured = all(len(curve.x) >= len(x) for curve in seeds.curves if len(curve.x) > 1)
            dot = "o" if measured and len(x) <= _MAX_MARKED_POINTS else ""
            label = group.legend + group.describe_seeds(seeds.averaged)
            legend[label] = plot(x, y, marker=dot, ms=3.5)[0]
    for task, marker in markers.items():
        if len(shown_tasks) > 1 and task in shown_tasks:
            legend[task] = axes.plot([], [], marker, color=_NEUTRAL, ms=4.5)[0]
    for group, seeds in chart.real_returns.items():
        style = "x:" if len(seeds.mean.x) <= _MAX_MARKED_POINTS else ":"
        axes.plot(*seeds.mean, style, color=colour_of(group), linewidth=1.4, ms=4)
        legend["real, discounted"] = axes.plot([], [], style, color=_NEUTRAL)[0]

    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    axes.locator_params("y", nbins=6)
    ticks = 12 if chart.x_label == ATTEMPT else 6
    axes.locator_params("x", nbins=ticks, integer=chart.x_label != "Seconds", min_n_ticks=1)
    axes.grid()
    return legend


def _draw_levels(axes: "Axes", chart: LineChart) -> Legend:
    """Draw the horizontal lines, and fit the y axis to the curves and the lines near them.

    A band is not fitted: that of two seeds is 13 standard errors each way, and flattens any curve.
    """
    everyone = [*chart.curves.values(), *chart.real_returns.values()]
    least, most = shown_range([curve.y for seeds in everyone for curve in seeds.curves])
    reach = 3 * (most - least) or np.inf
    near = [level for level in chart.levels.values() if least - reach <= level <= most + reach]
    legend: Legend = {}
    for (name, level), dashes in zip(chart.levels.items(), itertools.cycle(_DASHES[1:])):
        remark = "" if level in near else ", off the chart"
        label = f"{name} ({format_number(level)}{remark})"
        legend[label] = axes.axhline(level, color=_NEUTRAL, linestyle=dashes, linewidth=1)
    least, most = min([least, *near]), max([most, *near])
    if most > least:
        margin = (most - least) / 4
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, least - margin), min(high, most + margin))
    return legend


def shown_range(curves: Sequence[np.ndarray]) -> tuple[float, float]:
    """Return the range of the values, without first ones so wild that they flatten the rest."""
    values = np.concatenate(curves)
    later = np.concatenate([curve[min(3, 1 + len(curve) // 20) :] for curve in curves])
    reach = 3 * np.ptp(later) if len(later) >= 4 else 0
    if reach:
        values = values[(values >= later.min() - reach) & (values <= later.max() + reach)]
    return values.min(), values.max()
