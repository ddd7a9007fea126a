"""Brings what a release stored up to date, as each file is opened.

A stored class of the library is found by its name alone, so it may move to any module. A class or
a setting that is renamed, or a setting that is deleted, takes one row in the tables below.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from amago_like.errors import FormatError
from amago_like.settings import gin_state
from amago_like.settings.layers import BIND, DEFAULT, SETTINGS, UNRECORDED, Binding, short_key
from amago_like.settings.record import BINDING, HEADER, JSON_KEYS, format_record
from amago_like.system.files import check_version, read_json

# The stored name of a class or function -> its name now.
RENAMED_CLASSES: dict[str, str] = {}
# A stored "Class.setting" -> its key now, or None if it has been deleted.
RENAMED_SETTINGS: dict[str, str | None] = {
    "AutoAgent.horizon": None,
    "AutoAgent.soften_above": None,
    "HeldEpsilonGreedy.count_visits": None,
    "PPOAgent.bootstrap_truncation": None,
    "Speedups.traces": None,
}
# The two earlier ways to say that a time limit is a real end.
_REAL_END = re.compile(
    r"(?m)^(?:[\w.]+\.)?(?:PPOAgent\.bootstrap_truncation = False|AutoAgent\.horizon = \d+)$"
)
# The former defaults of these settings, for runs that used the class and recorded no value.
_EARLIER_DEFAULTS = {
    "LeRobotReader.revision": "main",
    "LeRobotDataset.clip_actions": True,
    "LeRobotStream.clip_actions": True,
    "ClipDataset.clip_actions": True,
    "ClipStream.clip_actions": True,
}
# The recipe now sets these, so a stored network that lacks them must say that it has no such part.
_ADDED_TO_AGENT = {
    "transition_width": 0,
    "explorer": False,
    "reward_model": False,
    "action_memory": 0,
    "action_memory_for": {"tuple": [0, {"float": "inf"}]},
}
SETTINGS_JSON_VERSION = 1
_REFERENCE = re.compile(r"(@(?:\w+/)*)([\w.]+)")


# Names


def current_gin_name(stored: str) -> str:
    """Return the name that gin now has for a stored class or function."""
    module, _, name = stored.rpartition(".")
    name = RENAMED_CLASSES.get(name, name)
    if not module:
        return name
    if not module.startswith("amago_like."):
        return stored
    ours = (full for full in gin_state.registered() if full.startswith("amago_like."))
    return next((full for full in ours if full.endswith(f".{name}")), stored)


def is_stored_as(candidate: Any, module: str, name: str) -> bool:
    """Whether a class or function is the one that was stored under this module and name."""
    own_module, own_name = (getattr(candidate, key, "") for key in ("__module__", "__qualname__"))
    if module.startswith("amago_like.") and str(own_module).startswith("amago_like."):
        return own_name == RENAMED_CLASSES.get(name, name)
    return (own_module, own_name) == (module, name)


def current_key(stored: str) -> str | None:
    """Return the key that a stored "scope/Class.setting" has now, or None if it is deleted."""
    scope, slash, path = stored.rpartition("/")
    owner, dot, name = path.rpartition(".")
    renamed = RENAMED_SETTINGS.get(short_key(path), short_key(path))
    if renamed is None:
        return None
    if renamed != short_key(path):
        module, module_dot, _ = owner.rpartition(".")
        owner, _, name = (module + module_dot + renamed).rpartition(".")
    return scope + slash + current_gin_name(owner) + dot + name


def _with_current_keys(stored: Mapping[str, Any]) -> dict[str, Any]:
    keys = {key: current_key(key) for key in stored}
    return {new: stored[old] for old, new in keys.items() if new is not None}


def _with_current_references(text: str) -> str:
    return _REFERENCE.sub(lambda match: match[1] + current_gin_name(match[2]), text)


# Files


def upgrade_checkpoint_settings(stored: Mapping[str, str]) -> dict[str, str]:
    """Upgrade the settings in a `state.pt`, whose values are text."""
    settings = _with_current_keys(stored)
    horizon = stored.get("AutoAgent.horizon")
    if horizon is not None:  # which every run of that class recorded, while it had its own loss
        settings |= _as_auto_agent_was(stored)
    if horizon not in (None, "None") or stored.get("PPOAgent.bootstrap_truncation") == "False":
        settings["Experiment.truncated_is_done"] = True
    return {key: _with_current_references(str(text)) for key, text in settings.items()}


def upgrade_policy_json(stored: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the content of a `policy.json`."""
    settings = _with_current_keys(
        {
            f"{scope}/{owner}.{name}": value
            for scope, owner, values in stored["settings"]
            for name, value in values.items()
        }
    )
    owners = {short_key(key).rpartition(".")[0] for key in settings}
    if "/FFTstepEncoder" in owners:  # before this setting existed, every category was a one-hot
        settings.setdefault(f"/{current_gin_name('amago_like.nets.AutoTstepEncoder')}.embed_above")
    # `AutoAgent` once built its own dueling critics for listed actions, and no target actor.
    dueling = f"/{current_gin_name('amago_like.nets.NCritics')}.dueling"
    if "/AutoAgent" in owners and "/NCritics" in owners and dueling not in settings:
        settings[dueling] = True
        settings[f"/{current_gin_name('amago_like.agent.Agent')}.use_target_actor"] = False
    for name, value in _ADDED_TO_AGENT.items() if "/Agent" in owners else ():
        settings.setdefault(f"/{current_gin_name('amago_like.agent.Agent')}.{name}", value)
    rows = []
    for key, value in settings.items():
        scope, _, path = key.rpartition("/")
        owner, _, name = path.rpartition(".")
        rows.append([scope, owner, {name: value}])
    # The releases that did not record this setting allowed such wrappers.
    return {"allow_running_normalizers": True} | stored | {"settings": rows}


