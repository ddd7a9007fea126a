"""The `amago-like` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from amago_like.cli import bench, data, evaluate, export, report, train
from amago_like.engine.logging.reporting import plain_warnings
from amago_like.errors import ConfigError, RunError
from amago_like.version import __version__

__all__ = ["main"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See '{self.prog} --help'.")


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for a mistake in the input, 1 for a run that failed."""
    parser = _Parser(prog="amago-like", description="Train agents that need memory.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (train, evaluate, report, export, data, bench):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)

    with plain_warnings():
        try:
            given = list(sys.argv[1:] if arguments is None else arguments)
            flags = parser.parse_args(given, argparse.Namespace(given=given))
            return flags.run(flags)
        except (ConfigError, RunError) as error:
            # gin appends the chain of calls that led to an error.
            message = str(error).partition("\n  In call to configurable")[0]
            print(f"error: {message}", file=sys.stderr)
            return 2 if isinstance(error, ConfigError) else 1
        except KeyboardInterrupt:
            return 130
