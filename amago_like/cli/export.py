"""Write a run's policy as two files that load_policy opens anywhere."""

import argparse
from pathlib import Path

from amago_like.cli.saved_runs import add_run_arguments, open_run
from amago_like.engine.logging.reporting import print_line
from amago_like.policy import export_policy

__all__: list[str] = []


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("out", type=Path, metavar="DIR", help="a new or empty folder")


def run(flags: argparse.Namespace) -> int:
    open_run(flags)
    export_policy(flags.folder.expanduser(), out := flags.out.expanduser(), flags.checkpoint)
    print_line(f"Open it with amago_like.load_policy({str(out)!r})")
    return 0
