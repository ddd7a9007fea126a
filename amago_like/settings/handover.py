"""Serialises gin's bindings and an env maker, for a spawned process or a Ray worker.

What a notebook or `python -c` has defined or registered goes along, since no import would bring it.
"""

import functools
import importlib
import io
import pickle
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import cloudpickle
import gin
import gymnasium as gym

from amago_like import registry
from amago_like.errors import ConfigError
from amago_like.settings import gin_state, usage

__all__: list[str] = []

_GIN, _IDS, _MAIN = "gin", "ids", "__main__"


class _Definition(NamedTuple):
    """An entry of some table, for a child that lacks it.

    Attributes:
        package: Importing it may make the entry.
        content: A pickle, or why there is none.
    """

    table: str
    name: str
    package: str | None
    content: bytes | str


class Parcel(NamedTuple):
    modules: list[str]  # to import first
    definitions: list[_Definition]
    data: bytes  # a pickle of our own
    usage_record: str | None


def _local_name(name: str) -> str:
    """A spawned process imports the main script under another module name."""
    imported = name.replace("__main__", "__mp_main__", 1)
    return imported if imported != name and imported in gin_state.registered() else name


def _find_configurable(name: str) -> Any:
    return gin_state.registered()[_local_name(name)]


class _Pickler(cloudpickle.Pickler):
    """Sends the configurables in `names` by name. Others keep using gin's own tables and lock."""

    def __init__(self, file: io.BytesIO, names: dict[int, str]) -> None:
        super().__init__(file)
        self._names = names
        self._of_gin = {id(value): name for name, value in gin_state.wrapper_globals().items()}

    def persistent_id(self, value: Any) -> str | None:
        return self._of_gin.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if gin_state.is_reference(value):
            return gin.config.parse_value, (repr(value),)
        if id(value) in self._names:
            return _find_configurable, (self._names[id(value)],)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> object:
        return gin_state.wrapper_globals()[name]


def _dumps(value: object, names: dict[int, str]) -> bytes:
    _Pickler(file := io.BytesIO(), names).dump(value)
    return file.getvalue()


def _tables() -> dict[str, dict[str, Any]]:
    return {_IDS: gym.registry, _MAIN: vars(sys.modules[_MAIN]), **registry.tables()}


def _is_importable(module: str) -> bool:
    return module != _MAIN and bool(getattr(sys.modules.get(module), "__spec__", None))


def _define(table: str, name: str, value: object, home: Any, names: dict[int, str]) -> _Definition:
    module = home if isinstance(home, str) else getattr(home, "__module__", None) or ""
    package = re.split("[.:]", module)[0]
    try:
        content: bytes | str = _dumps(value, names)
    except (pickle.PicklingError, RuntimeError, TypeError, ValueError) as error:
        content = str(error)  # an error only if the child turns out to need it
    return _Definition(table, name, package if _is_importable(package) else None, content)


def _definitions(data: bytes, names: dict[int, str]) -> Iterator[_Definition]:
    for name, entry in gin_state.foreign_entries().items():
        yield _define(_GIN, name, entry, "", {})
    for table, entries in registry.tables().items():
        for name, cls in entries.items():
            if not cls.__module__.startswith("amago_like."):
                yield _define(table, name, cls, "", names)
    for name, spec in gym.registry.items():
        yield _define(_IDS, name, spec, spec.entry_point, names)
        data += f" {spec.entry_point} ".encode()
    main = _tables()[_MAIN]
    for name in main.keys() & map(bytes.decode, re.findall(rb"__main__:(\w+)", data)):
        yield _define(_MAIN, name, main[name], "", names)


def pack(payload: Any) -> Parcel:
    """Serialise `payload` with the current bindings, for a child of this process."""
    known = gin_state.registered()
    modules = {getattr(target, "__module__", "") for target in known.values()}
    modules |= gin_state.imported_modules()  # they may register Gymnasium ids
    names = {id(target): name for name, target in known.items()}
    try:
        data = _dumps((gin_state.current_bindings(), gin_state.current_sources(), payload), names)
    except (pickle.PicklingError, TypeError) as error:
        raise ConfigError(_cannot_send("An env maker or gin value", error)) from error
    definitions = list(_definitions(data, names))
    return Parcel(sorted(filter(_is_importable, modules)), definitions, data, usage.record())


def _cannot_send(what: str, problem: object) -> str:
    return (
        f"{what} cannot be sent to a worker process: {problem}. "
        "Define it in an importable module, or keep the envs in this process."
    )


def _adopt(definition: _Definition) -> object:
    """Returns what kept it from being added, if anything did."""
    table, name, package, content = definition
    known = gin_state.registered() if table == _GIN else _tables()[table]
    if table == _GIN and (local := _local_name(name)) != name:
        gin_state.redirect_calls(name, local)
        return None
    try:
        if name not in known and package is not None:
            importlib.import_module(package)
        if name in known:
            return None
        if isinstance(content, str):
            return content
        add = gin_state.add_entry if table == _GIN else functools.partial(known.setdefault, name)
        add(_Unpickler(io.BytesIO(content)).load())
    except (AttributeError, ImportError, KeyError, ValueError) as error:  # it may not be needed
        return error
    return None


def unpack(parcel: Parcel) -> Any:
    """Install the parent's definitions and bindings, and return the payload."""
    usage.record_in(parcel.usage_record)
    with gin.unlock_config():
        for module in parcel.modules:
            importlib.import_module(module)
        for definition in parcel.definitions:
            short = definition.name.rpartition(".")[2]
            if (problem := _adopt(definition)) and short.encode() in parcel.data:
                raise ConfigError(_cannot_send(short, problem))
    *tables, payload = _Unpickler(io.BytesIO(parcel.data)).load()
    bindings, sources = (
        {(scope, _local_name(name)): values for (scope, name), values in table.items()}
        for table in tables
    )
    gin_state.install(bindings, sources)
    return payload
