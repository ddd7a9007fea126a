"""Writes tables as CSV and LaTeX, in which a name is never taken for a formula or a command."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from amago_like.report.aggregates import Comparison, Estimate
from amago_like.report.groups import Group
from amago_like.report.text import figure, printable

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
    """Return the rows as CSV. Text that a spreadsheet would run as a formula gets an apostrophe."""

    def cell(value: object) -> object:
        if not isinstance(value, str) or _NUMBER.fullmatch(value):
            return value
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows(map(cell, row) for row in rows)
    return file.getvalue()


def scores_csv(comparison: Comparison) -> str:
    """Return a row for each method and task, and then one for each method over all tasks."""

    def row(method: str, task: str, statistic: str, one: Estimate) -> list[object]:
        return [method, task, statistic, one.value, *(one.interval or ("", "")), one.runs]

    rows: list[list[object]] = [["method", "task", "statistic", "value", "low", "high", "runs"]]
    for method, by_task in comparison.means.items():
        rows += [row(method, task, "mean", one) for task, one in by_task.items()]
    for method, one in comparison.overall.items():
        rows.append(row(method, "all", comparison.overall_title, one))
    return as_csv(rows)


def runs_csv(groups: list[Group]) -> str:
    """Return a row for each run."""
    rows: list[list[object]] = [["run", "group", "task", "seed", "score"]]
    rows[0] += ["frames", "updates", "seconds", "stopped_by", "episodes"]
    for group in groups:
        for run in group.runs:
            seconds, frames, updates = run.reached
            rows.append([run.name, group.name, group.task, run.seed, run.final_score])
            rows[-1] += [int(frames), int(updates), seconds, run.stopped_by, run.final_episodes]
    return as_csv(rows)


def grid_of(comparison: Comparison) -> list[tuple[str, list[Estimate | None]]]:
    """Return each task with a cell for each method, and last the interquartile means."""
    means = comparison.means
    rows = [(task, [own.get(task) for own in means.values()]) for task in comparison.tasks]
    return [*rows, (comparison.overall_title, [comparison.overall.get(name) for name in means])]


def scores_latex(comparison: Comparison) -> str:
    """Return the table of methods and tasks as a `tabular` that needs no package."""

    def text(name: str) -> str:
        return printable(name).translate(str.maketrans(_IN_LATEX))

    def number(value: float) -> str:
        digits, _, exponent = figure(value).replace(",", "{,}").partition("e")
        return rf"{digits} \times 10^{{{int(exponent)}}}" if exponent else digits

    def cell(one: Estimate | None) -> str:
        if one is None:
            return "--"
        if one.interval is None:
            return f"${number(one.value)}$"
        low, high = map(number, one.interval)
        return rf"${number(one.value)}$ {{\scriptsize $[{low}, {high}]$}}"

    rows = [["Task", *map(text, comparison.means)]]
    rows += [[text(name), *map(cell, cells)] for name, cells in grid_of(comparison)]
    head, *tasks, overall = (" & ".join(row) + r" \\" for row in rows)
    begin = r"\begin{tabular}{l" + "r" * len(comparison.means) + "}"
    rule = r"\hline"
    return "\n".join([begin, rule, head, rule, *tasks, rule, overall, rule, r"\end{tabular}", ""])
