"""Train with each of several settings and seeds, from a grid or by Optuna's search."""

import argparse

from amago_like.cli import train

__all__: list[str] = []


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser)
    add = parser.add_argument_group("the sweep").add_argument
    add(
        "--grid", action="append", default=[], metavar="'A.b = [x, y]'", help="try each combination"
    )
    add(
        "--search",
        action="append",
        default=[],
        metavar="'A.b = RANGE'",
        help="[x, y], uniform(low, high), loguniform(low, high) or int(low, high)",
    )
    add("--trials", type=int, metavar="N", help="of the search")
    add("--no-pruning", action="store_true", help="let the search's weak trials run to their end")
    add("--jobs", type=int, default=1, metavar="N", help="runs at a time; with --ray, on Ray")


def run(flags: argparse.Namespace) -> None:
    from amago_like.sweeps.sweep import Sweep

    plan = flags.grid, flags.search, flags.trials, not flags.no_pruning
    Sweep(train.options_of(flags), *plan).run(flags.jobs)
