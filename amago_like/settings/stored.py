"""Reads the settings that a run stored, without running code that someone else's run names.

Settings can name code: gin imports modules, and "module:function" makes an env. A run that this
user trained may do so. In any other run, such a name counts only if the command gives it too.
"""

import hashlib
import importlib.machinery
import importlib.util
import os
import re
import shlex
import sys
import tokenize
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from gin import config_parser
from gin.config_parser import BindingStatement, ImportStatement, IncludeStatement

from amago_like.errors import ConfigError, FormatError, warn
from amago_like.files import PathLike
from amago_like.settings import config_files
from amago_like.settings.config_files import ENV_KEYS, SHIPPED

__all__: list[str] = []

Statement: TypeAlias = (
    BindingStatement | ImportStatement | IncludeStatement | config_parser.BlockDeclaration
)
_LIBRARY = re.compile(r"amago(_like)?(\.[a-z]\w*)*")
_TAKES_ENVS = re.compile(r"[._]envs?$")
_MAKER = re.compile(r"[\w.-]+:[A-Za-z_][\w./-]*")
_PARSING_ERRORS = (SyntaxError, TypeError, ValueError, RecursionError, tokenize.TokenError)
_ENV_KWARGS = "Experiment.env_kwargs"


def _mark_of(records: Sequence[Path]) -> Path:
    """Return the file that marks these records as the user's. Its name is their checksum."""
    digest = hashlib.sha256()
    for path in records:
        digest.update(hashlib.sha256(path.read_bytes() if path.exists() else b"").digest())
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "amago_like", "own-runs", digest.hexdigest())


def mark_as_own(records: Sequence[Path]) -> None:
    """Note in this user's home folder that their own training wrote these files."""
    mark = _mark_of(records)
    try:
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
    except OSError as error:
        warn(
            f"Cannot write to {mark.parent} ({error.strerror}), so later commands will ask you to "
            "name this run's env and modules again. XDG_STATE_HOME sets another folder."
        )


def is_own(records: Sequence[Path]) -> bool:
    """Whether this user's own training wrote these files, exactly as they are now."""
    return os.path.exists(_mark_of(records))


class _Inert(config_parser.ParserDelegate):
    """Lets gin's parser read references and macros without looking them up."""

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> None:
        return None

    def macro(self, macro_name: str) -> str:
        return f"%{macro_name}"


def _statements(text: str) -> list[Statement]:
    return list(config_parser.ConfigParser(text, _Inert()))


