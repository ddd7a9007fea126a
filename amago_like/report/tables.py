"""Tables as CSV and LaTeX, in which a name is never taken for a formula or a command."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from amago_like.report.aggregates import Comparison, Estimate
from amago_like.report.groups import Group
from amago_like.report.text import figure, printable

__all__: list[str] = []

_IN_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",  # at a row's start, the line break would take them
}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    def cell(value: object) -> object:
        if not isinstance(value, str) or _NUMBER.fullmatch(value):
            return value
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    csv.writer(file := io.StringIO(), lineterminator="\n").writerows(map(cell, r) for r in rows)
    return file.getvalue()


def overall_title(comparison: Comparison) -> str:
    return "IQM, normalised" if comparison.normalized else "IQM"


def scores_csv(comparison: Comparison) -> str:
    """A row for each method and task, and then one for each method over all tasks."""
    cells = [(m, t, "mean", one) for m, own in comparison.means.items() for t, one in own.items()]
    cells += [(m, "all", overall_title(comparison), one) for m, one in comparison.overall.items()]
    head = ("method", "task", "statistic", "value", "low", "high", "runs")
    rows = [(*names, one.value, *(one.interval or ("", "")), one.runs) for *names, one in cells]
    return as_csv([head, *rows])


def runs_csv(groups: list[Group]) -> str:
    head = (
        "run",
        "group",
        "task",
        "seed",
        "score",
        "frames",
        "updates",
        "seconds",
        "stopped_by",
        "episodes",
    )
    rows = [
        (run.name, group.name, group.task, run.seed, run.final_score)
        + (int(run.reached.total_frames), int(run.reached.gradient_steps), run.reached.seconds)
        + (run.stopped_by, run.final_episodes)
        for group in groups
        for run in group.runs
    ]
    return as_csv([head, *rows])


def grid_of(comparison: Comparison) -> list[tuple[str, list[Estimate | None]]]:
    """Each task with a cell for each method, and last the interquartile means."""
    rows = [(t, [own.get(t) for own in comparison.means.values()]) for t in comparison.tasks]
    return [*rows, (overall_title(comparison), list(map(comparison.overall.get, comparison.means)))]


def scores_latex(comparison: Comparison) -> str:
    """A `tabular` that needs no package."""

    def text(name: str) -> str:
        return printable(name).translate(str.maketrans(_IN_LATEX))

    def number(value: float) -> str:
        digits, _, exponent = figure(value).replace(",", "{,}").partition("e")
        return f"{digits} \\times 10^{{{int(exponent)}}}" if exponent else digits

    def cell(one: Estimate | None) -> str:
        if one is None:
            return "--"
        value, *ends = map(number, (one.value, *(one.interval or ())))
        return f"${value}$" + (" {{\\scriptsize $[{}, {}]$}}".format(*ends) if ends else "")

    head = ["Task", *map(text, comparison.means)]
    *body, last = ([text(name), *map(cell, cells)] for name, cells in grid_of(comparison))
    parts = (
        "".join(" & ".join(row) + " \\\\\n" for row in rows) for rows in ([head], body, [last])
    )
    columns = "l" + "r" * len(comparison.means)
    return "\\hline\n".join([f"\\begin{{tabular}}{{{columns}}}\n", *parts, "\\end{tabular}\n"])
