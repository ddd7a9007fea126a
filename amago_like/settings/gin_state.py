"""The only module that reaches into gin's private tables (gin-config is pinned for that)."""

import functools
import inspect
import os
import re
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import gin
from gin import config as gin_config

from amago_like.compat.names import spellings
from amago_like.registry import load_library
from amago_like.settings.checks import check_arguments
from amago_like.settings.copies import copy_setting, leaves_of

__all__: list[str] = []

T = TypeVar("T", bound=Callable[..., Any])
# (scope, full name of a configurable) -> argument -> value
Bindings = dict[tuple[str, str], dict[str, Any]]
# The same keys -> argument -> where its value came from
Sources = dict[tuple[str, str], dict[str, str]]
PYTHON = "Python"
# gin's tables and the global generators belong to the whole process, so threads take turns.
TURN = threading.RLock()
_EXPERIMENT = "amago_like.experiment.Experiment"
_get_bindings = gin_config._get_bindings
_listeners: set[Callable[[str, str], None]] = set()
_declared_names: set[str] = set()


def configurable(module: str) -> Callable[[T], T]:
    """Register a class or function with gin as `amago_like.<module>` and `amago.<module>`.

    A class's arguments are checked against their annotations each time it is built.
    """

    def register(target: Any) -> Any:
        if isinstance(target, type):
            cls: Any = target
            cls.__init__ = check_arguments(cls.__name__, cls.__init__)
        # A script may import an optional module after it has locked gin.
        with gin.unlock_config():
            wrapped = gin.configurable(module=f"amago_like.{module}")(target)
        # An exact-match entry only: a second registration would make the short name ambiguous.
        entries, path = gin_config._REGISTRY._selector_map, f"{module}.{target.__name__}"
        defined_in = (f"{place}.{target.__name__}" for place in spellings(target.__module__))
        for alias in (f"amago.{path}", *defined_in):
            entries[alias] = entries[f"amago_like.{path}"]
        return wrapped

    return register


def load_library_at_lookups() -> None:
    """gin resolves every name through one method, so the library need not be imported before."""
    matching_selectors = gin_config._REGISTRY.matching_selectors

    def with_library(partial_selector: str) -> list[str]:
        load_library()
        return matching_selectors(partial_selector)

    gin_config._REGISTRY.matching_selectors = with_library


def read_amago_imports_as_ours() -> None:
    """`import amago.agent` in a config then brings what `amago.agent.Agent` names there."""
    process_import = gin_config.ParseContext.process_import

    def with_our_name(context: Any, statement: Any) -> None:
        module = re.sub(r"^amago(?=\.|$)", "amago_like", statement.module)
        process_import(context, statement._replace(module=module))

    gin_config.ParseContext.process_import = with_our_name


def spare_tables_in_copies() -> None:
    """gin deep-copies the bound arguments of each call, which `copy_setting` then does instead."""
    gin_config.copy = types.SimpleNamespace(deepcopy=copy_setting)


def shared_objects() -> list[Any]:
    """Return the constants, singletons and bound objects that gin may hand to many envs."""
    constants = [value for _, value in gin_config._CONSTANTS.items()]
    values = [dict(own) for key, own in gin_config._CONFIG.items() if key[1] != _EXPERIMENT]
    objects = [one for one in leaves_of(values) if not is_reference(one)]
    return [*constants, *gin_config._SINGLETONS.values(), *objects]


