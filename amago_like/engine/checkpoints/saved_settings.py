"""A run's settings as text: to compare on a resume, and to evaluate or repeat the run by."""

import json
import math
import sys
from dataclasses import fields
from typing import Any

import gin

from amago_like.agent.blueprint import Blueprint, to_json_value
from amago_like.settings import gin_state

__all__: list[str] = []

_NOT_COMPARED = (
    *("run_name", "ckpt_base_dir", "dataset", "val_dataset"),
    *("resume", "init_from", "max_minutes", "steps_per_run"),
)
_FOREVER = 1e300  # gin cannot write infinity
_EXPERIMENT = ("", "amago_like.experiment.Experiment")
_OF_ONE_START = ("run_name", "ckpt_base_dir", "resume")


def describe_settings(options: Any, blueprint: Blueprint) -> dict[str, str]:
    """Each setting that a resumed run is compared on, as text."""

    def text(value: Any) -> str:
        plain = to_json_value(value)
        if isinstance(plain, dict) and "name" in plain:
            return f"@{plain['name']}"
        return json.dumps(plain) if isinstance(plain, dict | list) else repr(plain)

    settings: dict[str, str] = {}
    for bindings in (blueprint.bindings or {}, gin_state.current_bindings()):
        for (scope, owner), values in bindings.items():
            prefix = "/".join(filter(None, [scope, owner.rpartition(".")[2]]))
            if prefix != "Experiment":
                settings |= {f"{prefix}.{name}": text(value) for name, value in values.items()}
    for option in fields(options):
        if option.name not in _NOT_COMPARED:
            settings[f"Experiment.{option.name}"] = text(getattr(options, option.name))
    codec_space = blueprint.to_json()
    return settings | {
        name: json.dumps(codec_space[name]) for name in codec_space if "space" in name
    }


def settings_as_gin(options: Any) -> str:
    """Every binding, and then the arguments that a script gave in Python, where gin can say them.

    gin's operative config has neither those, nor the settings of envs in worker processes.
    """
    bindings, given = gin_state.current_bindings(), []
    own, from_gin = bindings.get(_EXPERIMENT, {}), gin_state.used_values().get(_EXPERIMENT, {})
    for option in fields(options):
        name, value = option.name, getattr(options, option.name)
        if name in _OF_ONE_START:
            own.pop(name, None)
        elif name in own and name in from_gin:
            continue
        elif name in own or value not in (option.default, []):
            own.pop(name, None)
            if (text := _as_gin(value, is_env=name.endswith("_env"))) is not None:
                given.append(f"Experiment.{name} = {text}\n")
    for values in bindings.values():
        values.update(
            {name: _FOREVER for name, v in values.items() if isinstance(v, float) and v == math.inf}
        )
    with gin_state.only(bindings):
        return f"{gin.config_str()}\n# Set from Python\n{''.join(given)}"


def _as_gin(value: Any, is_env: bool) -> str | None:
    if value is None or isinstance(value, bool | int | float | str):
        return repr(_FOREVER if value == math.inf else value)
    if isinstance(value, list | tuple):
        items = [_as_gin(item, is_env) for item in value]
        return None if None in items else f"[{', '.join(map(str, items))}]"
    module, name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
    if is_env and module != "__main__" and getattr(sys.modules.get(module), name, None) is value:
        return repr(f"{module}:{name}")
    return next((f"@{key}" for key, one in gin_state.registered().items() if one is value), None)
