"""Finds out, before the spaces are fixed, whether an env gives action masks in its `info`."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any
from weakref import ProxyTypes

import numpy as np
from gymnasium.vector import AsyncVectorEnv

from amago_like.envs.wrappers.forwarding import envs_within
from amago_like.settings.bytecode import codes_in, function_in, named_by
from amago_like.settings.copies import module_of, walk
from amago_like.spaces import ACTION_MASK, action_codec

__all__: list[str] = []

_MOST_STEPS, _MOST_CALLS_DEEP = 32, 4
_searches: ContextVar[dict[str, bool]] = ContextVar("mask_searches")


@contextmanager
def reusing_searches(results: dict[str, bool]) -> Iterator[None]:
    """Record each search in `results`, and skip it for an env of a kind that is already there."""
    token = _searches.set(results)
    try:
        yield
    finally:
        _searches.reset(token)


def has_mask_in_info(env: Any, rows: int | None) -> bool:
    results, kind = _searches.get({}), str([type(inner) for inner in envs_within(env)])
    if kind not in results:
        results[kind] = _search(env, rows)
    return results[kind]


def _search(env: Any, rows: int | None) -> bool:
    """Only playing the env can tell. That may be slow, or use up the first day of its data.

    So an env is played only if its code or attributes have the key's name in them, or if they are
    out of sight in other processes. `AMAGOEnv` refuses a mask that is missed here.
    """
    if _may_give_masks(env):
        infos = _infos_of_random_play(env, rows, _MOST_STEPS)
    elif any(isinstance(inner, AsyncVectorEnv) for inner in envs_within(env)):
        infos = _infos_of_random_play(env, rows, 1)
    else:
        return False
    return any(isinstance(info, Mapping) and info.get(ACTION_MASK) is not None for info in infos)


def _infos_of_random_play(env: Any, rows: int | None, steps: int) -> Iterator[Any]:
    """An env of the old API has no `info` at a reset, and others give a mask only at times."""
    yield env.reset(seed=0)[1]
    codec, rng = action_codec(env.action_space), np.random.default_rng(0)
    idle = np.zeros((rows or 1, codec.width), codec.dtype)
    for _ in range(steps):
        actions = codec.perturb(idle, np.ones(len(idle)), rng)
        action = codec.to_env_list(actions)[0] if rows is None else codec.to_env(actions)
        _, _, terminated, truncated, info = env.step(action)
        yield info
        if rows is None and (terminated or truncated):
            yield env.reset()[1]


def _may_give_masks(env: Any) -> bool:
    objects = walk([env]).values()
    instances = [one for one in objects if not isinstance(one, (type, ModuleType, *ProxyTypes))]
    if any(_holds_the_key(one) or _holds_the_key(getattr(one, "__dict__", 0)) for one in instances):
        return True
    return names_the_key([*set(map(type, instances)), *filter(inspect.isfunction, objects)])


def _holds_the_key(value: Any) -> bool:
    if isinstance(value, dict):
        return ACTION_MASK in value or _holds_the_key(list(value.values()))
    if isinstance(value, tuple | list | frozenset):
        return ACTION_MASK in filter(str.__instancecheck__, value)
    return isinstance(value, str) and value == ACTION_MASK


def names_the_key(code: list[Any]) -> bool:
    """Whether classes or functions have the key in their code, or in the code that this calls."""
    seen: set[int] = set()
    for _ in range(_MOST_CALLS_DEEP + 1):
        new = {id(one): one for one in code if id(one) not in seen}
        seen.update(new)
        named = [value for one in new.values() for value in _named_in(one)]
        if any(map(_holds_the_key, named)):
            return True
        code = [*filter(inspect.isclass, named), *filter(None, map(function_in, named))]
    return False


def _named_in(code: Any) -> list[Any]:
    """Return a class's attributes, or the names, constants and outer variables of a function."""
    if inspect.isclass(code):
        return [one for cls in code.__mro__ if not _is_ours(cls) for one in vars(cls).values()]
    if (function := function_in(code)) is None or _is_ours(function):
        return []
    named = [function.__defaults__, *named_by(function)]
    for own in codes_in(function.__code__):
        named += [own.co_names, *own.co_consts]
    return named


def _is_ours(code: Any) -> bool:
    """The library's wrappers name the key, but only pass masks on."""
    return module_of(code).startswith("amago_like.") and ".builtin." not in module_of(code)