def _bindings_for_call(selector: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
    for listener in _listeners:
        listener(selector, gin.current_scope_str())
    return _get_bindings(selector, *args, **kwargs)


def on_each_call(listener: Callable[[str, str], None]) -> None:
    """It is given the full name and the scope whenever gin looks up a configurable's bindings."""
    _listeners.add(listener)
    gin_config._get_bindings = _bindings_for_call


def references_in(value: Any) -> list[tuple[str, str]]:
    """The scope and full name of each. A macro is `gin.macro`, in a scope of its own name."""
    return [part.config_key for part in leaves_of(value) if is_reference(part)]


def foreign_entries() -> dict[str, Any]:
    """gin's own record of each configurable that is neither gin's nor the library's."""
    entries = gin_config._REGISTRY.items()
    return {e.selector: e for _, e in entries if not e.selector.startswith(("gin.", "amago_like."))}


def add_entry(entry: Any) -> None:
    gin_config._REGISTRY[entry.selector] = gin_config._INVERSE_REGISTRY[entry.wrapped] = entry


def redirect_calls(name: str, to: str) -> None:
    """A copy of the configurable `name` then takes the bindings of `to`."""
    gin_config._RENAMED_SELECTORS[name] = to


def wrapper_globals() -> dict[str, object]:
    """What a configurable's wrapper shares with gin, so that a copy of it must not have its own."""
    names = ("_OPERATIVE_CONFIG", "_OPERATIVE_CONFIG_LOCK", "_REGISTRY", "_RENAMED_SELECTORS")
    return {name: getattr(gin_config, name) for name in (*names, "_get_bindings", "REQUIRED")}


def registered() -> dict[str, Any]:
    """Every configurable class and function, by its full name."""
    load_library()
    return {entry.selector: entry.wrapper for _, entry in gin_config._REGISTRY.items()}


def gin_name(cls: Callable[..., Any]) -> str:
    """The name that gin knows a class by, which may not be where the class is defined."""
    entry = gin_config._INVERSE_REGISTRY.get(cls)
    return entry.selector if entry else f"{cls.__module__}.{cls.__name__}"


def parameters_of(name: str) -> dict[str, inspect.Parameter]:
    target = gin_config._REGISTRY.get_match(name).wrapped
    return dict(inspect.signature(target).parameters)


def default_of(owner: str, name: str) -> object:
    """`inspect.Parameter.empty` if there is none, or if gin does not know the configurable."""
    known = gin_config._REGISTRY.get_match(owner) and parameters_of(owner).get(name)
    return known.default if known else inspect.Parameter.empty


def bound(cls: type) -> dict[str, Any]:
    """The bindings of a configurable class, with references left unevaluated."""
    return _get_bindings(gin_config._INVERSE_REGISTRY[cls].selector)


class _Inherited:
    def __repr__(self) -> str:
        return "<as in the parent class>"


def takes_settings_of(parent: Any) -> Callable[[T], T]:
    """Give an `__init__(self, *args, **settings)` its parent's arguments, for gin to check.

    Keyword-only arguments of its own are kept.
    """

    def adopt(init: Any) -> Any:
        signature = inspect.signature(parent.__init__)
        parameters = [
            p if p.default is p.empty else p.replace(default=_Inherited())
            for p in signature.parameters.values()
        ]
        own = inspect.signature(init).parameters.values()
        parameters += [p for p in own if p.kind is p.KEYWORD_ONLY]
        init.__signature__ = signature.replace(parameters=parameters)
        init.settings_of = parent  # the reference takes their meanings from there
        return init

    return adopt


def current_bindings() -> Bindings:
    return {key: dict(values) for key, values in gin_config._CONFIG.items()}


def used_values() -> Bindings:
    """Those that gin has passed to a call so far, defaults included."""
    return gin_config._OPERATIVE_CONFIG


def imported_modules() -> set[str]:
    """Those in the configs' import lines."""
    return {statement.module for statement in gin_config._IMPORTS}


def is_reference(value: Any) -> bool:
    return isinstance(value, gin_config.ConfigurableReference)


def is_known(value: Any) -> bool:
    """It has no reference that was skipped as unknown."""
    parts = leaves_of(value)
    return not any(isinstance(part, gin_config._UnknownConfigurableReference) for part in parts)


def resolve(value: Any) -> Any:
    """Replace references and macros by what they stand for, as gin does at a call."""
    return copy_setting(value)


class _SourcedValues(dict[str, Any]):
    """An entry of gin's table. Its sources go with it, so `gin.clear_config` drops them too."""

    def __init__(self, values: dict[str, Any], sources: dict[str, str]) -> None:
        super().__init__(values)
        self.sources = sources

    def __setitem__(self, name: str, value: Any) -> None:
        self.sources.pop(name, None)
        super().__setitem__(name, value)

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any], dict[str, str]]]:
        return type(self), (dict(self), dict(self.sources))


def current_sources(otherwise: str = PYTHON) -> Sources:
    """Where each binding came from. One made outside `attributed_to` came from `otherwise`."""
    return {
        key: dict.fromkeys(values, otherwise) | getattr(values, "sources", {})
        for key, values in gin_config._CONFIG.items()
    }


def source_of(key: str) -> str | None:
    """Where the binding of a key such as "Agent.gamma" came from, if it has one."""
    parsed = gin_config.ParsedBindingKey.parse(key)
    return current_sources().get(parsed.config_key, {}).get(parsed.arg_name)


