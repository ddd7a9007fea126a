"""The errors and the warning that users are meant to read."""

import importlib
import sys
import traceback
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from amago_like.system.redaction import redact

__all__ = ["AmagoWarning", "ConfigError", "EnvError", "FormatError", "RunError"]


class ConfigError(ValueError):
    """A mistake in the settings. The command line prints it and exits with status 2."""


class FormatError(ConfigError):
    """A file is damaged, unsafe to open, or from a newer release."""


class RunError(RuntimeError):
    """A run cannot go on. The command line prints it and exits with status 1."""


class EnvError(RunError):
    """An env raised, died, hung, or returned something that cannot be stored."""


class RankLostError(RunError):
    """Another data-parallel rank died or hung."""


class AmagoWarning(UserWarning):
    """Something is off, but the run goes on."""


def warn(message: str) -> None:
    warnings.warn(redact(message), AmagoWarning, stacklevel=2)


def exit_status(work: Callable[[], object]) -> int:
    """Run `work` as a command: 2 for a mistake in the input, 1 for a run that failed."""
    try:
        work()
    except (ConfigError, RunError) as error:
        # gin appends the chain of calls that led to an error.
        message = str(error).partition("\n  In call to configurable")[0]
        print(f"error: {redact(message)}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        said = "".join(traceback.format_exception(error))
        if redact(said) != said:  # an env's own error may quote the key that it was given
            sys.excepthook = _print_redacted
        raise
    return 0


def _print_redacted(*error: Any) -> None:
    sys.stderr.write(redact("".join(traceback.format_exception(*error))))


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        with warnings.catch_warnings():  # MiniHack and pygame warn of what their users cannot mend
            warnings.filterwarnings("ignore", "pkg_resources is deprecated")
            return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{error.name} is not installed. Install the '{extra}' extra: "
            f"run pip install '.[{extra}]' in the amago_like folder."
        ) from error
