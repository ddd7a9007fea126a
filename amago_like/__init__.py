"""A trainer for reinforcement learning agents that need memory.

Its modules, and torch with them, are imported at their first use: an attribute of this package, a
name that gin looks up, or a short name in a registry.
"""

import importlib.util
from typing import TYPE_CHECKING

from amago_like import registry, settings
from amago_like.registry import *  # noqa: F403
from amago_like.system.version import __version__

if TYPE_CHECKING:
    from amago_like import (
        agent,
        cli_utils,
        cluster,
        engine,
        envs,
        hindsight,
        loading,
        methods,
        nets,
        utils,
    )
    from amago_like.agent import Agent
    from amago_like.envs.exploration import ExplorationWrapper
    from amago_like.experiment import Experiment
    from amago_like.nets import TrajEncoder, TstepEncoder
    from amago_like.policy import Policy, export_policy, load_policy
    from amago_like.runs import Run, evaluate, record, train
    from amago_like.settings.config_files import load_config

__all__ = [
    "Agent",
    "Experiment",
    "ExplorationWrapper",
    "Policy",
    "Run",
    "TrajEncoder",
    "TstepEncoder",
    "__version__",
    "agent",
    "cli_utils",
    "cluster",
    "engine",
    "envs",
    "evaluate",
    "export_policy",
    "hindsight",
    "load_config",
    "load_policy",
    "loading",
    "methods",
    "nets",
    "record",
    "train",
    "utils",
]
__all__ += registry.__all__
__all__.sort()

settings.gin_state.adapt_gin()

if not TYPE_CHECKING:  # or type checkers would accept any misspelt name

    def __getattr__(name: str) -> object:
        # `from amago_like import x` comes here too, maybe from a module that is half imported.
        is_public = name.isidentifier() and not name.startswith("_")
        if is_public and importlib.util.find_spec(f".{name}", __name__):
            return importlib.import_module(f".{name}", __name__)
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = next(module for module in registry.load_library() if name in module.__all__)
        return globals().setdefault(name, getattr(home, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