@contextmanager
def attributed_to(source: str) -> Iterator[None]:
    """Record `source` for each binding made in the block, even one that repeats a value."""
    install(current_bindings(), current_sources())
    try:
        yield
    finally:
        install(current_bindings(), current_sources(source))


def install(bindings: Bindings, sources: Sources | None = None) -> None:
    """Make `bindings` the whole configuration of this process."""
    gin_config._CONFIG.clear()
    for key, values in bindings.items():
        gin_config._CONFIG[key] = _SourcedValues(values, (sources or {}).get(key, {}))


@contextmanager
def _swapped(table: Bindings, content: Bindings) -> Iterator[Bindings]:
    before = dict(table)
    table.clear()
    table.update(content)
    try:
        yield before
    finally:
        table.clear()
        table.update(before)


@contextmanager
def only(bindings: Bindings) -> Iterator[None]:
    """Use `bindings` in place of the process's configuration, and leave no trace."""
    with _swapped(gin_config._CONFIG, bindings), _swapped(gin_config._OPERATIVE_CONFIG, {}):
        yield


@contextmanager
def isolated() -> Iterator[None]:
    """The block starts with nothing bound, and what it binds, imports or builds is forgotten."""
    imports, places = set(gin_config._IMPORTS), list(gin_config._LOCATION_PREFIXES)
    entries = gin_config._REGISTRY._selector_map
    declared = {name: entries.pop(name) for name in _declared_names & entries.keys()}
    try:
        with gin.unlock_config(), only({}), _swapped(gin_config._SINGLETONS, {}):
            gin_config._IMPORTS.clear()
            yield
    finally:
        gin_config._IMPORTS.clear()
        gin_config._IMPORTS.update(imports)
        gin_config._LOCATION_PREFIXES[:] = places
        for name in _declared_names:
            entries.pop(name, None)
        entries.update(declared)


def is_configurable(target: object) -> bool:
    return any(target is one for one in registered().values())


def declare_env(maker: Callable[..., Any]) -> None:
    """Let a class or function that is not decorated be bound. It is left as it is."""
    if maker not in gin_config._INVERSE_REGISTRY:
        with gin.unlock_config(), gin.config.interactive_mode():  # a notebook may define it again
            gin.register(maker)
    # Its bare name then means this env, even if a built-in or an earlier call's env has it too.
    gin_config._REGISTRY._selector_map[maker.__name__] = gin_config._INVERSE_REGISTRY[maker]
    _declared_names.add(maker.__name__)


@contextmanager
def recording() -> Iterator[Bindings]:
    """Yield a table that ends up with every bound or default value used in the block."""
    used: Bindings = {}
    with _swapped(gin_config._OPERATIVE_CONFIG, {}) as before:
        yield used
        used.update(gin_config._OPERATIVE_CONFIG)
        for key, values in used.items():
            before[key] = before.get(key, {}) | values
        for key in [key for key in used if _inherits_constructor(key[1])]:
            # Its defaults are its parent's, and binding them would hide the parent's bindings.
            used[key] = {k: v for k, v in used[key].items() if k in gin_config._CONFIG.get(key, ())}


def _inherits_constructor(name: str) -> bool:
    cls = gin_config._REGISTRY[name].wrapped
    parents = cls.__mro__[1:] if isinstance(cls, type) else ()
    constructor = inspect.unwrap(cls.__init__)
    return any(inspect.unwrap(parent.__init__) is constructor for parent in parents)  # type: ignore[misc]


@functools.cache
def add_file_reader(reader: Callable[[str], Any], exists: Callable[[str], bool]) -> None:
    """Let `reader` open config files ahead of gin's own, which ignores encodings."""

    def by_package(found: Callable[[str], bool]) -> Callable[[str], bool]:
        """gin's search inside packages logs an error for every absolute path that it is given."""
        return lambda path: not os.path.isabs(path) and found(path)

    others = [(read, by_package(found)) for read, found in gin_config._FILE_READERS]
    gin_config._FILE_READERS[:] = [(reader, exists), *others]


def search_first(*folders: str) -> None:
    """Look for included files in the working directory, then in `folders`, then as before."""
    places = gin_config._LOCATION_PREFIXES
    places[:] = dict.fromkeys([os.getcwd(), *folders, *places])
