"""Describes an agent as JSON, by its spaces, classes and settings, and builds it from that."""

import functools
import inspect
import math
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from torch import nn

from amago_like.agent.base import BaseAgent
from amago_like.errors import ConfigError, FormatError
from amago_like.nets import TrajEncoder, TstepEncoder
from amago_like.nets.policy_dists import PolicyOutput
from amago_like.settings import gin_state
from amago_like.settings.checks import Size, checked
from amago_like.settings.layers import DEFAULT, Binding, Key, Layer
from amago_like.settings.migrations import is_stored_as, upgrade_policy_json
from amago_like.spaces import ObservationCodec, action_codec
from amago_like.spaces.description import build_space, describe_space
from amago_like.spaces.labels import Labels
from amago_like.system.files import check_version, read_json, write_json
from amago_like.system.redaction import HIDDEN, redact

FORMAT_VERSION = 1
PRIVATE_SUFFIX = ".private.json"
_TYPES = ("agent_type", "tstep_encoder_type", "traj_encoder_type")
_LONGEST = 2**40
_LARGEST_ARRAY = 100_000  # entries; as text, a table takes many times its own size
_UNSAVED = "which could not be saved"
# Every setting of a network shapes its weights. Of an agent's settings, only these do.
_SHAPING_CLASSES = ("Multigammas", "DreamerSize", "Explorer")
_SHAPING_SETTINGS = {
    *("num_critics", "use_multigamma", "use_target_actor", "actor_type", "critic_type"),
    *("pass_obs_keys_to_actor", "action_memory", "value_layers", "value_width"),
    *("action_memory_for", "list_actions", "direct_path", "transition_width"),
    *("explorer", "reward_model"),
    *("bins", "decoder", "input_keys"),
}


@dataclass
class Blueprint:
    """The description of an agent, from which it can be built again.

    Attributes:
        observation_space, action_space: The env's own spaces.
        bindings: Each gin value that building the agent used.
        path: The file that the description was read from.
        sample_actions: The policy was scored with sampled actions, and so acts by them.
        bounds_from_logs: The run had no env, so its action space is only what was logged.
        allow_running_normalizers: The run's value of this setting of `AMAGOEnv`.
    """

    observation_space: spaces.Space
    action_space: spaces.Space
    agent_type: type[BaseAgent]
    tstep_encoder_type: type[TstepEncoder]
    traj_encoder_type: type[TrajEncoder]
    max_seq_len: int
    action_repeat: int = 1
    bindings: Layer | None = None
    path: Path | None = None
    sample_actions: bool = False
    labels: Labels = field(default_factory=Labels)
    bounds_from_logs: bool = False
    allow_running_normalizers: bool = False

    def build(self) -> BaseAgent:
        """Build the agent with the saved bindings, or else with gin's, which are then saved."""
        if self.bindings is not None:
            with gin_state.only(self.bindings), blaming(self.path):
                return self._build()
        with gin_state.recording() as used:
            agent = self._build()
        self.bindings = used
        return agent

    def _build(self) -> BaseAgent:
        actions = action_codec(self.action_space)
        return self.agent_type(
            obs_space=ObservationCodec(self.observation_space).space,
            rl2_space=spaces.Box(-np.inf, np.inf, (1 + actions.size,), np.float32),
            action_space=actions.space,
            max_seq_len=self.max_seq_len,
            tstep_encoder_type=self.tstep_encoder_type,
            traj_encoder_type=self.traj_encoder_type,
        )

    def architecture(self) -> dict[str, Any]:
        """Return, by gin key, the settings that a new agent needs for these weights to fit."""
        options = (*_TYPES, "max_seq_len", "action_repeat")
        settings = {f"Experiment.{name}": getattr(self, name) for name in options}
        known = gin_state.registered()
        for (scope, owner, name), (value, _) in (self.bindings or {}).items():
            is_network = owner.startswith("amago_like.nets.") or not owner.startswith("amago_like.")
            shapes_all = is_network or owner.rpartition(".")[2] in _SHAPING_CLASSES
            is_usable = owner in known and not scope and not is_unsaved(value)
            # A policy may lean on its clone of the logs, and one that has none can gain one.
            has_clone = name == "keep_to_logs" and bool(value)
            if is_usable and (shapes_all or has_clone or name in _SHAPING_SETTINGS):
                settings[f"{owner}.{name}"] = value
        return settings

    def to_json(self) -> dict[str, Any]:
        settings: dict[tuple[str, str], dict[str, Any]] = {}
        for (scope, owner, name), (value, _) in (self.bindings or {}).items():
            if not owner.startswith("gin."):
                settings.setdefault((scope, owner), {})[name] = to_json_value(value)
        return {
            "format_version": FORMAT_VERSION,
            "observation_space": describe_space(self.observation_space),
            "action_space": describe_space(self.action_space),
            **{name: to_json_value(getattr(self, name)) for name in _TYPES},
            "max_seq_len": self.max_seq_len,
            "action_repeat": self.action_repeat,
            "sample_actions": self.sample_actions,
            "allow_running_normalizers": self.allow_running_normalizers,
            "settings": [[*call, values] for call, values in settings.items()],
            "bounds_from_logs": self.bounds_from_logs,
            **self.labels.to_json(),
        }

    def to_shared_json(self) -> dict[str, Any]:
        """Return `to_json` with secrets hidden, such as the token that an encoder was given."""
        whole = self.to_json()
        return whole | {key: redact(whole[key]) for key in ("settings", *_TYPES)}

    def write(self, path: Path) -> None:
        """Write a run's description. Any secrets go in a second file, for its owner alone."""
        whole, shared = self.to_json(), self.to_shared_json()
        if shared == whole:
            path.with_suffix(PRIVATE_SUFFIX).unlink(missing_ok=True)
        else:
            write_json(path.with_suffix(PRIVATE_SUFFIX), whole, private=True)
        write_json(path, shared)

    @classmethod
    def read(cls, path: Path) -> "Blueprint":
        """Read a policy.json. Nothing that it names is imported."""
        saved = read_description(path)
        with blaming(path):
            for key in ("max_seq_len", "action_repeat"):
                if checked(key, saved[key], Size) > _LONGEST:
                    raise ValueError(f"{saved[key]} steps are too many")
            return cls(
                observation_space=build_space(saved["observation_space"]),
                action_space=build_space(saved["action_space"]),
                **{key: from_json_value(saved[key]) for key in _TYPES},
                max_seq_len=int(saved["max_seq_len"]),
                action_repeat=int(saved["action_repeat"]),
                bindings=_read_bindings(saved["settings"]),
                path=path,
                sample_actions=bool(saved.get("sample_actions")),
                labels=Labels.from_json(saved),
                bounds_from_logs=bool(saved.get("bounds_from_logs")),
                allow_running_normalizers=bool(saved["allow_running_normalizers"]),
            )


