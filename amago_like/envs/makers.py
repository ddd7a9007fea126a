"""From whatever a user gives as an env (an id, a function, a list) to `AMAGOEnv`s."""

import functools
import importlib
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from amago_like.envs.ownership import Belongings
from amago_like.envs.third_party import import_provider
from amago_like.envs.wrappers.base import AMAGOEnv, ForwardingWrapper
from amago_like.envs.wrappers.mask_search import reusing_searches
from amago_like.envs.wrappers.normalizers import check_normalizers
from amago_like.errors import ConfigError
from amago_like.settings import gin_state
from amago_like.settings.checks import suggestion
from amago_like.settings.copies import copy_setting

__all__: list[str] = []

EnvMaker = str | Callable[[], Any]


def make_by_id(env_id: str, /, **kwargs: Any) -> gym.Env:
    """`gymnasium.make`, with the provider imported and a short error for a bad id.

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
        raise ConfigError(f"Cannot make the env '{env_id}': {error}") from error


def _call(maker: Callable[..., Any], kwargs: Mapping[str, Any]) -> Any:
    """gin's bindings reach it even if it is not decorated, as `declare_env` promises."""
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
        return _make(self.maker, self.kwargs, Belongings([_named_in(self), self]))


def _make(maker: EnvMaker, kwargs: Mapping[str, Any], belongings: Belongings) -> Any:
    if isinstance(maker, _WithArguments):
        return _make(maker.maker, maker.kwargs, belongings)
    if isinstance(maker, functools.partial):
        args, keywords = belongings.copy_arguments((maker.args, maker.keywords | dict(kwargs)))
        return maker.func(*args, **keywords)
    kwargs = belongings.copy_arguments(dict(kwargs))
    if isinstance(maker, str):
        return make_by_id(maker, **kwargs)
    is_named = inspect.isclass(maker) or inspect.isfunction(maker)
    return _call(maker, kwargs) if is_named else maker(**kwargs)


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
    """Those that no binding among `typed` overrides, since a command's bindings come last."""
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
    """Return a new env that shares no state with any other."""
    if _builds_envs_itself(maker):
        return maker()  # type: ignore[operator]
    belongings = Belongings([_named_in(maker), maker])
    env = as_amago_env(_make(maker, {}, belongings))
    belongings.take_kept_objects(env, gin_state.shared_objects())
    return env


def as_amago_env(env: Any) -> ForwardingWrapper:
    """Wrap the env in an `AMAGOEnv`, unless it has one, and check its wrappers."""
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
    """Whether it is a wrapper of the library's, such as DAgger's, that calls `build_env`."""
    cls = maker.func if isinstance(maker, functools.partial) else None
    return (
        inspect.isclass(cls)
        and issubclass(cls, ForwardingWrapper)
        and not issubclass(cls, AMAGOEnv)
    )


def _named_in(maker: object) -> object:
    """Return the class or function that an id stands for, and its registered arguments."""
    if isinstance(maker, _WithArguments):
        return _named_in(maker.maker)
    if isinstance(maker, functools.partial) and maker.func is gym.make and maker.args:
        return _named_in(maker.args[0])
    if not isinstance(maker, str):
        return None
    module, _, name = maker.rpartition(":")
    found = None
    if module and module != "envpool" and not module.startswith("."):
        with suppress(ImportError, gym.error.Error):  # making the env will say what is wrong
            found = getattr(importlib.import_module(module), name, None)
    if found is None and (spec := gym.registry.get(name)) and spec.entry_point != maker:
        return [spec.entry_point, _named_in(spec.entry_point), spec.kwargs]
    return found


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
    builders = {id(maker): functools.partial(_build_alike, maker, {}) for maker in makers}
    return [builders[id(maker)] for maker in [*makers] * (count // len(makers))]


def _build_alike(maker: EnvMaker, mask_searches: dict[str, bool]) -> ForwardingWrapper:
    """Build one of a maker's many envs. Only the first is searched for masks."""
    with reusing_searches(mask_searches):
        return build_env(maker)
