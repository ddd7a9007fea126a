"""From run folders to the files of a report."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path

from amago_like.errors import ConfigError, import_extra
from amago_like.files import atomic_write, require_writable, write_text
from amago_like.report.charts import Chart, plan_sections
from amago_like.report.drawing import draw_all
from amago_like.report.groups import group_runs
from amago_like.report.media import newest_pictures
from amago_like.report.page import OPENING, Drawn, render
from amago_like.report.runs import find_runs

__all__: list[str] = []

PAGE = "index.html"


def write_report(places: Iterable[Path], out: Path) -> list[Path]:
    """Returns the page's path, and then each PNG's."""
    import_extra("matplotlib", "report")
    runs = find_runs(places)
    require_writable(out)
    earlier = _earlier_charts(out / PAGE)
    for run in runs:
        if not run.series:
            run.complain(f"{run.name} has logged nothing to draw yet.")
    groups = group_runs(runs)
    sections = plan_sections(groups)
    charts = [chart for section in sections for chart in section.charts]
    names = _file_names(charts)
    drawn = list(map(Drawn, charts, names, draw_all(charts, groups)))
    pictures = [picture for run in runs for picture in newest_pictures(run)]

    for _, name, png in drawn:
        with atomic_write(out / name) as file:
            file.write(png)
    write_text(out / PAGE, render(groups, sections, drawn, pictures))
    for name in earlier.difference(names):  # or it would pass for a chart of these runs
        (out / name).unlink(missing_ok=True)
    return [out / name for name in (PAGE, *names)]


def _earlier_charts(page: Path) -> set[str]:
    """The files of the report that is about to be replaced. Anyone else's page is refused."""
    if not page.exists():
        return set()
    try:
        text = page.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise ConfigError(f"Cannot read {page}: {error.strerror}. Choose another --out.") from error
    if not text.startswith(OPENING):
        raise ConfigError(f"{page} is not a report, so it is not replaced. Choose another --out.")
    return set(re.findall(r' title="([a-z0-9-]+\.png)"', text))


def _file_names(charts: list[Chart]) -> list[str]:
    names: list[str] = []
    for chart in charts:
        stem = re.sub(r"[^a-z0-9]+", "-", chart.name.lower())[:100].strip("-")
        numbered = (f"{stem}-{number}.png" for number in itertools.count(2))
        names.append(next(n for n in itertools.chain([f"{stem}.png"], numbered) if n not in names))
    return names
