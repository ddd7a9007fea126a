"""Turn logs (CSV, JSON Lines, Parquet, npz or HDF5) into data that `train --data` learns from."""

import argparse
import dataclasses
import shlex

from amago_like.cli.arguments import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Example: amago-like import log.csv --out data --observations stock demand "
        "--actions order --reward profit --episode day"
    )
    add = parser.add_argument
    add(
        "log",
        type=user_path,
        metavar="LOG",
        help="a file, or a folder of files, with a row for each step",
    )
    add("--out", type=user_path, required=True, metavar="DIR", help="a new or empty folder")
    add(
        "--observations",
        nargs="+",
        metavar="NAME",
        help="the columns or arrays of the observation; without a header, positions from 0",
    )
    add("--actions", nargs="+", metavar="NAME", help="those of the action that was then taken")
    add("--reward", metavar="NAME", help="the reward for that action; leave it out to clone")
    add("--episode", metavar="NAME", help="the id of the row's episode")
    add("--terminated", metavar="NAME", help="true where an episode ends for good")
    add("--truncated", metavar="NAME", help="true where one is cut short")
    add(
        "--ending",
        choices=["terminated", "truncated"],
        help="how episodes end where no column says: for good, or cut short",
    )
    add("--step", metavar="NAME", help="a count or a time, to sort each episode's rows by")
    add(
        "--row-order",
        choices=["oldest-first", "newest-first", "shuffled"],
        help="the order of the rows, where the file leaves it open",
    )
    add(
        "--returning-ids",
        choices=["new", "same"],
        help="whether an id that comes back after others, as a shift's does, is a new episode",
    )
    add(
        "--action-labels",
        nargs="+",
        action="append",
        metavar="WORD",
        help="actions that are words, in the env's order; repeat it for each such column",
    )
    add(
        "--observation-labels",
        nargs="+",
        action="append",
        metavar=("NAME", "WORD"),
        help="an observation that holds words, and then those in the env's order",
    )
    add(
        "--action-type",
        choices=["discrete", "continuous"],
        help="default: discrete for a few whole numbers",
    )
    add(
        "--decimal", choices=[".", ","], metavar="MARK", help=". or , where the file leaves it open"
    )
    add(
        "--skip-bad-episodes",
        action="store_true",
        help="leave out episodes with a missing, infinite or unreadable number, and go on",
    )


def run(flags: argparse.Namespace) -> None:
    from amago_like.engine.logging.reporting import print_line
    from amago_like.loading.importers.logs import import_log
    from amago_like.loading.importers.rows import Columns

    names = [option.name for option in dataclasses.fields(Columns)]
    given = {name: getattr(flags, name) for name in names if getattr(flags, name) is not None}
    print_line("\n".join(import_log(flags.log, flags.out, Columns(**given))))
    print_line(f"To learn from it: amago-like train --data {shlex.quote(str(flags.out))}")
