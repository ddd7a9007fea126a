"""Settings as plain data. A layer maps keys to values, and `lower | upper` lets the upper win."""

from typing import Any, NamedTuple

EXPERIMENT = "amago_like.experiment.Experiment"
MACRO = "gin.macro"
# The sources of settings. Others are "recipe NAME", "config NAME" for a shipped config, "file PATH"
# and "implied by CAUSE". `runs.resolution` has the rule that says which wins.
DEFAULT = "default"  # of the class
FLAG = "flag"
BIND = "--bind"
SETTINGS = "settings"  # the argument of `train`
PYTHON = "Python"  # a script bound it, or gave it to `Experiment`
UNRECORDED = "an earlier start"  # the run's record does not say


class Key(NamedTuple):
    """One setting: its gin scope, the full name of its class or function, and the argument."""

    scope: str
    owner: str
    name: str

    def __str__(self) -> str:
        """Return the key as users write it, such as "Agent.gamma"."""
        if self.owner == MACRO:
            return self.scope
        return short_key(f"{self.scope}/{self.owner}.{self.name}".lstrip("/"))


class Binding(NamedTuple):
    """The value of a setting, and where it came from."""

    value: Any
    source: str


Layer = dict[Key, Binding]


def option(name: str) -> Key:
    """Return the key of an argument of `Experiment`."""
    return Key("", EXPERIMENT, name)


def short_key(key: str) -> str:
    """Remove the module from a key such as "eval/amago_like.agent.Agent.gamma"."""
    scope, slash, path = key.rpartition("/")
    return scope + slash + ".".join(path.split(".")[-2:])


def is_preset(source: str) -> bool:
    """Whether a setting from this source was chosen by the library, and not by the user."""
    return source.startswith(("recipe ", "config ", "implied "))


def with_implied(settings: Layer, implied: Layer) -> Layer:
    """Add settings that follow from others. They replace presets, but nothing of the user's."""
    free = [key for key in implied if key not in settings or is_preset(settings[key].source)]
    return settings | {key: implied[key] for key in free}
