"""Serialises gin's bindings and an env maker, for a spawned process or a Ray worker."""

import importlib
import io
import pickle
import sys
from typing import Any

import cloudpickle
import gin

from amago_like.errors import ConfigError
from amago_like.settings import gin_state

__all__: list[str] = []

Parcel = tuple[list[str], bytes]  # the modules to import, and then a pickle of our own


def _local_name(name: str) -> str:
    """A spawned process imports the main script under another module name."""
    known = name in gin_state.registered()
    return name if known else name.replace("__main__", "__mp_main__", 1)


def _find_configurable(name: str) -> Any:
    return gin_state.registered()[_local_name(name)]


class _Pickler(cloudpickle.Pickler):
    """Sends configurables by name: their wrappers hold gin's locks, which cannot be pickled."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._names = {id(target): name for name, target in gin_state.registered().items()}

    def reducer_override(self, value: Any) -> Any:
        if gin_state.is_reference(value):
            return gin.config.parse_value, (repr(value),)
        if id(value) in self._names:
            return _find_configurable, (self._names[id(value)],)
        return super().reducer_override(value)


def pack(payload: Any) -> Parcel:
    """Serialise `payload` with the current bindings, for a child of this process."""
    modules = {getattr(target, "__module__", "") for target in gin_state.registered().values()}
    modules |= gin_state.imported_modules()  # they may register Gymnasium ids
    file = io.BytesIO()
    try:
        _Pickler(file).dump((gin_state.current_bindings(), gin_state.current_sources(), payload))
    except (pickle.PicklingError, TypeError) as error:
        raise ConfigError(
            f"An env maker or gin value cannot be sent to a worker process: {error}. "
            "Define it in an importable module, or keep the envs in this process."
        ) from error
    importable = (name for name in modules if getattr(sys.modules.get(name), "__spec__", None))
    return sorted(set(importable) - {"__main__"}), file.getvalue()


def unpack(parcel: Parcel) -> Any:
    """Install the parent's bindings and return the payload."""
    modules, data = parcel
    with gin.unlock_config():
        for module in modules:
            importlib.import_module(module)
    *tables, payload = pickle.loads(data)
    bindings, sources = (
        {(scope, _local_name(name)): values for (scope, name), values in table.items()}
        for table in tables
    )
    gin_state.install(bindings, sources)
    return payload
