"""Keeps the many copies of an env from stepping one simulator.

An env's arguments are copied for it. Objects that reach it in another way, as through a closure,
are shared as Python shares them, and it is an error if stepping the envs changes one.
"""

import io
import itertools
import multiprocessing
import socket
import sys
import weakref
from collections import Counter
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv

from amago_like.envs.wrappers.forwarding import ForwardingWrapper, layers_of
from amago_like.errors import ConfigError
from amago_like.settings.copies import parts_of

WORKER_NAME = "env-worker"
_ENVS_COMPARED, _ATTRIBUTES_DEEP, _LARGEST_WATCHED_BYTES = 64, 3, 1 << 16
_ENTRIES_WATCHED = 64  # of a list or a dict, since it may be a long table
# Queues, loggers and progress bars exist in order to be shared. `types` has `SimpleNamespace`.
_UNWATCHED_PACKAGES = (sys.stdlib_module_names - {"types"}) | {"amago_like", "tqdm", "wandb"}
# The env that has each object which only one env may use, by the id of that object.
_users: weakref.WeakValueDictionary[int, ForwardingWrapper] = weakref.WeakValueDictionary()
_marks = itertools.count()


class AlreadyInUseError(ConfigError):
    """An env needs an object that another env uses, and that cannot be copied."""


def within_reach_of(makers: Iterable[Any]) -> dict[int, Any]:
    """Return, by id, the arguments of these makers and all that those hold."""
    return parts_of(makers)


def next_mark() -> int:
    """Return a mark that tells the envs which exist now from those that are built later."""
    return next(_marks)


def claim(env: ForwardingWrapper, uncopyable: list[tuple[Any, str]], mark: int) -> None:
    """Make `env` the only user of its innermost env and of these arguments, until it is closed.

    Args:
        mark: Taken before the env's maker ran. An env that the maker built is no rival of `env`.
    """
    members = _members_of(env)
    is_repeated = len({id(layers[-1]) for layers in members}) < len(members)
    if is_repeated or _is_in_use(env.unwrapped, mark):
        raise AlreadyInUseError(
            "An env maker returned the same object twice. It must build a new one."
        )
    for value, cause in uncopyable:
        if _is_in_use(value, mark) or _is_shared_between_workers(value):
            raise AlreadyInUseError(
                f"Several envs would share one {type(value).__name__}, which cannot be copied "
                f"({cause}). Create it inside the env, or inside the function that makes the "
                "env. If there can be only one, set Experiment.parallel_actors = 1 and "
                "Experiment.env_mode = 'sync'."
            )
    env.is_open, env.claimed_at = True, mark
    for value in [env.unwrapped, *(value for value, _ in uncopyable)]:
        _users[id(value)] = env


def _is_in_use(value: Any, mark: int) -> bool:
    user = _users.get(id(value))
    return user is not None and user.is_open and user.claimed_at < mark


def _is_shared_between_workers(value: Any) -> bool:
    """A forked worker has memory of its own, but its sockets and files are every other's too."""
    is_worker = multiprocessing.current_process().name.startswith(WORKER_NAME)
    parts = parts_of([value]).values() if is_worker else []
    return any(isinstance(part, socket.socket | Connection | io.IOBase) for part in parts)


def _members_of(env: ForwardingWrapper) -> list[list[Any]]:
    """Return the layers of the env, or of each member if it is a vector env in this process."""
    members = env.unwrapped.envs if isinstance(env.unwrapped, SyncVectorEnv) else [env]
    return [list(layers_of(member)) for member in members]


def _attributes_of(value: Any) -> dict[Any, Any]:
    """Return an object's attributes, or the first entries of a dict, a list or a tuple."""
    if isinstance(value, dict | list | tuple):
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        return dict(itertools.islice(entries, _ENTRIES_WATCHED))
    package = str(getattr(type(value), "__module__", "")).partition(".")[0]
    has_attributes = type(value).__dictoffset__ != 0 and not isinstance(value, type)
    return vars(value) if has_attributes and package not in _UNWATCHED_PACKAGES else {}


def _attributes_within(roots: list[Any]) -> Iterable[Any]:
    """Return the attributes of these objects, and the attributes of those, a few levels deep."""
    found: dict[int, Any] = {}
    for _ in range(_ATTRIBUTES_DEEP):
        level = {id(one): one for root in roots for one in _attributes_of(root).values()}
        roots = [one for key, one in level.items() if key not in found]
        found |= level
    return found.values()


def objects_shared_by_envs() -> list[Any]:
    """Return the objects and arrays that several of this process's open envs hold."""
    envs = {id(env.unwrapped): env for env in _users.values() if env.is_open}
    members = [layers for env in envs.values() for layers in _members_of(env)]
    objects, holders = {}, Counter[int]()
    for layers in members[-_ENVS_COMPARED:]:
        for one in _attributes_within(layers):
            if isinstance(one, np.ndarray) or _attributes_of(one):
                objects[id(one)] = one
                holders[id(one)] += 1
    return [objects[key] for key, count in holders.items() if count > 1]


def _state_of(value: Any) -> dict[Any, object]:
    """Return the numbers and small arrays that an object holds, or that it is."""
    state: dict[Any, object] = {}
    for name, part in [("", value), *_attributes_of(value).items()]:
        if isinstance(part, int | float | np.number) and not isinstance(part, bool):
            state[name] = repr(part)  # so that NaN equals itself
        elif isinstance(part, np.ndarray) and part.nbytes <= _LARGEST_WATCHED_BYTES:
            state[name] = part.tobytes()
    return state


def states_of(shared: list[Any]) -> list[dict[Any, object]]:
    return [_state_of(one) for one in shared]


def refuse_changes(shared: list[Any], states: list[dict[Any, object]]) -> None:
    """Raise an error if a number in these objects differs from their states before a step."""
    for value, before in zip(shared, states, strict=True):
        if any(before.get(name, now) != now for name, now in _state_of(value).items()):
            raise ConfigError(
                f"Several copies of the env hold one {type(value).__name__}, and stepping them "
                "changes it. Create it inside the function that makes the env, or give it in "
                "env_kwargs, which are copied for each env. To share it on purpose, make it an "
                "attribute of the env's class. If there can be only one, set "
                "Experiment.parallel_actors = 1 and Experiment.val_in_train_envs = True."
            )
