"""Chart runs, as one HTML page and as PNGs."""

import argparse

from amago_like.cli.arguments import user_path

__all__: list[str] = []


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", type=user_path, metavar="RUN", help="a run folder, or a folder of them")
    add("--out", type=user_path, default="report", metavar="DIR", help="default: report/")


def run(flags: argparse.Namespace) -> None:
    from amago_like.engine.logging.reporting import print_line
    from amago_like.report.writing import write_report

    page, *charts = write_report(flags.runs, flags.out)
    print_line(f"Wrote {page}" + (", and a PNG of each chart beside it." if charts else "."))
