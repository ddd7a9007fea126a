"""Write a run's policy as two files that load_policy opens anywhere."""

import argparse

from amago_like.cli.arguments import add_saved_run, user_path

__all__: list[str] = []


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_saved_run(parser)
    parser.add_argument("out", type=user_path, metavar="DIR", help="a new or empty folder")


def run(flags: argparse.Namespace) -> None:
    from amago_like.engine.logging.reporting import print_line
    from amago_like.policy import export_policy
    from amago_like.saved_runs import open_run

    open_run(flags.folder, flags.checkpoint)
    export_policy(flags.folder, flags.out, flags.checkpoint)
    print_line(f"Open it with amago_like.load_policy({str(flags.out)!r})")
