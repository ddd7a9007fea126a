"""The `amago-like` command. Each command imports the library in its `run`, so help is quick."""

import argparse
import atexit
import gc
import importlib
import sys
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from amago_like.cli import bench, data, evaluate, export, import_, record, report, sweep, train
from amago_like.errors import ConfigError, exit_status
from amago_like.system.version import __version__

__all__ = ["main"]

_EXAMPLES = """examples:
  amago-like train --env CartPole-v1 --max-minutes 1 --run-dir runs/pole
  amago-like evaluate runs/pole --episodes 100
  amago-like report runs/pole
  amago-like export runs/pole pole-policy

Each command has its own help, as in: amago-like train --help
"""


class _Parser(argparse.ArgumentParser):
    """A parser that keeps the lines of its examples, and raises `ConfigError` for a mistake."""

    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See '{self.prog} --help'.")


def build_parser() -> argparse.ArgumentParser:
    """Build a command from each module's docstring, `add_arguments` and `run`."""
    parser = _Parser(prog="amago-like", description="Train agents that need memory.")
    parser.epilog = _EXAMPLES
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (train, evaluate, sweep, report, export, record, import_, data, bench):
        name = module.__name__.rpartition(".")[2].rstrip("_")
        summary = module.__doc__ or ""
        escaped = summary.replace("%", "%%")  # argparse formats help with the % operator
        command = commands.add_parser(name, help=escaped, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _import_library(trains: bool) -> None:
    """Import the library and exempt it from garbage collection, which saves a run a second."""
    if "torch" not in sys.modules:  # otherwise this is someone else's process
        gc.disable()
        importlib.import_module("amago_like.experiment")
        if trains:
            importlib.import_module("torch._dynamo")  # which the first optimizer would import
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Return 2 for a mistake in the input, 1 for a run that failed, or else 0."""

    def run() -> None:
        flags = build_parser().parse_args(
            arguments, argparse.Namespace(started_at=time.monotonic())
        )
        _import_library(trains=flags.command == "train")
        from amago_like.engine.logging.reporting import plain_warnings

        with plain_warnings():
            flags.run(flags)

    return exit_status(run)
