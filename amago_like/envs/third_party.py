"""Imports the package that registers a Gymnasium id, for the suites that the extras install."""

import gymnasium as gym

from amago_like.errors import import_extra

# Packages that register their ids on import, by how those ids start.
_PROVIDERS = {"popgym-": "popgym", "MiniGrid-": "minigrid", "BabyAI-": "minigrid", "ALE/": "ale_py"}


def is_known_id(env_id: str) -> bool:
    """Return whether an id is registered already, or belongs to one of this package's extras."""
    return env_id in gym.registry or env_id.startswith(tuple(_PROVIDERS))


def import_provider(env_id: str) -> None:
    """Import the suite of an id. Any other package's ids are written as "module:id"."""
    for prefix, package in _PROVIDERS.items():
        if env_id.startswith(prefix) and env_id not in gym.registry:
            import_extra(package, "envs")
