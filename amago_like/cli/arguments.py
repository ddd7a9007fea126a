"""Arguments that several commands share."""

import argparse
from pathlib import Path

__all__: list[str] = []


def user_path(text: str) -> Path:
    return Path(text).expanduser()


def add_bind(parser: argparse.ArgumentParser, meaning: str = "a setting, applied last") -> None:
    parser.add_argument("--bind", action="append", default=[], metavar="'A.b = v'", help=meaning)


def add_saved_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=user_path, metavar="RUN", help="a run folder, or an export")
    parser.add_argument(
        "--checkpoint",
        type=lambda text: int(text) if text.isdecimal() else text,
        default="latest",
        metavar="WHICH",
        help="latest (the default), best, or an epoch",
    )
