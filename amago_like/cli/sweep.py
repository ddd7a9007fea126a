"""Train with each of several settings and seeds, from a grid or by Optuna's search."""

import argparse

from amago_like.cli import train

_EXAMPLES = """examples:
  amago-like sweep --env CartPole-v1 --max-minutes 1 --seeds 0 1 \\
      --grid 'Agent.gamma = [0.9, 0.99]'
  amago-like sweep --env CartPole-v1 --max-minutes 1 --trials 30 --jobs 4 \\
      --search 'Experiment.learning_rate = loguniform(1e-4, 1e-2)'
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser)
    parser.epilog = _EXAMPLES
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

    options = train.options_of(flags)
    sweep = Sweep(options, flags.grid, flags.search, flags.trials, prunes=not flags.no_pruning)
    sweep.run(flags.jobs)
