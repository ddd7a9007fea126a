"""Arguments that several commands share."""

import argparse
import ast
from pathlib import Path
from typing import Any

ENV_FLAGS = ("env", "env_kwargs", "seats", "opponent", "config", "bind")


def user_path(text: str) -> Path:
    return Path(text).expanduser()


def add_bind(parser: argparse.ArgumentParser, meaning: str = "a setting, applied last") -> None:
    parser.add_argument("--bind", action="append", default=[], metavar="'A.b = v'", help=meaning)


def _import_line(module: str) -> str:
    if not all(part.isidentifier() for part in module.split(".")):
        raise argparse.ArgumentTypeError(f"{module!r} is not the name of a module")
    return f"import {module}"


class _Import(argparse.Action):
    """Puts an import before the other bindings, which may name what it defines."""

    def __call__(self, _: Any, flags: argparse.Namespace, line: Any, option: Any = None) -> None:
        flags.bind = [line, *flags.bind]


def add_import(parser: argparse.ArgumentParser) -> None:
    """Add --import, which is short for --bind 'import MODULE'."""
    meaning = "import a module whose env, network or agent the run uses"
    options: dict[str, Any] = {"dest": "bind", "default": [], "type": _import_line}
    parser.add_argument("--import", action=_Import, metavar="MODULE", help=meaning, **options)


def _keyword(text: str) -> tuple[str, Any]:
    """Read NAME=VALUE. The value is a Python literal, true, false or none, or else text."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    try:
        is_constant = value.lower() in ("true", "false", "none")
        return name, ast.literal_eval(value.title() if is_constant else value)
    except (ValueError, SyntaxError):
        return name, value


class _Keywords(argparse.Action):
    def __call__(self, _: Any, flags: argparse.Namespace, pairs: Any, option: Any = None) -> None:
        setattr(flags, self.dest, (getattr(flags, self.dest) or {}) | dict(pairs))


def add_env_kwargs(parser: argparse.ArgumentParser) -> None:
    options: dict[str, Any] = {"nargs": "+", "type": _keyword, "action": _Keywords}
    parser.add_argument("--env-kwargs", metavar="NAME=VALUE", help="the env's arguments", **options)


def add_saved_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=user_path, metavar="RUN", help="a run folder, or an export")
    _add_checkpoint(parser)


def add_policy_and_env(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("policy", metavar="POLICY", help="a run folder, an export, random, or module:function")
    _add_checkpoint(parser)
    add("--env", metavar="ID", help="an id, module:id or module:Class; default: the run's")
    add_env_kwargs(parser)
    add_seats_and_opponent(parser)
    add("--config", action="append", default=[], metavar="X", help="a gin file, or a shipped one")
    add_bind(parser)
    add_import(parser)


def add_seats_and_opponent(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seats", nargs="+", metavar="AGENT", help="in a game, the policy's own")
    parser.add_argument("--opponent", metavar="POLICY", help="in a game, plays the other seats")


def _add_checkpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint",
        type=lambda text: int(text) if text.isdecimal() else text,
        default="latest",
        metavar="WHICH",
        help="latest (the default), best, or an epoch",
    )