def _key_of(binding: BindingStatement) -> str:
    owner = binding.selector.rpartition(".")[2]
    return "/".join(filter(None, [binding.scope, f"{owner}.{binding.arg_name}".rstrip(".")]))


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _texts_in([*value, *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts_in(item)


def _without_tags(value: object) -> object:
    """Return the plain contents of a stored JSON value, leaving out the names of classes."""
    if isinstance(value, dict):
        return [_without_tags(value[tag]) for tag in ("tuple", "dict", "partial") if tag in value]
    return list(map(_without_tags, value)) if isinstance(value, list) else value


@dataclass
class Command:
    """The keys that a command binds, the modules that it imports, and the texts in its values."""

    keys: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)
    texts: set[str] = field(default_factory=set)

    @classmethod
    def of(
        cls,
        configs: Iterable[PathLike] = (),
        bindings: Iterable[str] = (),
        values: Mapping[str, object] | None = None,
    ) -> "Command":
        """Read the command's own lines. Those of shipped configs are not its own."""
        command = cls(keys=set(values or ()), texts=set(_texts_in(values or {})))
        seen: set[Path] = set()
        for config in configs:
            command._add_file(config_files.find_config(config), seen)
        for binding in bindings:
            command._add_text(binding.strip(), Path.cwd(), seen)
        return command

    def _add_file(self, path: Path, seen: set[Path]) -> None:
        if path.is_file() and path.resolve() not in seen and path.parent != SHIPPED:
            seen.add(path.resolve())
            self._add_text(config_files.read_config(path), path.parent, seen)

    def _add_text(self, text: str, folder: Path, seen: set[Path]) -> None:
        with suppress(*_PARSING_ERRORS):  # applying it will say what is wrong
            for statement in _statements(text):
                if isinstance(statement, BindingStatement):
                    self.keys.add(_key_of(statement))
                    self.texts.update(_texts_in(statement.value))
                elif isinstance(statement, ImportStatement):
                    self.modules.add(statement.module)
                elif isinstance(statement, IncludeStatement):
                    for place in (Path.cwd(), folder):
                        self._add_file(place / statement.filename, seen)


class StoredSettings:
    """A run's settings, as far as a command may follow them.

    Args:
        records: settings.gin, and then the other files that describe the run's settings.
        values: What those other files hold, by key.
        is_known_env: Whether an env id can be made without importing anything new.
        beside: The config files that the run was started with.
    """

    def __init__(
        self,
        records: Sequence[Path],
        values: Mapping[str, object],
        command: Command,
        is_known_env: Callable[[str], bool],
        beside: Iterable[Path] = (),
    ) -> None:
        self._path, self._command, self._is_known_env = records[0], command, is_known_env
        self._folders = [file.parent for file in beside]
        self._has_val_env = bool(values.get(ENV_KEYS[1]))
        self._text = config_files.read_config(self._path) if self._path.exists() else ""
        self.is_own = is_own(records)
        if not self.is_own:
            self._text = self._vetted(self._text)
            for key, value in values.items():
                if not self._is_replaced(key):
                    self._refuse_code_in(key, _without_tags(value))
            self._folders = []

    def load(self) -> None:
        """Add them to gin's bindings. What only the run's own script had defined is skipped."""
        config_files.apply_stored(self._text, str(self._path), self._folders)

    def _vetted(self, text: str) -> str:
        """Return the text without the statements that are not needed; refuse any that runs code."""
        try:
            statements = _statements(text)
        except _PARSING_ERRORS as error:
            problem = str(error).partition("\n")[0]
            raise FormatError(f"{self._path} is damaged: {problem}") from error
        lines, kept = text.split("\n"), []
        starts = [statement.location.line_num - 1 for statement in statements]
        for statement, start, end in zip(statements, starts, [*starts[1:], None], strict=False):
            if self._keeps(statement):
                kept += lines[start:end]
        return "\n".join(kept) + "\n"

    def _keeps(self, statement: Statement) -> bool:
        if isinstance(statement, ImportStatement):
            return self._keeps_import(statement.module)
        if not isinstance(statement, BindingStatement):
            raise FormatError(f"{self._path} has an include or a block, which no run writes.")
        key = _key_of(statement)
        if key in ENV_KEYS and self._is_replaced(key):
            return all(map(self._command.texts.__contains__, _texts_in(statement.value)))
        if self._is_replaced(key) and self._code_in(key, statement.value):
            return False
        self._refuse_code_in(key, statement.value)
        return True

    def _keeps_import(self, module: str) -> bool:
        named = self._command.modules | {text.rpartition(":")[0] for text in self._command.texts}
        if module.startswith("__gin__"):  # it would let a reference call anything in a module
            return False
        if _LIBRARY.fullmatch(module) or module in named or module in sys.modules:
            return True
        if self._is_importable(module):
            raise self._refusal(f"the module {module}", f"--import {shlex.quote(module)}")
        return False

    def _is_replaced(self, key: str) -> bool:
        """Whether the command overrides this setting. The env's arguments are only merged."""
        return key in self._command.keys and key != _ENV_KWARGS

    def _is_importable(self, module: str) -> bool:
        package = module.partition(".")[0]
        if package in sys.modules:
            return True
        places = [*sys.path, os.getcwd(), *map(str, self._folders)]
        in_folders = importlib.machinery.PathFinder.find_spec(package, places)
        return bool(package) and bool(in_folders or importlib.util.find_spec(package))

    def _code_in(self, key: str, value: object) -> str | None:
        """Return the first text in a value that names code which the command does not."""
        command = self._command
        for text in _texts_in(value):
            module = text.rpartition(":")[0]
            if text in command.texts or module in command.modules:
                continue
            if _TAKES_ENVS.search(key) and (module or not self._is_known_env(text)):
                return text
            if _MAKER.fullmatch(text) and self._is_importable(module):
                return text
        return None

    def _refuse_code_in(self, key: str, value: object) -> None:
        if (text := self._code_in(key, value)) is None:
            return
        module = text.rpartition(":")[0]
        if key == ENV_KEYS[0] and value == text and not self._has_val_env:
            flag = f"--env {shlex.quote(text)}"
        elif module:
            flag = f"--import {shlex.quote(module)}"
        else:
            flag = f"--bind {shlex.quote(f'{key} = {value!r}')}"
        raise self._refusal(f"{text!r}, in {key}", flag)

    def _refusal(self, code: str, flag: str) -> ConfigError:
        return ConfigError(
            f"The run in {self._path.parent.parent} names code to run: {code}. It is not on record "
            f"as one that you trained, so nothing was run. If you trust that code, add {flag}"
        )
