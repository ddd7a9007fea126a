"""Writes a run's settings to its folder, and describes them for a resume to compare."""

import json
import math
import os
import sys
from collections.abc import Mapping
from dataclasses import MISSING, Field, fields
from inspect import Parameter
from typing import TYPE_CHECKING, Any

import gin
import numpy as np

from amago_like.agent.blueprint import Blueprint, to_json_value
from amago_like.settings import gin_state
from amago_like.settings.config_files import ENV_KEYS
from amago_like.settings.layers import (
    DEFAULT,
    EXPERIMENT,
    MACRO,
    PYTHON,
    Binding,
    Key,
    Layer,
    option,
)
from amago_like.settings.migrations import SETTINGS_JSON_VERSION, read_settings_json
from amago_like.settings.record import JSON_KEYS, format_record
from amago_like.system.files import write_json, write_text
from amago_like.system.redaction import find_secrets, note_secrets, redact

if TYPE_CHECKING:
    from amago_like.engine.run.folder import RunFolder
    from amago_like.engine.run.options import Options

_OF_ONE_START = ("run_name", "ckpt_base_dir", "resume", "device")
_NOT_COMPARED = (
    *_OF_ONE_START,
    *("dataset", "val_dataset", "init_from", "max_minutes", "steps_per_run", "data_from"),
    *("rank_timeout_minutes", "actor_gpus", "average_weights"),
)
# The experiment fills these in itself, if they are left as None.
_FILLED_IN = ("run_name", "seed", "dataset", "critic_loss_weight")
# These hold no secrets, though an observation may be called "token".
_SPACES = ("observation_space", "action_space")


# The run's files


def write_settings(folder: "RunFolder", options: "Options") -> None:
    """Write the run's record, settings.gin, and two lists that are only for people and reports.

    A resume needs the real values, so if one is a secret, only the owner may read these files.
    """
    private = bool(find_secrets(_named_values(options)))
    write_text(folder.settings, settings_as_gin(options, keep_secrets=True), private)
    write_text(folder.config, gin.operative_config_str(), private)

    settings = gin_state.used_values() | _with_options(options)
    rows = {}
    for key, (value, source) in settings.items():
        value = getattr(options, key.name) if key == option(key.name) else value
        rows[_label(key)] = {"value": _as_json(value), "source": source}
    listing = {"format_version": SETTINGS_JSON_VERSION, "settings": dict(sorted(rows.items()))}
    write_json(folder.ckpts / "settings.json", listing, private)


def settings_by_source(folder: "RunFolder") -> dict[str, dict[str, Any]]:
    """Return the values in a run's settings.json, as JSON, grouped by their source."""
    grouped: dict[str, dict[str, Any]] = {}
    for key, (value, source) in read_settings_json(folder.ckpts / "settings.json").items():
        grouped.setdefault(source, {})[key] = value
    return grouped


def settings_as_gin(options: "Options", keep_secrets: bool = False) -> str:
    """Return the run's record: every binding, and the options that a script set in Python."""
    settings, writable, json_values = _with_options(options), {}, {}
    for key, (value, source) in settings.items():
        is_of_one_start = key.owner == EXPERIMENT and key.name in _OF_ONE_START
        if is_of_one_start or (source == DEFAULT and key != option("seed")):
            continue
        value = value if keep_secrets else redact(value, key.name)
        try:
            writable[key] = Binding(_for_gin(value, str(key) in ENV_KEYS), source)
        except _UnwritableError:
            if JSON_KEYS.fullmatch(str(key)):
                json_values[str(key)] = to_json_value(value)
    with gin_state.only(writable):
        config = gin.config_str()
    sources = {str(key): binding.source for key, binding in settings.items()}
    return format_record(config, sources, json_values)


def _with_options(options: "Options") -> Layer:
    """Return gin's bindings, and a binding for every option of the experiment."""
    settings, from_gin = gin_state.current_layer(), gin_state.used_values()
    for field in fields(options):
        key, value = option(field.name), getattr(options, field.name)
        bound = settings.get(key)
        if bound is not None and _has_taken_effect(bound.value, value, key in from_gin):
            continue
        is_filled_in = field.name in _FILLED_IN and key in from_gin and from_gin[key].value is None
        is_default = is_filled_in or (bound is None and value in (_default_of(field), []))
        settings[key] = Binding(value, DEFAULT if is_default else PYTHON)
    if options.sample_actions is not None:  # it sets these two
        for name in ("sample_actions_train", "sample_actions_val"):
            settings[option(name)] = settings[option("sample_actions")]
    return settings