def read_description(path: Path) -> dict[str, Any]:
    """Return the content of a policy.json, up to date, and with its secrets if they can be read."""
    private = path.with_suffix(PRIVATE_SUFFIX)
    saved = read_json(private if os.access(private, os.R_OK) else path)
    with blaming(path):
        check_version(path, saved.get("format_version"), FORMAT_VERSION)
        return upgrade_policy_json(saved)


def _read_bindings(rows: list[Any]) -> Layer:
    bindings, bound = {}, gin_state.current_layer()
    for scope, owner, values in rows:
        for name, stored in values.items():
            key, value = Key(scope, owner, name), from_json_value(stored)
            if key in bound and HIDDEN in repr(value):  # the user supplies what is hidden
                value = gin_state.resolve(bound[key].value)
            bindings[key] = Binding(value, DEFAULT)
    return bindings


@contextmanager
def blaming(path: Path | None) -> Iterator[None]:
    """Report whatever goes wrong in following a saved description as that file's fault."""
    try:
        yield
    except Exception as error:
        if path is None or isinstance(error, ConfigError):
            raise
        said = f"{type(error).__name__}: {error}".splitlines()[0]
        raise FormatError(
            f"{path} does not describe a policy that can be built ({said})."
        ) from error


def to_json_value(value: Any) -> Any:
    """Convert a setting to JSON. Classes and functions go by name, and other objects are lost."""
    if gin_state.is_reference(value):
        is_macro = repr(value).startswith("%")
        if value.evaluate and not is_macro:
            return {"unsaved": repr(value)}
        value = gin_state.resolve(value)
    if isinstance(value, np.ndarray) and value.size > _LARGEST_ARRAY:
        return {"unsaved": f"an array of the shape {value.shape}"}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [to_json_value(item) for item in value]
    if isinstance(value, tuple | range):
        return {"tuple": to_json_value(list(value))}
    if isinstance(value, dict):
        return {"dict": [to_json_value(list(pair)) for pair in value.items()]}
    if isinstance(value, functools.partial):
        return {"partial": to_json_value([value.func, list(value.args), value.keywords])}
    if (inspect.isclass(value) or inspect.isfunction(value)) and value.__name__.isidentifier():
        return {"module": value.__module__, "name": value.__qualname__}
    return {"unsaved": f"a {type(value).__name__}"}


def from_json_value(value: Any) -> Any:
    """Undo `to_json_value`."""
    match value:
        case list():
            return [from_json_value(item) for item in value]
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple(from_json_value(items))
        case {"dict": pairs}:
            return dict(from_json_value(pairs))
        case {"module": module, "name": name}:
            return _find(module, name)
        case {"partial": parts}:
            function, args, keywords = from_json_value(parts)
            return functools.partial(function, *args, **keywords)
        case {"unsaved": what}:
            return _Unsaved(what)
    return value


class _Unsaved:
    """Stands in for a setting that JSON could not hold. It is harmless until it is called."""

    def __init__(self, what: str) -> None:
        self.what = what

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise ConfigError(
            f"This policy was built with {self.what}, which could not be saved by name. Use "
            "named classes and @gin.configurable functions, or load it through its Experiment."
        )

    def __repr__(self) -> str:
        return f"<{self.what}, {_UNSAVED}>"


def is_unsaved(value: object) -> bool:
    """Whether a part of a value from `from_json_value` was lost in saving."""
    return _UNSAVED in repr(value)


def _find(module: str, name: str) -> Any:
    """Find a stored class among imported networks and configurables. A file must pick no code."""
    candidates = list(gin_state.registered().values())
    parents: list[type] = [nn.Module, PolicyOutput]
    while parents:
        candidates.append(parents.pop())
        parents += candidates[-1].__subclasses__()
    for loaded in [one for one in sys.modules if one.startswith("amago_like.nets.")]:
        member = vars(sys.modules[loaded]).get(name)  # such as an activation function
        if getattr(member, "__module__", None) == loaded:  # and not something that it imports
            candidates.append(member)
    # A wrapper such as `KAttempts` would make whatever env its argument names.
    found = [
        one
        for one in candidates
        if is_stored_as(one, module, name)
        and not (isinstance(one, type) and issubclass(one, gym.Wrapper))
    ]
    if found:
        return next((one for one in found if one.__module__ == module), found[0])
    if module in sys.modules and module != "__main__":
        return _Unsaved(f"{module}.{name}")
    raise ConfigError(
        f"This policy uses {name} from {module}. Import or define that first; on the command line, "
        f"add --import {shlex.quote(module)}."
    )
