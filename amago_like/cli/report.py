"""Chart runs, as one HTML page and as PNGs."""

import argparse
from pathlib import Path

from amago_like.engine.logging.reporting import print_line
from amago_like.report.writing import write_report

__all__: list[str] = []


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run folder, or a folder of them")
    add("--out", type=Path, default=Path("report"), metavar="DIR", help="default: report/")


def run(flags: argparse.Namespace) -> int:
    places = [place.expanduser() for place in flags.runs]
    page, *charts = write_report(places, flags.out.expanduser())
    print_line(f"Wrote {page}" + (", and a PNG of each chart beside it." if charts else "."))
    return 0
