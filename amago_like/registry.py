"""Short names for the components that scripts choose on the command line."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

__all__ = [
    "get_agent_cls",
    "get_exploration_cls",
    "get_traj_encoder_cls",
    "get_tstep_encoder_cls",
    "list_registered_agents",
    "list_registered_explorations",
    "list_registered_traj_encoders",
    "list_registered_tstep_encoders",
    "register_agent",
    "register_exploration",
    "register_traj_encoder",
    "register_tstep_encoder",
]

T = TypeVar("T", bound=type)
# Between them, these import every configurable class, and hold the package's top-level names.
_LIBRARY = (
    *("agent", "nets", "envs.exploration", "experiment", "methods", "cluster", "policy"),
    *("cli_utils", "utils", "settings.config_files", "runs"),
)


@functools.cache
def load_library() -> list[ModuleType]:
    """Import the library, which registers its classes here and with gin."""
    return [importlib.import_module(f"amago_like.{name}") for name in _LIBRARY]


class _Registry:
    def __init__(self, kind: str) -> None:
        self._kind = kind
        self.classes: dict[str, type] = {}

    def register(self, name: str) -> Callable[[T], T]:
        """Return a class decorator that registers the class under `name`."""

        def add(cls: T) -> T:
            if not cls.__module__.startswith("amago_like."):
                load_library()  # so that a clash is reported at the user's class
            if name in self.classes:
                raise ValueError(f"The {self._kind} name '{name}' is already registered.")
            self.classes[name] = cls
            return cls

        return add

    def get(self, name: str) -> type:
        if name not in self.names():
            raise KeyError(f"No {self._kind} is called '{name}'. Choose from {self.names()}.")
        return self.classes[name]

    def names(self) -> list[str]:
        load_library()
        return list(self.classes)


_agents = _Registry("agent")
register_agent, get_agent_cls = _agents.register, _agents.get
list_registered_agents = _agents.names

_tstep_encoders = _Registry("timestep encoder")
register_tstep_encoder, get_tstep_encoder_cls = _tstep_encoders.register, _tstep_encoders.get
list_registered_tstep_encoders = _tstep_encoders.names

_traj_encoders = _Registry("trajectory encoder")
register_traj_encoder, get_traj_encoder_cls = _traj_encoders.register, _traj_encoders.get
list_registered_traj_encoders = _traj_encoders.names

_explorations = _Registry("exploration strategy")
register_exploration, get_exploration_cls = _explorations.register, _explorations.get
list_registered_explorations = _explorations.names


def tables() -> dict[str, dict[str, type]]:
    """Return the classes by their short names, for each argument of `Experiment` that takes one."""
    load_library()
    return {
        "agent_type": _agents.classes,
        "tstep_encoder_type": _tstep_encoders.classes,
        "traj_encoder_type": _traj_encoders.classes,
        "exploration_wrapper_type": _explorations.classes,
    }
