"""A run's settings as text: to compare on a resume, and to evaluate or repeat the run by."""

import ast
import json
import math
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import MISSING, Field, fields
from inspect import Parameter
from typing import TYPE_CHECKING, Any

import gin

from amago_like.agent.blueprint import Blueprint, from_json_value, to_json_value
from amago_like.errors import ConfigError, FormatError
from amago_like.files import check_version, read_json, write_json, write_text
from amago_like.redaction import find_secrets, note_secrets, redact
from amago_like.settings import gin_state
from amago_like.settings.config_files import EXPERIMENT

if TYPE_CHECKING:
    from amago_like.engine.run.folder import RunFolder
    from amago_like.engine.run.options import Options

__all__: list[str] = []

FORMAT_VERSION = 1
_NOT_COMPARED = (
    *("run_name", "ckpt_base_dir", "dataset", "val_dataset"),
    *("resume", "init_from", "max_minutes", "steps_per_run", "data_from"),
    *("rank_timeout_minutes", "actor_gpus", "average_weights"),
)
_FOREVER = 1e300  # gin cannot write infinity
_OF_ONE_START = ("run_name", "ckpt_base_dir", "resume")
_CHOSEN_AT_START = ("run_name", "seed", "dataset")  # when they are left as None
# Options that the experiment fills in itself, and how the names of their origins end.
_COPIED_FROM = {
    "critic_loss_weight": ".critic_loss_weight",
    "sample_actions_train": "Experiment.sample_actions",
    "sample_actions_val": "Experiment.sample_actions",
}


def write_settings(folder: "RunFolder", options: "Options") -> None:
    """Write gin's operative config, a config that repeats the run, and each value with its source.

    A resume needs the real values, so if one is a secret, only the owner may read these files.
    """
    private = bool(find_secrets(_named_values(options)))
    write_text(folder.config, gin.operative_config_str(), private)
    write_text(folder.settings, settings_as_gin(options, keep_secrets=True), private)
    record = {"format_version": FORMAT_VERSION, "settings": _with_sources(options)}
    write_json(folder.ckpts / "settings.json", record, private)


def note_secret_settings(options: "Options") -> None:
    """From now on, this process keeps the run's secrets out of its errors and its logs."""
    note_secrets(_named_values(options))


def _named_values(options: "Options") -> list[tuple[str, Any]]:
    own = [(option.name, getattr(options, option.name)) for option in fields(options)]
    return own + bound_values()


def bound_values() -> list[tuple[str, Any]]:
    """Return each binding and used default by its name, with gin's macros replaced by values."""
    values = []
    for bindings in (gin_state.used_values(), gin_state.current_bindings()):
        for (scope, owner), own in bindings.items():
            for name, value in own.items():
                values.append((scope if owner == "gin.macro" else name, _without_macros(value)))
    return values


