"""The only module that reaches into gin's private tables (gin-config is pinned for that)."""

import inspect
import os
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import IO, Any, TypeVar

import gin
from gin import config as gin_config

from amago_like.registry import load_library
from amago_like.settings.checks import check_arguments
from amago_like.settings.copies import copy_setting, leaves_of
from amago_like.settings.layers import PYTHON, Binding, Key, Layer

T = TypeVar("T", bound=Callable[..., Any])
# The form of gin's own tables: (scope, full name of a configurable) -> argument -> value.
Bindings = dict[tuple[str, str], dict[str, Any]]
# gin's tables and the global generators belong to the whole process, so threads take turns.
TURN = threading.RLock()
_declared_envs: set[str] = set()


# Registering classes and functions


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
        # An alias must match exactly. A second registration would make the short name ambiguous.
        entries, name = gin_config._REGISTRY._selector_map, target.__name__
        for alias in (f"amago.{module}", target.__module__):
            entries[f"{alias}.{name}"] = entries[f"amago_like.{module}.{name}"]
        return wrapped

    return register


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


def declare_env(maker: Callable[..., Any]) -> None:
    """Let settings be bound to an env's class or function, though it is not decorated."""
    if maker not in gin_config._INVERSE_REGISTRY:
        with gin.unlock_config(), gin.config.interactive_mode():  # a notebook may define it again
            gin.register(maker)
    # Its bare name then means this env, even if a built-in or an earlier call's env has it too.
    gin_config._REGISTRY._selector_map[maker.__name__] = gin_config._INVERSE_REGISTRY[maker]
    _declared_envs.add(maker.__name__)


def is_declared_env(owner: str) -> bool:
    return owner.rpartition(".")[2] in _declared_envs


def adapt_gin() -> None:
    """Change gin in three ways, as the package is imported."""
    matching_selectors = gin_config._REGISTRY.matching_selectors
    process_import = gin_config.ParseContext.process_import

    def match_after_loading_library(partial_selector: str) -> list[str]:
        load_library()
        return matching_selectors(partial_selector)

    def import_amago_as_amago_like(context: Any, statement: Any) -> None:
        module = re.sub(r"^amago(?=\.|$)", "amago_like", statement.module)
        process_import(context, statement._replace(module=module))

    gin_config._REGISTRY.matching_selectors = match_after_loading_library
    gin_config.ParseContext.process_import = import_amago_as_amago_like
    # gin deep-copies the bound arguments of each call, which would hold a table once for each env.
    gin_config.copy = types.SimpleNamespace(deepcopy=copy_setting)


def registered() -> dict[str, Any]:
    """Return every configurable class and function, by its full name."""
    load_library()
    return {entry.selector: entry.wrapper for _, entry in gin_config._REGISTRY.items()}


def is_configurable(target: object) -> bool:
    return any(target is one for one in registered().values())


def gin_name(cls: Callable[..., Any]) -> str:
    """Return the name that gin knows a class by, which may not be where the class is defined."""
    entry = gin_config._INVERSE_REGISTRY.get(cls)
    return entry.selector if entry else f"{cls.__module__}.{cls.__name__}"


def parameters_of(name: str) -> dict[str, inspect.Parameter]:
    target = gin_config._REGISTRY.get_match(name).wrapped
    return dict(inspect.signature(target).parameters)


def default_of(owner: str, name: str) -> object:
    """Return an argument's default, or `Parameter.empty` if it has none or is unknown."""
    known = gin_config._REGISTRY.get_match(owner) and parameters_of(owner).get(name)
    return known.default if known else inspect.Parameter.empty


# References: `@Name`, `@Name()` and `%macro`


def is_reference(value: Any) -> bool:
    return isinstance(value, gin_config.ConfigurableReference)


def reference_to(target: Callable[..., Any]) -> object:
    return gin.config.parse_value(f"@{gin_name(target)}")


def references_in(value: Any) -> list[tuple[str, str]]:
    """Return the scope and full name of each reference. A macro's scope is its own name."""
    return [part.config_key for part in leaves_of(value) if is_reference(part)]


def is_known(value: Any) -> bool:
    """Whether a value is free of references that gin skipped as unknown."""
    unknown = gin_config._UnknownConfigurableReference
    return not any(isinstance(part, unknown) for part in leaves_of(value))


def resolve(value: Any) -> Any:
    """Replace references and macros by what they stand for, as gin does at a call."""
    return copy_setting(value)


def value_in(layer: Layer, key: Key) -> Any:
    """Return a setting's value, or None if it is not bound. A reference is followed."""
    value = layer[key].value if key in layer else None
    if not is_reference(value):
        return value
    with only(as_bindings(layer)):
        return resolve(value)


# What is bound


class _SourcedValues(dict[str, Any]):
    """An entry of gin's table. Its sources go with it, so `gin.clear_config` drops them too."""

    def __init__(self) -> None:
        self.sources: dict[str, str] = {}

    def __setitem__(self, name: str, value: Any) -> None:
        self.sources.pop(name, None)
        super().__setitem__(name, value)

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, (dict(self),)


