"""Train an agent."""

import argparse
from contextlib import suppress
from typing import Any

from amago_like.cli.arguments import (
    add_bind,
    add_env_kwargs,
    add_import,
    add_seats_and_opponent,
    user_path,
)
from amago_like.settings.config_files import shipped_names

_EXAMPLES = """examples:
  amago-like train --env CartPole-v1 --max-minutes 1 --run-dir runs/pole
  amago-like train --run-dir runs/pole --resume --max-minutes 2
  amago-like train --env my_env:Maze --env-kwargs size=9 --bind 'Agent.gamma = 0.95'
  amago-like train --config ppo --env Pendulum-v1 --max-frames 2e5 --seeds 0 1 2
  amago-like train --data logs --bind 'Experiment.budget = "5000 updates"'
  amago-like train --data logs --env plant:Press --collect --max-minutes 3
  amago-like train --env pettingzoo.classic.tictactoe_v3:env --max-minutes 2

Later settings win: the recipe, each --config, the other flags, each --bind.
"""


def _count(text: str) -> int:
    """Read a whole number, which may be written as 1e6."""
    with suppress(ValueError):
        if float(text).is_integer():
            return int(float(text))
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, such as 250000 or 1e6")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    add = parser.add_argument
    shipped = ", ".join(shipped_names())
    add("--config", action="append", default=[], metavar="X", help=f"a gin file, or: {shipped}")
    add(
        "--env",
        metavar="ID",
        help="a Gymnasium id, module:id or module:Class; replaces a config's env",
    )
    add_env_kwargs(parser)
    add("--data", type=user_path, metavar="DIR", help="learn from imported logs, or a run's buffer")
    add("--collect", action="store_true", help="learn from --data first, then in the env too")
    add_seats_and_opponent(parser)
    add_bind(parser)
    add_import(parser)
    add("--run-dir", type=user_path, metavar="DIR", help="default: a new folder under runs/")
    add("--seed", type=int, metavar="N", help="default: a random one, which the run records")
    add("--seeds", type=int, nargs="+", metavar="N", help="train each in turn, into DIR/seed-N")
    add("--resume", action="store_true", help="continue the run, or start it if it is new")
    add("--init-from", metavar="RUN", help="start from another run's weights")
    add("--mode", choices=["both", "collect", "learn"], default="both", help="this process's role")
    add("--actors", type=int, default=0, metavar="N", help="learn here, and supervise N actors")
    add("--ray", metavar="ADDRESS", help="collect and learn on Ray: local, auto or HOST:PORT")
    add("--device", choices=["auto", "cpu", "cuda"], help="default: auto, a CUDA GPU if any")
    add("--max-minutes", type=float, metavar="M", help="stop cleanly after this long")
    add("--max-frames", type=_count, metavar="N", help="stop after this many frames, such as 1e6")
    add("--target-score", type=float, metavar="S", help="stop once evaluation confirms this score")


def options_of(flags: argparse.Namespace) -> dict[str, Any]:
    """Return this command's flags as the keywords of `amago_like.train`."""
    own = argparse.ArgumentParser()
    add_arguments(own)
    return {name: getattr(flags, name) for name in vars(own.parse_args([]))}


def run(flags: argparse.Namespace) -> None:
    from amago_like.runs import train

    train(**options_of(flags), started_at=flags.started_at)