def _has_taken_effect(bound: object, value: object, was_passed_by_gin: bool) -> bool:
    """Whether an option has its bound value. A script may have passed or assigned another."""
    return bound == value if isinstance(bound, int | float | str | None) else was_passed_by_gin


def _default_of(field: Field) -> object:
    return field.default if field.default_factory is MISSING else field.default_factory()


class _UnwritableError(Exception):
    """gin has no text for a value."""


class _Infinity(float):
    def __repr__(self) -> str:
        return "1e999" if self > 0 else "-1e999"


def _for_gin(value: Any, is_env: bool) -> Any:
    """Return an equivalent value that gin can write."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is float and not math.isnan(value):
        return _Infinity(value) if math.isinf(value) else value
    if value is None or type(value) in (bool, int, str, bytes) or gin_state.is_reference(value):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value) in (list, tuple):
        return type(value)(_for_gin(item, is_env) for item in value)
    if isinstance(value, dict):
        return {_for_gin(key, False): _for_gin(item, False) for key, item in value.items()}
    module, name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
    if is_env and getattr(sys.modules.get(module), name, None) is value:
        return f"{module}:{name}"
    if gin_state.is_configurable(value):
        return gin_state.reference_to(value)
    raise _UnwritableError


def _as_json(value: Any) -> Any:
    """Convert a value to JSON. A reference is not followed, since that could build an object."""
    if gin_state.is_reference(value):
        return {"gin": repr(value)}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return to_json_value(os.fspath(value) if isinstance(value, os.PathLike) else value)


# Secrets


def note_secret_settings(options: "Options") -> None:
    """Keep the run's secrets out of this process's errors and logs from now on."""
    note_secrets(_named_values(options))


def _named_values(options: "Options") -> list[tuple[str, Any]]:
    own = [(field.name, getattr(options, field.name)) for field in fields(options)]
    return own + bound_values()


def bound_values() -> list[tuple[str, Any]]:
    """Return each binding and used default by its name, with gin's macros replaced by values."""
    bound = gin_state.current_layer()
    settings = gin_state.used_values() | bound
    return [(str(key), _without_macros(value, bound)) for key, (value, _) in settings.items()]


def _without_macros(value: Any, bound: Layer) -> Any:
    """Replace macros by their values. Following another reference could build an object."""
    if gin_state.is_reference(value):
        macro = bound.get(Key(repr(value).removeprefix("%"), MACRO, "value"))
        return None if macro is None else _without_macros(macro.value, bound)
    if isinstance(value, dict):
        return {key: _without_macros(item, bound) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_macros(item, bound) for item in value]
    return value


def without_secrets(settings: Mapping[str, str]) -> dict[str, str]:
    """Redact settings in the form that `describe_settings` gives them, and checkpoints hold."""
    return {
        key: text if key in _SPACES else redact(f"{key} = {text}").partition(" = ")[2]
        for key, text in settings.items()
    }


# What a resume compares


def describe_settings(options: "Options", blueprint: Blueprint) -> dict[str, str]:
    """Return each setting that a resumed run is compared on, as text. Secrets are hidden."""
    note_secret_settings(options)
    description = blueprint.to_json()
    spaces = {name: json.dumps(description[name]) for name in _SPACES}
    return _as_texts(_compared(options, blueprint)) | spaces


def default_settings(options: "Options", blueprint: Blueprint) -> dict[str, str]:
    """Return the defaults of what `describe_settings` gives, in the same form."""
    defaults = {key: gin_state.default_of(key) for key in _compared(options, blueprint)}
    return _as_texts({key: one for key, one in defaults.items() if one is not Parameter.empty})


def _compared(options: "Options", blueprint: Blueprint) -> dict[Key, Any]:
    settings = (blueprint.bindings or {}) | gin_state.current_layer()
    values = {key: value for key, (value, _) in settings.items() if key != option(key.name)}
    names = [field.name for field in fields(options) if field.name not in _NOT_COMPARED]
    return values | {option(name): getattr(options, name) for name in names}


def _label(key: Key) -> str:
    """Return a key as checkpoints and settings.json store it."""
    return f"{key.scope}/macro.value" if key.owner == MACRO else str(key)


def _as_texts(values: Mapping[Key, Any]) -> dict[str, str]:
    return without_secrets({_label(key): _as_text(value) for key, value in values.items()})


def _as_text(value: Any) -> str:
    plain = to_json_value(value)
    if isinstance(plain, dict) and "name" in plain:
        return f"@{plain['name']}"
    return json.dumps(plain) if isinstance(plain, dict | list) else repr(plain)
