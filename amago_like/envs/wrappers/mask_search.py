"""Finds out, before the spaces are fixed, whether an env gives action masks in its `info`."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv

from amago_like.envs.ownership import codes_in, named_by
from amago_like.envs.wrappers.forwarding import envs_within
from amago_like.settings.copies import parts_of, reachable
from amago_like.spaces import ACTION_MASK, action_codec

__all__: list[str] = []

_MOST_STEPS, _MOST_CALLS_DEEP = 32, 4


def has_mask_in_info(env: Any, rows: int | None) -> bool:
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
    objects = reachable([env]).values()
    code: set[Any] = {type(one) for one in objects}
    for one in objects:
        code.update(filter(inspect.isfunction, parts_of(one)))
        if _holds_the_key(one) or _holds_the_key(getattr(one, "__dict__", None)):
            return True
    return any(_names_the_key(one, _MOST_CALLS_DEEP) for one in code)


def _holds_the_key(value: Any) -> bool:
    if isinstance(value, dict):
        return ACTION_MASK in value or _holds_the_key(list(value.values()))
    if isinstance(value, tuple | list | frozenset):
        return ACTION_MASK in filter(str.__instancecheck__, value)
    return isinstance(value, str) and value == ACTION_MASK


@functools.lru_cache(maxsize=1 << 15)
def _names_the_key(code: Any, depth: int) -> bool:
    """Whether a class or a function has the key in its code, or in the code that this calls."""
    if inspect.isclass(code):
        bases = (cls for cls in code.__mro__ if not _is_ours(cls))
        named = [getattr(one, "fget", one) for cls in bases for one in vars(cls).values()]
    elif not inspect.isfunction(code := inspect.unwrap(code)) or _is_ours(code):
        return False
    else:
        named = [code.__defaults__, *named_by(code)]
        for own in codes_in(code.__code__):
            named += [own.co_names, *own.co_consts]
    if any(map(_holds_the_key, named)):
        return True
    named = [one.__func__ if isinstance(one, staticmethod | classmethod) else one for one in named]
    further: list[Any] = [one for one in named if inspect.isfunction(one) or inspect.isclass(one)]
    return depth > 0 and any(_names_the_key(one, depth - 1) for one in further)


def _is_ours(code: Any) -> bool:
    """The library's wrappers name the key, but only pass masks on."""
    return str(code.__module__).startswith("amago_like.") and ".builtin." not in code.__module__
