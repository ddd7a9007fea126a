"""The only module that reaches into gin's private tables (gin-config is pinned for that)."""

import inspect
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import gin
from gin import config as gin_config

from amago_like.registry import load_library
from amago_like.settings.checks import check_arguments
from amago_like.settings.copies import copy_setting, leaves_of
from amago_like.settings.layers import DEFAULT, PYTHON, Binding, Key, Layer

T = TypeVar("T", bound=Callable[..., Any])
# The form of gin's own tables: (scope, full name of a configurable) -> argument -> value.
_Table = dict[tuple[str, str], dict[str, Any]]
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
    """Have gin find the library's classes, read "amago" as "amago_like", and copy as we do."""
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
    """Return the arguments of the configurable that has this name."""
    target = gin_config._REGISTRY.get_match(name).wrapped
    return dict(inspect.signature(target).parameters)


def default_of(key: Key) -> object:
    """Return a setting's default, or `Parameter.empty` if it has none or is unknown."""
    parameters = parameters_of(key.owner) if key.owner in gin_config._REGISTRY else {}
    return parameters[key.name].default if key.name in parameters else inspect.Parameter.empty


# References: `@Name`, `@Name()` and `%macro`


def is_reference(value: Any) -> bool:
    return isinstance(value, gin_config.ConfigurableReference)


def reference_to(target: Callable[..., Any]) -> object:
    return gin.config.parse_value(f"@{gin_name(target)}")


def references_in(value: Any) -> list[tuple[str, str]]:
    """Return the scope and full name of each reference. A macro's scope is its own name."""
    return [part.config_key for part in leaves_of(value) if is_reference(part)]


def is_known(selector: str, value: Any) -> bool:
    """Whether gin knows the configurable of a binding, and each reference in its value."""
    unknown = gin_config._UnknownConfigurableReference
    has_unknown = any(isinstance(part, unknown) for part in leaves_of(value))
    return not has_unknown and bool(gin_config._REGISTRY.matching_selectors(selector))


def resolve(value: Any) -> Any:
    """Replace references and macros by what they stand for, as gin does at a call."""
    return copy_setting(value)


def value_in(layer: Layer, key: Key) -> Any:
    """Return a setting's value, or None if it is not bound. A reference is followed."""
    value = layer[key].value if key in layer else None
    if not is_reference(value):
        return value
    with only(layer):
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


def _as_table(layer: Layer) -> _Table:
    table: dict[tuple[str, str], Any] = {}
    for key, (value, source) in layer.items():
        values = table.setdefault((key.scope, key.owner), _SourcedValues())
        values[key.name] = value
        values.sources[key.name] = source
    return table


def _as_layer(table: _Table, source: str) -> Layer:
    """Return one of gin's tables as a layer. `source` is for the values that have none yet."""
    return {
        Key(scope, owner, name): Binding(value, getattr(values, "sources", {}).get(name, source))
        for (scope, owner), values in table.items()
        for name, value in values.items()
    }


def current_layer() -> Layer:
    """Return all that is bound. What a script bound through gin itself has the source PYTHON."""
    return _as_layer(gin_config._CONFIG, PYTHON)


def install(layer: Layer) -> None:
    """Make `layer` the whole configuration of this process."""
    gin_config._CONFIG.clear()
    gin_config._CONFIG.update(_as_table(layer))


def current_bindings() -> _Table:
    """Return all that is bound, by scope and configurable."""
    return {key: dict(values) for key, values in gin_config._CONFIG.items()}


def bound(cls: type) -> dict[str, Any]:
    """Return the bindings of a configurable class, with references left unevaluated."""
    return gin.get_bindings(cls, resolve_references=False)


def key_of(written: str | tuple[str, str, str]) -> Key:
    """Return the full key for one such as "Agent.gamma". gin raises if there is no such setting."""
    return Key(*gin_config.ParsedBindingKey.parse(written).scope_selector_arg)


def source_of(key: str) -> str | None:
    """Return where the binding of a key such as "Agent.gamma" came from, if it has one."""
    binding = current_layer().get(key_of(key))
    return None if binding is None else binding.source


def used_values() -> Layer:
    """Return gin's operative config: what it has passed to calls so far, defaults included."""
    return _as_layer(gin_config._OPERATIVE_CONFIG, DEFAULT)


def calls() -> set[tuple[str, str]]:
    """Return the scope and full name of each configurable that has been called."""
    return set(gin_config._OPERATIVE_CONFIG)


# Parsing


@contextmanager
def import_scope() -> Iterator[Callable[[gin.config_parser.ImportStatement], None]]:
    """Yield the function that runs the imports of one file, which the block is to parse."""
    with gin_config._parse_scope() as context:
        yield context.process_import
        gin_config._IMPORTS.update(context.imports)


def search_path() -> list[str]:
    """Return the folders that were given to `gin.add_config_file_search_path`."""
    return gin_config._LOCATION_PREFIXES


def imported_modules() -> set[str]:
    """Return the modules that the configs' import lines name."""
    return {statement.module for statement in gin_config._IMPORTS}


# Blocks with a configuration of their own


@contextmanager
def _swapped(table: _Table, content: _Table) -> Iterator[_Table]:
    before = dict(table)
    table.clear()
    table.update(content)
    try:
        yield before
    finally:
        table.clear()
        table.update(before)


@contextmanager
def only(layer: Layer) -> Iterator[None]:
    """Use `layer` in place of the process's configuration, and leave no trace."""
    with _swapped(gin_config._CONFIG, _as_table(layer)), _swapped(gin_config._OPERATIVE_CONFIG, {}):
        yield


@contextmanager
def isolated() -> Iterator[None]:
    """Start a block with nothing bound, and forget what it binds, imports or builds."""
    imports = set(gin_config._IMPORTS)
    entries = gin_config._REGISTRY._selector_map
    declared = {name: entries.pop(name) for name in _declared_envs & entries.keys()}
    try:
        with gin.unlock_config(), only({}), _swapped(gin_config._SINGLETONS, {}):
            gin_config._IMPORTS.clear()
            yield
    finally:
        gin_config._IMPORTS.clear()
        gin_config._IMPORTS.update(imports)
        for name in _declared_envs:
            entries.pop(name, None)
        entries.update(declared)


@contextmanager
def recording() -> Iterator[Layer]:
    """Yield a layer that ends up with every bound or default value used in the block."""
    used: Layer = {}
    with _swapped(gin_config._OPERATIVE_CONFIG, {}) as before:
        yield used
        for call, values in gin_config._OPERATIVE_CONFIG.items():
            before[call] = before.get(call, {}) | values
        settings = current_layer()
        for key, binding in used_values().items():
            # A subclass may show its parent's defaults. Bound, they would hide the parent's values.
            if key in settings or not _inherits_constructor(key.owner):
                used[key] = binding


def _inherits_constructor(name: str) -> bool:
    cls = gin_config._REGISTRY[name].wrapped
    parents = cls.__mro__[1:] if isinstance(cls, type) else ()
    constructor = inspect.unwrap(cls.__init__)
    return any(inspect.unwrap(parent.__init__) is constructor for parent in parents)  # type: ignore[misc]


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