def as_bindings(layer: Layer) -> Bindings:
    """Return a layer in the form of gin's tables."""
    bindings: dict[tuple[str, str], Any] = {}
    for key, (value, source) in layer.items():
        values = bindings.setdefault((key.scope, key.owner), _SourcedValues())
        values[key.name] = value
        values.sources[key.name] = source
    return bindings


def as_layer(bindings: Bindings, source: str) -> Layer:
    """Return one of gin's tables as a layer. `source` is for the values that have none yet."""
    return {
        Key(scope, owner, name): Binding(value, getattr(values, "sources", {}).get(name, source))
        for (scope, owner), values in bindings.items()
        for name, value in values.items()
    }


def current_layer(source: str = PYTHON) -> Layer:
    """Return all that is bound. `source` is for what was bound through gin's own functions."""
    return as_layer(gin_config._CONFIG, source)


def install(layer: Layer) -> None:
    """Make `layer` the whole configuration of this process."""
    gin_config._CONFIG.clear()
    gin_config._CONFIG.update(as_bindings(layer))


def current_bindings() -> Bindings:
    return {key: dict(values) for key, values in gin_config._CONFIG.items()}


def bound(cls: type) -> dict[str, Any]:
    """Return the bindings of a configurable class, with references left unevaluated."""
    return gin_config._get_bindings(gin_config._INVERSE_REGISTRY[cls].selector)


def key_of(text: str) -> Key:
    """Return the key that a text such as "Agent.gamma" stands for."""
    return Key(*gin_config.ParsedBindingKey.parse(text).scope_selector_arg)


def source_of(key: str) -> str | None:
    """Return where the binding of a key such as "Agent.gamma" came from, if it has one."""
    binding = current_layer().get(key_of(key))
    return None if binding is None else binding.source


def used_values() -> Bindings:
    """Return gin's operative config: what it has passed to calls so far, defaults included."""
    return gin_config._OPERATIVE_CONFIG


def imported_modules() -> set[str]:
    """Return the modules that the configs' import lines name."""
    return {statement.module for statement in gin_config._IMPORTS}


# Blocks with a configuration of their own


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
    """Start a block with nothing bound, and forget what it binds, imports or builds."""
    imports, places = set(gin_config._IMPORTS), list(gin_config._LOCATION_PREFIXES)
    entries = gin_config._REGISTRY._selector_map
    declared = {name: entries.pop(name) for name in _declared_envs & entries.keys()}
    try:
        with gin.unlock_config(), only({}), _swapped(gin_config._SINGLETONS, {}):
            gin_config._IMPORTS.clear()
            yield
    finally:
        gin_config._IMPORTS.clear()
        gin_config._IMPORTS.update(imports)
        gin_config._LOCATION_PREFIXES[:] = places
        for name in _declared_envs:
            entries.pop(name, None)
        entries.update(declared)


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


# Included files


@contextmanager
def opening_includes_with(reader: Callable[[str], AbstractContextManager[IO]]) -> Iterator[None]:
    """Let `reader` open the files that configs include, in place of gin's own `open`."""
    before = list(gin_config._FILE_READERS)
    # gin's other readers search inside packages, and log an error for every absolute path.
    in_packages = [
        (read, lambda path, exists=exists: not os.path.isabs(path) and exists(path))
        for read, exists in before[1:]
    ]
    gin_config._FILE_READERS[:] = [(reader, os.path.isfile), *in_packages]
    try:
        yield
    finally:
        gin_config._FILE_READERS[:] = before


def search_first(*folders: str) -> None:
    """Look for included files in the working directory, then in `folders`, then as before."""
    places = gin_config._LOCATION_PREFIXES
    places[:] = dict.fromkeys([os.getcwd(), *folders, *places])


# What another process needs


def foreign_entries() -> dict[str, Any]:
    """Return gin's own record of each configurable that is neither gin's nor the library's."""
    entries = gin_config._REGISTRY.items()
    return {e.selector: e for _, e in entries if not e.selector.startswith(("gin.", "amago_like."))}


def add_entry(entry: Any) -> None:
    """Register a configurable that another process has sent."""
    gin_config._REGISTRY[entry.selector] = gin_config._INVERSE_REGISTRY[entry.wrapped] = entry
    # A spawned process has run the main script, and so has a second class for an undecorated env.
    twin = getattr(sys.modules.get(entry.module), entry.name, None)
    if callable(twin):
        gin_config._INVERSE_REGISTRY.setdefault(twin, entry)


def redirect_calls(name: str, to: str) -> None:
    """Have a copy of the configurable `name` take the bindings of `to`."""
    gin_config._RENAMED_SELECTORS[name] = to


def wrapper_globals() -> dict[str, object]:
    """Return the globals of gin that a configurable uses, and that a copy of it must share."""
    names = ("_OPERATIVE_CONFIG", "_OPERATIVE_CONFIG_LOCK", "_REGISTRY", "_RENAMED_SELECTORS")
    return {name: getattr(gin_config, name) for name in (*names, "_get_bindings", "REQUIRED")}
