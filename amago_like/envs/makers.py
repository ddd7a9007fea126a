"""Builds `AMAGOEnv`s from what a user gives as an env: an id, a function, or a list of those."""

import functools
import importlib
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from amago_like.envs.ownership import claim, next_mark
from amago_like.envs.third_party import import_provider
from amago_like.envs.wrappers.base import AMAGOEnv, ForwardingWrapper
from amago_like.envs.wrappers.normalizers import check_normalizers
from amago_like.errors import ConfigError
from amago_like.settings import gin_state
from amago_like.settings.checks import suggestion
from amago_like.settings.copies import copy_arguments, copy_setting

EnvMaker = str | Callable[[], Any]


def make_by_id(env_id: str, /, **kwargs: Any) -> gym.Env:
    """Call `gymnasium.make`, with the id's package imported and a short error for a bad id.

    "module:name" may also name a class or function that makes an env, and "envpool:ID" names a task
    of EnvPool.
    """
    module, _, name = env_id.rpartition(":")
    if module == "envpool":
        return importlib.import_module("amago_like.envs.builtin.envpool_envs").make(name, **kwargs)
    try:
        if module.startswith("."):
            raise ImportError("its module must be named in full")
        if module:
            found = getattr(importlib.import_module(module), name, None)
            if callable(found) and name not in gym.registry:
                return _call(found, kwargs)
            if module == "__main__" and name not in gym.registry:
                raise ImportError("it was defined in a script or notebook, which must give it")
        import_provider(name)
        # The passive checker costs a wrapper call per step; the pool checks every step anyway.
        defaults = {"disable_env_checker": True}
        # Gymnasium's own copy of these would hold their tables once for each env.
        registered = copy_setting(gym.registry[name].kwargs) if name in gym.registry else {}
        return gym.make(name, **defaults | registered | kwargs)
    except TypeError as error:
        if unknown := [key for key in kwargs if f"keyword argument '{key}'" in str(error)]:
            raise ConfigError(f"The env '{env_id}' takes no argument '{unknown[0]}'.") from error
        if "must inherit from the gymnasium.Env" in str(error):
            raise ConfigError(
                f"'{env_id}' is no gymnasium.Env, so it cannot go by an id. Give module:Class."
            ) from error
        raise
    except gym.error.DependencyNotInstalled as error:
        raise ConfigError(f"The env '{env_id}' needs another package: {error}") from error
    except (gym.error.Error, ImportError) as error:
        message = f"Cannot make the env '{env_id}': {error}"
        if not module and "." in env_id and "-v" not in env_id:
            message = (
                f"'{env_id}' is no env id. For a module's maker, write {env_id}:env or the like."
            )
        elif not module and isinstance(error, gym.error.NameNotFound | gym.error.NamespaceNotFound):
            message += f" If a package registers it, write PACKAGE:{env_id}."
        raise ConfigError(message) from error


