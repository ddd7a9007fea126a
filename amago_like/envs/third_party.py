"""Finds the installed package that registers a Gymnasium id."""

import importlib
import importlib.metadata
import re
from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym

from amago_like.errors import import_extra

__all__: list[str] = []

# Packages that register their ids on import, by how those ids start.
_PROVIDERS = {"popgym-": "popgym", "MiniGrid-": "minigrid", "BabyAI-": "minigrid", "ALE/": "ale_py"}


def is_known_id(env_id: str) -> bool:
    """Whether an id is registered already, or belongs to one of this package's extras."""
    return env_id in gym.registry or env_id.startswith(tuple(_PROVIDERS))


def import_provider(env_id: str) -> None:
    """Gymnasium 1.0 dropped its plugins, so an id is unknown until its package is imported."""
    if env_id in gym.registry:
        return
    for prefix, package in _PROVIDERS.items():
        if env_id.startswith(prefix):
            import_extra(package, "envs")
            return
    for module in _modules_that_mention(env_id):
        importlib.import_module(module)
        if env_id in gym.registry:
            return


def _modules_that_mention(env_id: str) -> Iterator[str]:
    """Their source is searched, so that a misspelt id imports nothing."""
    namespace, slash, _ = env_id.partition("/")
    stem = re.escape(namespace + slash if slash else re.sub(r"v\d+$", "", env_id))
    quoted = re.compile(f"[\"']{stem}".encode())
    for package in importlib.metadata.distributions():
        if not any(one.lower().startswith("gymnasium") for one in package.requires or ()):
            continue
        for file in sorted(package.files or (), key=lambda file: len(file.parts)):
            path, parts = Path(file.locate()), file.parts
            if file.suffix == ".py" and path.is_file() and not {"test", "tests", ".."} & {*parts}:
                source = path.read_bytes()
                if quoted.search(source) and re.search(rb"\bregister\(", source):
                    yield ".".join(file.with_suffix("").parts).removesuffix(".__init__")
