"""Envs that ship with the library, and adapters for other packages.

Importing this package registers them with gin. An optional dependency is imported only when an
env that needs it is built.
"""

import importlib
import pkgutil

_HELPERS = ("drawing", "envpool_envs", "terrain")
__all__ = [found.name for found in pkgutil.iter_modules(__path__) if found.name not in _HELPERS]

for _name in __all__:
    importlib.import_module(f"{__name__}.{_name}")
