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
from amago_like.files import atomic_write, require_writable
from amago_like.report.charts import ATTEMPT, Chart, IntervalChart, LineChart, TimeChart
from amago_like.report.groups import Group
from amago_like.report.tables import overall_title
from amago_like.report.text import compact, shortened
from amago_like.report.text import figure as figure_text

__all__: list[str] = []

# Okabe and Ito's, which readers with any common colour blindness can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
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
_WIDTH_INCHES, _DOTS_PER_INCH = 4.8, 200
_MARKED_POINTS = 12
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


def colour_of(index: int) -> str:
    """Of the group at this place in the report."""
    return _COLOURS[index % len(_COLOURS)]


def draw_all(
    charts: Sequence[Chart], groups: list[Group], formats: Sequence[str] = ("png",)
) -> list[dict[str, bytes]]:
    """Each chart's files, by format."""
    style = import_extra("matplotlib.style", "report")
    # The default first, since a user's matplotlibrc may send all text through TeX.
    with style.context(["default", _STYLE]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        figures = (_draw(chart, groups) for chart in charts)
        pictures = [{kind: _saved(figure, kind) for kind in formats} for figure in figures]
    # matplotlib warns once for each such character of each chart.
    others = [warning for warning in caught if "missing from" not in str(warning.message)]
    if len(others) < len(caught):
        warn("The charts' font lacks some characters of the names. The page's tables have them.")
    for message in dict.fromkeys(str(warning.message) for warning in others):
        warn(f"matplotlib: {message}")
    return pictures


def _saved(figure: Any, kind: str) -> bytes:
    figure.savefig(picture := io.BytesIO(), format=kind, dpi=_DOTS_PER_INCH)
    return picture.getvalue()


def check_chart_file(flag: str, path: Path) -> None:
    if path.suffix.lower()[1:] not in FORMATS:
        raise ConfigError(f"{flag} {path} must end in .png, .pdf or .svg.")
    import_extra("matplotlib", "report")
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
            file.write(_saved(figure, path.suffix.lower()[1:]))


def _draw(chart: Chart, groups: list[Group]) -> Any:
    figure = import_extra("matplotlib.figure", "report").Figure(layout="constrained")
    axes = figure.subplots()
    axes.set_title(shortened(chart.title, 44))
    axes.xaxis.set_major_formatter(lambda value, _: compact(value))
    if isinstance(chart, IntervalChart):
        figure.set_size_inches(1.4 * _WIDTH_INCHES, 1.0 + 0.36 * _draw_intervals(axes, chart))
        return figure
    if isinstance(chart, LineChart):
        entries, width, height = _draw_lines(axes, chart, groups), _WIDTH_INCHES, 3.0
    else:
        entries = _draw_time(axes, chart)
        width, height = 2 * _WIDTH_INCHES, 1.1 + 0.36 * len(chart.seconds)
    labels = [shortened(label, 60) for label, _ in entries]
    columns = max(1, min(len(labels), int(width * 14) // (max(map(len, labels)) + 9)))
    # matplotlib drops an entry whose label starts with an underscore, so the text is set after.
    handles = [handle for _, handle in entries]
    legend = figure.legend(handles, ["-"] * len(labels), loc="outside lower center", ncols=columns)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    figure.set_size_inches(width, height + 0.18 * math.ceil(len(labels) / columns))
    return figure


def _draw_intervals(axes: Any, chart: IntervalChart) -> int:
    overall = chart.comparison.overall
    for row, one in enumerate(overall.values()):
        low, high = one.interval or (one.value, one.value)
        axes.barh(row, high - low, 0.6, low, color=colour_of(row), alpha=0.6)
        axes.vlines(one.value, row - 0.3, row + 0.3, color="black")
    axes.set_yticks(range(len(overall)), [shortened(name, 44) for name in overall])
    axes.set_xlabel(f"{overall_title(chart.comparison)}: {shortened(chart.comparison.measure, 44)}")
    axes.use_sticky_edges = False
    axes.invert_yaxis()
    axes.tick_params("y", length=0, labelcolor="black")
    axes.grid(axis="x")
    return len(overall)


def shown_range(curves: Sequence[np.ndarray]) -> tuple[float, float]:
    """Without first values that lie so far from all others that they would flatten them."""
    values = np.concatenate(curves)
    later = np.concatenate([curve[min(3, 1 + len(curve) // 20) :] for curve in curves])
    if len(later) >= 4 and (spread := np.ptp(later)):
        values = values[(values >= later.min() - 3 * spread) & (values <= later.max() + 3 * spread)]
    return values.min(), values.max()


def _draw_lines(axes: Any, chart: LineChart, groups: list[Group]) -> list[tuple[str, Any]]:
    entries = []
    for group, bundle in chart.bundles.items():
        index = groups.index(group)
        colour, dashes = colour_of(index), _DASHES[index // len(_COLOURS) % len(_DASHES)]
        for curve in bundle.curves if len(bundle.curves) > 1 else ():
            dot = "." if len(curve.x) == 1 else ""
            axes.plot(*curve, color=colour, linewidth=0.6, alpha=0.4, marker=dot)
        x, y = bundle.mean or (np.empty(0), np.empty(0))
        measured = all(len(curve.x) >= len(x) for curve in bundle.curves if len(curve.x) > 1)
        dot = "o" if measured and len(x) <= _MARKED_POINTS else ""
        (line,) = axes.plot(
            x, y, color=colour, linestyle=dashes, lw=1.7, marker=dot, ms=3.5, zorder=3
        )
        entries.append((group.label_for(bundle.averaged), line))
        if (widths := bundle.half_widths) is None:
            continue
        if len(x) == 1:
            axes.vlines(x, y - widths, y + widths, color=colour, alpha=0.4)
        else:
            axes.fill_between(x, y - widths, y + widths, color=colour, alpha=0.14, linewidth=0)

    for group, bundle in chart.others.items():
        colour = colour_of(groups.index(group))
        axes.plot(*bundle.mean or ((), ()), color=colour, linestyle=":", lw=1.4)
    if chart.others:
        entries.append((chart.other, axes.plot([], [], color="#555555", linestyle=":")[0]))
    for (name, level), dashes in zip(chart.levels.items(), itertools.cycle(_DASHES[1:])):
        line = axes.axhline(level, color="#555555", linestyle=dashes, lw=1)
        entries.append((f"{name} ({figure_text(level)})", line))

    # The interval of two seeds is 13 standard errors each way, and would flatten every curve.
    bundles = [*chart.bundles.values(), *chart.others.values()]
    least, most = shown_range([curve.y for bundle in bundles for curve in bundle.curves])
    reach = 3 * (most - least) or np.inf  # a level that is further off would do so too
    near = [level for level in chart.levels.values() if least - reach <= level <= most + reach]
    least, most = min([least, *near]), max([most, *near])
    if margin := (most - least) / 4:
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, least - margin), min(high, most + margin))
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    axes.locator_params(nbins=6)
    if chart.x_label != "Seconds":
        axes.locator_params("x", integer=True, min_n_ticks=1)
    if chart.x_label == ATTEMPT:
        axes.locator_params("x", nbins=12)
    axes.grid()
    return entries


def _draw_time(axes: Any, chart: TimeChart) -> list[tuple[str, Any]]:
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
    axes.set_yticks(range(len(rows)), [shortened(group.name, 44) for group in chart.seconds])
    axes.set(xlabel="Seconds", xlim=(0, totals.max() * 1.02), ylim=(len(rows) - 0.5, -0.5))
    axes.tick_params("y", length=0, labelcolor="black")
    axes.grid(axis="x")
    return entries