def _without_macros(value: Any) -> Any:
    """Other references are left alone, since following one could build an object."""
    if gin_state.is_reference(value):
        macro = gin_state.current_bindings().get((repr(value).removeprefix("%"), "gin.macro"), {})
        return _without_macros(macro.get("value"))
    if isinstance(value, dict):
        return {key: _without_macros(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_macros(item) for item in value]
    return value


def without_secrets(settings: Mapping[str, str]) -> dict[str, str]:
    """Redact settings in the form that `describe_settings` gives them, and checkpoints hold."""
    return {key: _redact_text(key, text) for key, text in settings.items()}


def _redact_text(key: str, text: str) -> str:
    if key in ("observation_space", "action_space"):  # an observation may be called "token"
        return text
    with suppress(SyntaxError, ValueError):  # then it is the name of a class
        if text.startswith(("{", "[")):
            return json.dumps(redact(json.loads(text), key))
        return repr(redact(ast.literal_eval(text), key))
    return text


def settings_by_source(folder: "RunFolder") -> dict[str, dict[str, Any]]:
    """The values in a run's record, as JSON. Empty if it has none, as an earlier release's."""
    if not (path := folder.ckpts / "settings.json").exists():
        return {}
    record = read_json(path)
    check_version(path, record.get("format_version"), FORMAT_VERSION)
    grouped: dict[str, dict[str, Any]] = {}
    try:
        for key, one in record["settings"].items():
            grouped.setdefault(str(one["source"]), {})[key] = one["value"]
    except (AttributeError, KeyError, TypeError) as error:
        raise FormatError(f"{path} is not the record of a run's settings ({error!r}).") from error
    return grouped


def env_kwargs_of(folder: "RunFolder", given: Mapping[str, Any]) -> dict[str, Any]:
    """A run's own, with `given` on top. settings.gin lacks them all if gin cannot write one."""
    key = "Experiment.env_kwargs"
    record = next((one[key] for one in settings_by_source(folder).values() if key in one), None)
    pairs = record["dict"] if isinstance(record, dict) and "dict" in record else []
    for name, value in pairs:
        if name not in given and '{"unsaved":' in json.dumps(value):
            raise ConfigError(
                f"The run could not record its env's argument '{name}'. Give it again."
            )
    return {name: from_json_value(value) for name, value in pairs if name not in given} | dict(
        given
    )


def _with_sources(options: "Options") -> dict[str, dict[str, Any]]:
    """Every binding, every default that has been used so far, and every option."""
    found, sources = {}, gin_state.current_sources()
    for bindings in (gin_state.used_values(), gin_state.current_bindings()):
        for key, values in bindings.items():
            for name, value in values.items():
                found[f"{prefix_of(*key)}.{name}"] = (
                    value,
                    sources.get(key, {}).get(name, "default"),
                )
    for option in fields(options):
        value = getattr(options, option.name)
        source = _source_of_option(option, value, sources.get(EXPERIMENT, {}).get(option.name))
        found[f"Experiment.{option.name}"] = value, source
    for name, origin in _COPIED_FROM.items():
        value, source = found[own := f"Experiment.{name}"]
        copies = (
            s for k, (v, s) in found.items() if k != own and k.endswith(origin) and v == value
        )
        # `sample_actions` overrides whatever is bound, unless it is None and so is not set.
        may_be_copy = source == gin_state.PYTHON or origin == "Experiment.sample_actions"
        if may_be_copy and value is not None:
            found[own] = value, next(copies, source)
    return {key: {"value": _as_json(v), "source": s} for key, (v, s) in sorted(found.items())}


def _source_of_option(option: Field, value: Any, bound_by: str | None) -> str:
    """A script may override gin, by an argument or by assigning to the attribute."""
    from_gin = gin_state.used_values().get(EXPERIMENT, {})
    if option.name in from_gin:
        given = from_gin[option.name]
        if given is None and option.name in _CHOSEN_AT_START:
            return bound_by or "default"
        is_scalar = given is None or isinstance(given, int | float | str)
        if bound_by and (not is_scalar or given == value):
            return bound_by
    default = option.default if option.default_factory is MISSING else option.default_factory()
    return "default" if not bound_by and value in (default, []) else gin_state.PYTHON


def _as_json(value: Any) -> Any:
    """A reference stays as gin writes it, since following it could build an object."""
    if gin_state.is_reference(value):
        return {"gin": repr(value)}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return to_json_value(os.fspath(value) if isinstance(value, os.PathLike) else value)


def prefix_of(scope: str, owner: str) -> str:
    return "/".join(filter(None, [scope, owner.rpartition(".")[2]]))


def _as_text(value: Any) -> str:
    plain = to_json_value(math.inf if isinstance(value, float) and value == _FOREVER else value)
    if isinstance(plain, dict) and "name" in plain:
        return f"@{plain['name']}"
    return json.dumps(plain) if isinstance(plain, dict | list) else repr(plain)


def _bound(blueprint: Blueprint) -> Iterator[tuple[str, str, str, Any]]:
    """Key, configurable, argument and value of each binding that is not an option."""
    for bindings in (blueprint.bindings or {}, gin_state.current_bindings()):
        for (scope, owner), values in bindings.items():
            if (prefix := prefix_of(scope, owner)) != "Experiment":
                yield from ((f"{prefix}.{name}", owner, name, v) for name, v in values.items())


def default_settings(options: "Options", blueprint: Blueprint) -> dict[str, str]:
    """The defaults of what `describe_settings` gives, in the same form."""
    found = {key: gin_state.default_of(owner, name) for key, owner, name, _ in _bound(blueprint)}
    found |= {
        f"Experiment.{o.name}": o.default for o in fields(options) if o.name not in _NOT_COMPARED
    }
    known = {k: v for k, v in found.items() if v is not MISSING and v is not Parameter.empty}
    return without_secrets({key: _as_text(value) for key, value in known.items()})


def describe_settings(options: "Options", blueprint: Blueprint) -> dict[str, str]:
    """Each setting that a resumed run is compared on, as text. Secrets are hidden."""
    note_secret_settings(options)
    settings = {key: _as_text(value) for key, _, _, value in _bound(blueprint)}
    for option in fields(options):
        if option.name not in _NOT_COMPARED:
            settings[f"Experiment.{option.name}"] = _as_text(getattr(options, option.name))
    codec_space = blueprint.to_json()
    return without_secrets(settings) | {
        name: json.dumps(codec_space[name]) for name in codec_space if "space" in name
    }


def settings_as_gin(options: "Options", keep_secrets: bool = False) -> str:
    """Every binding, and then the arguments that a script gave in Python, where gin can say them.

    gin's operative config has neither those, nor the settings of envs in worker processes.
    """
    bindings, given = gin_state.current_bindings(), []
    own, from_gin = bindings.get(EXPERIMENT, {}), gin_state.used_values().get(EXPERIMENT, {})
    for option in fields(options):
        name, value = option.name, getattr(options, option.name)
        if name in _OF_ONE_START:
            own.pop(name, None)
        elif name in own and name in from_gin and not _is_plain_callable(own[name]):
            continue
        elif name in own or value not in (option.default, []):
            own.pop(name, None)
            value = value if keep_secrets else redact(value, name)
            if (text := _as_gin(value, is_env=name.endswith("_env"))) is not None:
                given.append(f"Experiment.{name} = {text}\n")
    for values in bindings.values():
        values.update(
            {name: _FOREVER for name, v in values.items() if isinstance(v, float) and v == math.inf}
        )
        if not keep_secrets:
            values.update({name: redact(value, name) for name, value in values.items()})
    with gin_state.only(bindings):
        return f"{gin.config_str()}\n# Set from Python\n{''.join(given)}"


def _is_plain_callable(value: Any) -> bool:
    """gin would leave it out of the text."""
    return callable(value) and not gin_state.is_reference(value)


def _as_gin(value: Any, is_env: bool) -> str | None:
    if value is None or isinstance(value, bool | int | float | str):
        return repr(_FOREVER if value == math.inf else value)
    if isinstance(value, list | tuple):
        items = [_as_gin(item, is_env) for item in value]
        return None if None in items else f"[{', '.join(map(str, items))}]"
    if isinstance(value, dict):
        pairs = {key: _as_gin(item, False) for key, item in value.items()}
        text = ", ".join(f"{key!r}: {item}" for key, item in pairs.items())
        return None if None in pairs.values() else f"{{{text}}}"
    module, name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
    if is_env and getattr(sys.modules.get(module), name, None) is value:
        return repr(f"{module}:{name}")
    return next((f"@{key}" for key, one in gin_state.registered().items() if one is value), None)