def _call(maker: Callable[..., Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a maker with its gin bindings, which reach it even if it is not decorated."""
    bound = gin_state.current_bindings().get(("", gin_state.gin_name(maker)), {})
    arguments = gin_state.resolve(bound) | dict(kwargs)
    for key in kwargs:
        try:
            inspect.signature(maker).bind_partial(**{key: None})
        except TypeError as error:
            near = suggestion(key, inspect.signature(maker).parameters)
            raise ConfigError(f"{maker.__name__} takes no argument '{key}'.{near}") from error
    return maker(**arguments)


@dataclass(eq=False)
class _WithArguments:
    maker: EnvMaker
    kwargs: Mapping[str, Any]

    def __call__(self) -> Any:
        return _make(self.maker, self.kwargs)[0]


def _make(maker: EnvMaker, kwargs: Mapping[str, Any]) -> tuple[Any, list[tuple[Any, str]]]:
    """Return an env made with copies of its arguments, and those that could not be copied."""
    if isinstance(maker, _WithArguments):
        return _make(maker.maker, {**maker.kwargs, **kwargs})
    if isinstance(maker, functools.partial):
        arguments = maker.args, maker.keywords | dict(kwargs)
        (args, kwargs), uncopyable = copy_arguments(arguments, reseed=True)
        return maker.func(*args, **kwargs), uncopyable
    kwargs, uncopyable = copy_arguments(dict(kwargs), reseed=True)
    if isinstance(maker, str):
        return make_by_id(maker, **kwargs), uncopyable
    if inspect.isclass(maker) or inspect.isfunction(maker):
        return _call(maker, kwargs), uncopyable
    return maker(**kwargs), uncopyable


def with_arguments(
    makers: EnvMaker | Sequence[EnvMaker], kwargs: Mapping[str, Any] | None
) -> EnvMaker | Sequence[EnvMaker]:
    if not kwargs:
        return makers
    if isinstance(makers, list | tuple):
        given = {id(maker): _WithArguments(maker, kwargs) for maker in makers}
        return [given[id(maker)] for maker in makers]
    return _WithArguments(listed(makers, "The env")[0], kwargs)


def unless_bound(kwargs: Mapping[str, Any], makers: object, typed: Iterable[str]) -> dict[str, Any]:
    """Return the arguments that no binding in `typed` overrides. A command's bindings win."""
    name = makers.rpartition(":")[2] if isinstance(makers, str) else getattr(makers, "__name__", "")
    bound = re.findall(rf"\b{re.escape(name)}\.(\w+)", "\n".join(typed)) if name else []
    return {key: value for key, value in kwargs.items() if key not in bound}


class SpacesOnly(gym.Env):
    """Stands in for the env of a run that has only data. It is never stepped."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> Any:
        raise ConfigError("This run has data, but no env to play in. Give --env ID.")


def build_env(maker: EnvMaker) -> ForwardingWrapper:
    """Return a new env, which has copies of its maker's arguments."""
    if _builds_envs_itself(maker):
        return maker()  # type: ignore[operator]
    mark = next_mark()
    made, uncopyable = _make(maker, {})
    env = as_amago_env(made)
    claim(env, uncopyable, mark)
    return env


def make_env(maker: EnvMaker) -> Any:
    """Return a new env as its maker gives it."""
    return _make(maker, {})[0]


def make_for_filming(maker: EnvMaker) -> Any:
    """Return a new env that renders to arrays, if its maker takes a `render_mode`."""
    try:
        return _make(maker, {"render_mode": "rgb_array"})[0]
    except (ConfigError, TypeError):  # if the argument was not the cause, this raises again
        return make_env(maker)


def is_game(env: object) -> bool:
    """Return whether this is a PettingZoo env, whose spaces are looked up by agent."""
    return callable(getattr(type(env), "action_space", None))


class SeveralAgentsError(ConfigError):
    """An env is a game, so it cannot be stepped by itself. A pool opens it with other players."""


def as_amago_env(env: Any) -> ForwardingWrapper:
    """Wrap the env in an `AMAGOEnv`, unless it has one, and check its wrappers."""
    if is_game(env):
        env.close()
        raise SeveralAgentsError("This needs an env of a single agent, and not a PettingZoo game.")
    inner = env
    while isinstance(inner, gym.Wrapper | ForwardingWrapper) and not isinstance(inner, AMAGOEnv):
        inner = inner.env
    if not isinstance(inner, AMAGOEnv):
        inner = env = AMAGOEnv(env)
    try:
        check_normalizers(env, inner.allow_running_normalizers)
    except ConfigError:
        env.close()
        raise
    return env if isinstance(env, ForwardingWrapper) else ForwardingWrapper(env)


def _builds_envs_itself(maker: EnvMaker) -> bool:
    """Return whether it is a wrapper of the library's, such as DAgger's, that builds its envs."""
    cls = maker.func if isinstance(maker, functools.partial) else None
    return (
        inspect.isclass(cls)
        and issubclass(cls, ForwardingWrapper)
        and not issubclass(cls, AMAGOEnv)
    )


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
    by_id = {id(maker): functools.partial(build_env, maker) for maker in makers}
    return [by_id[id(makers[index % len(makers)])] for index in range(count)]
