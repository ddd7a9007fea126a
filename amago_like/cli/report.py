"""Chart and compare runs: one HTML page, figures, and tables as CSV and LaTeX."""

import argparse

from amago_like.cli.arguments import user_path

_EXAMPLES = """examples:
  amago-like report runs/lake
  amago-like report runs/gru runs/lstm --labels GRU LSTM --format pdf --out paper
  amago-like report runs --metric is_success --reference 'scripted=0.8'
"""


def _reference(text: str) -> tuple[str, float]:
    name, _, score = text.rpartition("=")
    try:
        return name.strip() or "reference", float(score)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not SCORE or NAME=SCORE") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    add = parser.add_argument
    add("runs", nargs="+", type=user_path, metavar="RUN", help="a run folder, or a folder of them")
    add("--out", type=user_path, default="report", metavar="DIR", help="default: report/")
    add("--labels", nargs="+", default=[], metavar="NAME", help="a method's name for each RUN")
    add("--metric", metavar="NAME", help="a logged metric, in place of the score")
    add("--format", nargs="+", default=[], choices=["png", "pdf", "svg"], help="of the figures")
    add(
        "--reference",
        action="append",
        default=[],
        type=_reference,
        metavar="NAME=SCORE",
        help="a line on the charts of scores",
    )
    add("--normalize", action="store_true", help="scale each task's scores from 0 to 1 for the IQM")


def run(flags: argparse.Namespace) -> None:
    from amago_like.engine.logging.reporting import print_line
    from amago_like.report.writing import write_report

    page = write_report(
        flags.runs,
        flags.out,
        labels=flags.labels,
        metric=flags.metric,
        formats=flags.format,
        references=dict(flags.reference),
        normalize=flags.normalize,
    )
    print_line(f"Wrote {page}, with its charts and tables beside it.")