def read_settings_json(path: Path) -> dict[str, Binding]:
    """Return each value, as JSON, with its source. The first release wrote no such file."""
    if not path.exists():
        return {}
    stored = read_json(path)
    check_version(path, stored.get("format_version"), SETTINGS_JSON_VERSION)
    try:
        rows = _with_current_keys(stored["settings"]).items()
        return {key: Binding(row["value"], _current_source(row["source"])) for key, row in rows}
    except (AttributeError, KeyError, TypeError) as error:
        raise FormatError(f"{path} is not the record of a run's settings ({error!r}).") from error


def _current_source(stored: str) -> str:
    if stored.startswith("probe: "):  # `auto` chose these settings by playing the env
        return "recipe auto"
    return f"implied by the {stored}" if stored.startswith("architecture of ") else stored


def upgrade_settings_gin(text: str, folder: Path) -> str:
    """Upgrade the text of the `settings.gin` that lies in `folder`."""

    def upgrade_binding(binding: re.Match[str]) -> str:
        key = current_key(binding["key"])
        return "" if key is None else key + _with_current_references(binding["rest"])

    text = _REAL_END.sub("Experiment.truncated_is_done = True", text)
    text = BINDING.sub(upgrade_binding, text)
    return text if text.startswith(HEADER) else _from_format_1(text, folder)


def _from_format_1(text: str, folder: Path) -> str:
    """Format 1 left the sources, and the values that gin cannot write, to `settings.json`."""
    listed = read_settings_json(folder / "settings.json")
    sources = {key: source for key, (_, source) in listed.items()}
    written = {short_key(binding["key"]): binding["rest"] for binding in BINDING.finditer(text)}
    if "Experiment.average_weights" not in listed:
        for key, value in _earlier_defaults(written, folder / "config.txt").items():
            if key not in written:
                text += f"\n{key} = {value!r}"
                sources[key] = UNRECORDED
    for key, value in _as_auto_agent_was(written).items():
        text += f"\n{key} = {value!r}"
        if sources.get(key, DEFAULT) == DEFAULT:
            sources[key] = UNRECORDED
    # The experiment copied this weight from its agent, and recorded it as if it had been set.
    weight = "Experiment.critic_loss_weight"
    copies = [key for key in written if key.endswith(".critic_loss_weight")]
    if len(copies) > 1 and sources.get(weight) in (BIND, SETTINGS):
        sources[weight] = DEFAULT
    json_values = {
        key: value
        for key, (value, source) in listed.items()
        if JSON_KEYS.fullmatch(key) and key not in written and source != DEFAULT
    }
    # The configs for a GPU asked for bf16 on any device, and a resume may be on a CPU.
    if sources.get("Experiment.mixed_precision") in ("config gpu", "config dreamer_gpu"):
        text = text.replace(".mixed_precision = 'bf16'", ".mixed_precision = 'auto'")
    text = re.sub(r"(?m) = 1e\+300$", " = 1e999", text)  # which stood for infinity
    return format_record(text, sources, json_values)


def _as_auto_agent_was(stored: Mapping[str, str]) -> dict[str, Any]:
    """Return the settings under which `AutoAgent` has the loss that was once its own.

    It had defaults of its own, and it ignored several settings of `Agent`.
    """
    if "AutoAgent" not in stored.get("Experiment.agent_type", ""):
        return {}
    defaults = {"td_lambda": 0.8, "cut_traces": False, "action_memory": 0}
    defaults |= {"greedy_temperature": 0.1, "target_entropy": -0.5}
    own = {f"AutoAgent.{name}": value for name, value in defaults.items()}
    settings: dict[str, Any] = {key: value for key, value in own.items() if key not in stored}
    settings |= {"Agent.num_critics_td": None, "Agent.n_step": None}
    if "None" not in stored.get("AutoAgent.greedy_temperature", ""):
        settings |= {"Agent.offline_coeff": 0, "Agent.entropy_coeff": 0}
    # The recipe gave its critics a second layer if actions were sampled.
    is_sampled = stored.get("NCritics.n_layers", "").endswith("2")
    if is_sampled and "None" not in stored.get("AutoAgent.target_entropy", ""):
        settings["Agent.entropy_coeff"] = 0
    return settings


def _earlier_defaults(written: Mapping[str, str], operative_config: Path) -> dict[str, Any]:
    used = operative_config.read_text("utf-8") if operative_config.is_file() else ""
    defaults = {
        key: value
        for key, value in _EARLIER_DEFAULTS.items()
        if f"Parameters for {key.partition('.')[0]}:" in used
    }
    defaults["Experiment.average_weights"] = "EMA()" in written.get("Experiment.callbacks", "")
    return defaults
