"""Pickles an object together with gin's bindings, for a spawned process or a Ray worker.

What a notebook or `python -c` has defined or registered goes along, since no import would bring it.
cloudpickle sends such code by value, and with a configurable it would send gin's tables and lock
too. So those go by name, through pickle's `persistent_id`.
"""

import importlib
import io
import pickle
import re
import sys
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle
import gin
import gymnasium as gym

from amago_like import registry
from amago_like.errors import ConfigError
from amago_like.settings import gin_state

_GIN, _IDS, _MAIN = "gin", "ids", "__main__"
_PICKLING_ERRORS = (pickle.PicklingError, RuntimeError, TypeError, ValueError)


class Parcel(NamedTuple):
    """What a child process needs to go on where its parent is.

    Attributes:
        modules: The modules to import first.
        definitions: Pickles of the entries that the child may lack, by table and name.
        data: A pickle of the settings and the payload.
    """

    modules: list[str]
    definitions: dict[tuple[str, str], bytes]
    data: bytes


class _Pickler(cloudpickle.Pickler):
    """Sends gin's references, and the objects in `names`, by name."""

    def __init__(self, file: io.BytesIO, names: dict[int, tuple[str, str]]) -> None:
        super().__init__(file)
        self._names = names

    def persistent_id(self, value: Any) -> tuple[str, str] | None:
        if gin_state.is_reference(value):
            return "reference", repr(value)
        return self._names.get(id(value))


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, identifier: tuple[str, str]) -> object:
        kind, name = identifier
        if kind == "reference":
            return gin.config.parse_value(name)
        if kind == "global":
            return gin_state.wrapper_globals()[name]
        return gin_state.registered()[_local_name(name)]


def _dumps(value: object, names: dict[int, tuple[str, str]]) -> bytes:
    file = io.BytesIO()
    _Pickler(file, names).dump(value)
    return file.getvalue()


def _local_name(name: str) -> str:
    """Return a configurable's name here. A spawned process has its own name for the main script."""
    imported = name.replace(_MAIN, "__mp_main__", 1)
    return imported if imported != name and imported in gin_state.registered() else name


def _tables() -> dict[str, dict[str, Any]]:
    return {_IDS: gym.registry, _MAIN: vars(sys.modules[_MAIN]), **registry.tables()}


def pack(payload: Any) -> Parcel:
    """Pickle `payload` with the current bindings, for a child of this process."""
    known = gin_state.registered()
    of_gin = {id(value): ("global", name) for name, value in gin_state.wrapper_globals().items()}
    names = of_gin | {id(target): ("configurable", name) for name, target in known.items()}
    try:
        data = _dumps((gin_state.current_layer(), payload), names)
    except _PICKLING_ERRORS as error:
        raise ConfigError(_cannot_send(f"An env maker or gin value ({error})")) from error

    entries = {(_GIN, name): entry for name, entry in gin_state.foreign_entries().items()}
    for table, classes in registry.tables().items():
        entries |= {(table, name): cls for name, cls in classes.items()}
    modules = {getattr(target, "__module__", "") for target in known.values()}
    modules |= gin_state.imported_modules()
    makers = [str(spec.entry_point) for spec in gym.registry.values()]
    modules |= {re.split("[.:]", maker)[0] for maker in makers}  # they register their own ids
    # An id or a "__main__:name" is only text in the payload, so what it stands for is added.
    mentions = " ".join([data.decode("latin-1"), *makers])
    entries |= {(_IDS, name): spec for name, spec in gym.registry.items()}
    for name in _tables()[_MAIN].keys() & re.findall(r"__main__:(\w+)", mentions, re.ASCII):
        entries[_MAIN, name] = _tables()[_MAIN][name]

    definitions = {}
    for (table, name), value in entries.items():
        try:
            definitions[table, name] = _dumps(value, of_gin if table == _GIN else names)
        except _PICKLING_ERRORS as error:
            # A notebook may hold much that cannot be pickled, and that no child needs.
            is_in_notebook = not hasattr(sys.modules[_MAIN], "__file__")
            if is_in_notebook and _MAIN in f"{table} {name}" and name.split(".")[-1] in mentions:
                raise ConfigError(_cannot_send(f"{name} ({error})")) from error
    return Parcel(sorted(filter(_is_importable, modules)), definitions, data)


def _is_importable(module: str) -> bool:
    return module != _MAIN and getattr(sys.modules.get(module), "__spec__", None) is not None


def _cannot_send(what: str) -> str:
    return (
        f"{what} cannot be sent to a worker process. Define it in an importable module, or keep "
        "the envs in this process."
    )


def unpack(parcel: Parcel) -> Any:
    """Install the parent's definitions and bindings, and return the payload."""
    with gin.unlock_config():
        for module in parcel.modules:
            importlib.import_module(module)
        for (table, name), content in parcel.definitions.items():
            # This process may lack the package of an entry that it will never use.
            with suppress(AttributeError, ImportError, KeyError):
                _define(table, name, content)
    settings, payload = _Unpickler(io.BytesIO(parcel.data)).load()
    gin_state.install({k._replace(owner=_local_name(k.owner)): v for k, v in settings.items()})
    return payload


def _define(table: str, name: str, content: bytes) -> None:
    """Add an entry to one of this process's tables, unless an import has made it already."""
    if table != _GIN:
        if name not in _tables()[table]:
            _tables()[table][name] = _Unpickler(io.BytesIO(content)).load()
    elif _local_name(name) != name:
        gin_state.redirect_calls(name, _local_name(name))
    elif name not in gin_state.registered():
        gin_state.add_entry(_Unpickler(io.BytesIO(content)).load())
