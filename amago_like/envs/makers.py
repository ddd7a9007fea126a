"""From whatever a user gives as an env (an id, a function, a list) to `AMAGOEnv`s."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym

from amago_like.envs.wrappers.base import AMAGOEnv, ForwardingWrapper
from amago_like.errors import ConfigError, import_extra

__all__: list[str] = []

EnvMaker = str | Callable[[], Any]

# Packages that register their ids on import, by how those ids start.
_PROVIDERS = {"popgym-": "popgym", "MiniGrid-": "minigrid", "BabyAI-": "minigrid", "ALE/": "ale_py"}


def make_by_id(env_id: str, **kwargs: Any) -> gym.Env:
    """`gymnasium.make`, with the provider imported and a short error for a bad id.

    "module:name" may also name a class or function that makes an env.
    """
    module, _, name = env_id.rpartition(":")
    try:
        if module.startswith("."):
            raise ImportError("its module must be named in full")
        if module:
            found = getattr(importlib.import_module(module), name, None)
            if callable(found) and name not in gym.registry:
                return found(**kwargs)
        for prefix, package in _PROVIDERS.items():
            if name.startswith(prefix) and name not in gym.registry:
                import_extra(package, "envs")
        # The passive checker costs a wrapper call per step; the pool checks every step anyway.
        return gym.make(name, disable_env_checker=True, **kwargs)
    except gym.error.DependencyNotInstalled as error:
        raise ConfigError(f"The env '{env_id}' needs another package: {error}") from error
    except (gym.error.Error, ImportError) as error:
        raise ConfigError(f"Cannot make the env '{env_id}': {error}") from error


class SpacesOnly(gym.Env):
    """Stands in for the env of a run that has only data. It is never stepped."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> Any:
        raise ConfigError("This run has data, but no env to play in. Give --env ID.")


def build_env(maker: EnvMaker) -> ForwardingWrapper:
    env = make_by_id(maker) if isinstance(maker, str) else maker()
    inner = env
    while isinstance(inner, gym.Wrapper | ForwardingWrapper) and not isinstance(inner, AMAGOEnv):
        inner = inner.env
    if not isinstance(inner, AMAGOEnv):
        return AMAGOEnv(env)
    return env if isinstance(env, ForwardingWrapper) else ForwardingWrapper(env)


def listed(makers: EnvMaker | Sequence[EnvMaker], setting: str) -> Sequence[EnvMaker]:
    if isinstance(makers, str) or callable(makers):
        return [makers]
    if not (isinstance(makers, Sequence) and makers):
        raise ConfigError(f"{setting} must be an env id or a function that makes an env.")
    return makers


def one_maker_each(
    makers: EnvMaker | Sequence[EnvMaker], count: int, setting: str
) -> list[Callable[[], ForwardingWrapper]]:
    makers = listed(makers, setting)
    if count % len(makers):
        raise ConfigError(
            f"{setting} lists {len(makers)} makers for {count} envs. Make parallel_actors a "
            "multiple of that, or give a single maker in already_vectorized mode."
        )
    return [functools.partial(build_env, maker) for maker in [*makers] * (count // len(makers))]
