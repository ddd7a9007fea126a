"""Reads a stored run's settings, without running code that someone else's run names.

Settings can name code: gin imports modules, and "module:function" makes an env. A run that this
user trained may do so. In any other run, such a name counts only if the command gives it too.
"""

import importlib.machinery
import importlib.util
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from amago_like.agent.blueprint import from_json_value, is_unsaved
from amago_like.engine.run.folder import RunFolder
from amago_like.envs.third_party import is_known_id
from amago_like.errors import ConfigError
from amago_like.settings import gin_state, gin_text
from amago_like.settings.config_files import ENV_KEYS, ConfigReader, make_importable
from amago_like.settings.layers import UNRECORDED, Binding, Layer, is_preset
from amago_like.settings.migrations import upgrade_settings_gin
from amago_like.settings.record import Line, parse_record
from amago_like.settings.stored import is_own

_LIBRARY = re.compile(r"amago(_like)?(\.[a-z]\w*)*")
_TAKES_ENVS = re.compile(r"[._]envs?$")
_MAKER = re.compile(r"[\w.-]+:[A-Za-z_][\w./-]*")
_ENV_KWARGS = "Experiment.env_kwargs"
_NEEDED_AGAIN = (_ENV_KWARGS, "Game.opponent")  # a run refuses to go on without these


class StoredSettings:
    """The settings in a run's settings.gin. An export, which has no such file, has none."""

    def __init__(self, folder: RunFolder) -> None:
        self._path = folder.settings
        text = gin_text.read_text(self._path) if self._path.is_file() else ""
        self._record = parse_record(upgrade_settings_gin(text, folder.ckpts), self._path)
        self._is_own = is_own(folder.settings_records)
        files = {line.source for line in self._record.bindings if line.source.startswith("file ")}
        self._config_folders = [Path(file.removeprefix("file ")).parent for file in sorted(files)]

    def literal(self, key: str) -> object:
        """Return a setting as it is written, or None. References in it are not followed."""
        return {line.key: line.value for line in self._record.bindings}.get(key)

    def import_own_code(self, reader: ConfigReader) -> None:
        """If this user trained the run, let the command bind to its env and its modules."""
        if self._is_own:
            for folder in self._config_folders:
                make_importable(folder)
            reader.read_stored("\n".join(self._record.imports.values()), self._path)
            reader.envs += map(self.literal, ENV_KEYS)

    def load(self, reader: ConfigReader, command: Layer, presets_only: bool = False) -> Layer:
        """Return the run's settings, or refuse a run that names code which `command` does not.

        Args:
            presets_only: Leave out the run's imports, and all that its user set.
        """
        imports, bindings, json_values = self._record
        if presets_only:
            imports, json_values = {}, []
            bindings = [line for line in bindings if is_preset(line.source)]
        if not self._is_own:
            trust = _Trust(self._path.parent.parent, command, self._config_folders)
            imports = {name: text for name, text in imports.items() if trust.allows_import(name)}
            has_val_env = bool(self.literal(ENV_KEYS[1]))
            bindings = [line for line in bindings if trust.allows(line, has_val_env)]
            json_values = [line for line in json_values if trust.allows(line, has_val_env)]

        reader.envs += [line.value for line in bindings if line.key in ENV_KEYS]
        text = "\n".join([*imports.values(), *(line.text for line in bindings), ""])
        settings = reader.read_stored(text, self._path)
        for line in json_values:
            value = _from_json(line.value)
            if line.key in _NEEDED_AGAIN or not is_unsaved(value):
                settings |= reader.read_values({line.key: value}, line.source)
        sources = {line.key: self._source_of(line) for line in [*bindings, *json_values]}
        return {
            key: Binding(value, sources.get(str(key), UNRECORDED))
            for key, (value, _) in settings.items()
        }

    def _source_of(self, line: Line) -> str:
        # A resume makes the run the user's own, and later commands would import beside that file.
        is_foreign_file = line.source.startswith("file ") and not self._is_own
        return UNRECORDED if is_foreign_file else line.source


def _from_json(value: Any) -> Any:
    """Decode a stored value. A class that this process has not defined counts as unsaved."""
    match value:
        case {"dict": list() as pairs}:
            return {_from_json(name): _from_json(item) for name, item in pairs}
    try:
        return from_json_value(value)
    except ConfigError:
        return from_json_value({"unsaved": "a class that is not imported"})


def merged_env_kwargs(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's `env_kwargs` with those that a command gives on top."""
    for name, value in stored.items():
        if name not in given and is_unsaved(value):
            raise ConfigError(
                f"The run could not record its env's argument '{name}'. Give it again."
            )
    return {**stored, **given}


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _texts_in([*value, *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts_in(item)


class _Trust:
    """Decides which statements of someone else's run a command may follow.

    Each method returns False for a statement that is not needed, and raises for one that is needed
    but would run code that the command does not name.
    """

    def __init__(self, run: Path, command: Layer, config_folders: list[Path]) -> None:
        self._run, self._config_folders = run, config_folders
        self._replaced = set(map(str, command)) - {_ENV_KWARGS}  # which are only merged
        self._texts = set(_texts_in([binding.value for binding in command.values()]))
        self._modules = gin_state.imported_modules()

    def allows_import(self, module: str) -> bool:
        if module.startswith("__gin__"):  # it would let a reference call anything in a module
            return False
        is_of_an_env = any(text.startswith(f"{module}:") for text in self._texts)
        if _LIBRARY.fullmatch(module) or module in sys.modules or is_of_an_env:
            return True
        if self._is_importable(module):
            raise self._refusal(f"the module {module}", f"--import {shlex.quote(module)}")
        return False

    def allows(self, line: Line, has_val_env: bool) -> bool:
        code = next((text for text in _texts_in(line.value) if self._is_code(line.key, text)), None)
        if code is None:
            return True
        if line.key in self._replaced:
            return False
        module = code.rpartition(":")[0]
        if line.key == ENV_KEYS[0] and line.value == code and not has_val_env:
            flag = f"--env {shlex.quote(code)}"
        elif module:
            flag = f"--import {shlex.quote(module)}"
        else:
            flag = f"--bind {shlex.quote(f'{line.key} = {line.value!r}')}"
        raise self._refusal(f"{code!r}, in {line.key}", flag)

    def _is_code(self, key: str, text: str) -> bool:
        """Whether a text in the value of a setting names code that the command does not."""
        module = text.rpartition(":")[0]
        if text in self._texts or module in self._modules:
            return False
        if _TAKES_ENVS.search(key):
            return bool(module) or not is_known_id(text)
        return bool(_MAKER.fullmatch(text)) and self._is_importable(module)

    def _is_importable(self, module: str) -> bool:
        package = module.partition(".")[0]
        if not package or package in sys.modules:
            return bool(package)
        folders = list(map(str, self._config_folders))
        beside_a_config = importlib.machinery.PathFinder.find_spec(package, folders)
        return bool(beside_a_config or importlib.util.find_spec(package))

    def _refusal(self, code: str, flag: str) -> ConfigError:
        return ConfigError(
            f"The run in {self._run} names code to run: {code}. It is not on record as one that "
            f"you trained, so nothing was run. If you trust that code, add {flag}"
        )
