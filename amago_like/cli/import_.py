"""Turn logs (CSV, Parquet, npz or HDF5) into data that `train --data` learns from."""

import argparse
import shlex

from amago_like.cli.arguments import user_path

__all__: list[str] = []


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "log",
        type=user_path,
        metavar="LOG",
        help="a row for each step; arrays default to D4RL's names",
    )
    add("--out", type=user_path, required=True, metavar="DIR", help="a new or empty folder")
    add("--observations", nargs="+", metavar="NAME", help="what was seen")
    add("--actions", nargs="+", metavar="NAME", help="what was then done")
    add("--reward", metavar="NAME", help="what that brought")
    add("--episode", metavar="NAME", help="the id of the row's episode")
    add("--terminated", metavar="NAME", help="true where an episode ends for good")
    add("--truncated", metavar="NAME", help="true where one is cut short")
    add(
        "--action-type",
        choices=["discrete", "continuous"],
        help="default: discrete for a few whole numbers",
    )
    add(
        "--decimal", choices=[".", ","], metavar="MARK", help=". or , where the file leaves it open"
    )


def run(flags: argparse.Namespace) -> None:
    from amago_like.engine.logging.reporting import print_line
    from amago_like.loading.importers.logs import Columns, import_log

    names = ("observations", "actions", "reward", "episode", "terminated", "truncated")
    given = {name: getattr(flags, name) for name in (*names, "action_type", "decimal")}
    print_line("\n".join(import_log(flags.log, flags.out, Columns(**given))))
    print_line(f"To learn from it: amago-like train --data {shlex.quote(str(flags.out))}")
