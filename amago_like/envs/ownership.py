"""Gives each env its own copy of whatever its maker hands to every env that it makes."""

import functools
import inspect
import io
import multiprocessing
import socket
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

from gymnasium.vector import SyncVectorEnv

from amago_like.envs.wrappers.forwarding import ForwardingWrapper, layers_of
from amago_like.errors import ConfigError
from amago_like.settings.copies import (
    ATOMS,
    ById,
    Copier,
    leaves_of,
    parts_of,
    reachable,
    why_uncopyable,
)
from amago_like.settings.tables import is_table

__all__: list[str] = []

WORKER_NAME = "env-worker"
_UNCHANGEABLE = (
    *(tuple, frozenset, functools.partial),
    *(types.FunctionType, types.MethodType, types.BuiltinMethodType),
)
_HOLDERS = (list, dict, set, deque, tuple, types.CellType)
_NO_SIMULATORS = (*_HOLDERS, *_UNCHANGEABLE)
# What cannot be copied is lent to one env at a time: the borrowers, by the id of what they hold.
_borrowers: weakref.WeakValueDictionary[int, ForwardingWrapper] = weakref.WeakValueDictionary()


class AlreadyInUseError(ConfigError):
    """An env needs an object that another open env holds, and that cannot be copied."""


def named_by(function: Any) -> Iterator[Any]:
    """Yield the globals that a function names, and what it may read of modules and classes."""
    names = [name for code in codes_in(function.__code__) for name in code.co_names]
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        yield value
        if inspect.ismodule(value) or inspect.isclass(value):
            yield from (vars(value)[name] for name in names if name in vars(value))


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield the code of a function, and that of the functions that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


def within_reach_of(makers: Sequence[Any], beyond: Sequence[Any] = ()) -> ById:
    """Return the objects that these makers could hand to an env, without creating them.

    Args:
        beyond: Objects that are neither returned nor entered.
    """
    found: ById = {}
    waiting, followed = list(makers), set()
    while waiting:
        new = reachable(waiting, [*found, *map(id, beyond)])
        found |= new
        held = [part for value in new.values() for part in parts_of(value)]
        functions = [_function_of(one) for one in [*waiting, *held] if callable(one)]
        waiting = []
        for function in functions:
            if function is None or function in followed:
                continue
            followed.add(function)
            waiting += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            # The globals of an env's own code, and of a library's, are theirs to share.
            if function.__name__ != "__init__" and not _is_a_librarys(function):
                waiting += named_by(function)
    return found


def _function_of(value: Any) -> types.FunctionType | None:
    """Return the Python code that runs when `value` is called."""
    if inspect.isclass(value):
        value = value.__init__
    elif not inspect.isfunction(value):
        value = type(value).__call__
    function = inspect.unwrap(value)
    return function if inspect.isfunction(function) else None


def _is_a_librarys(function: types.FunctionType) -> bool:
    is_ours = str(function.__module__).startswith("amago_like.")
    return is_ours or "site-packages" in function.__code__.co_filename


class Belongings:
    """Makes one env the sole owner of its state.

    Arguments are copied before the env is built. A closure or a bound method is called as it is,
    since it may count its envs or deal out ports. What the env has kept of it is copied afterwards,
    apart from lists and dicts of plain data: those are how a script shares a curriculum or a log.

    Args:
        sources: The maker, and whatever else may hand objects to the env.
        beyond: Objects that the sources may hold, and that are the env's own all the same.
    """

    def __init__(self, sources: Sequence[Any], beyond: Sequence[Any] = ()) -> None:
        self._sources, self._beyond, self._copier = sources, beyond, Copier()
        self._existing = within_reach_of(sources, beyond)

    def copy_arguments(self, arguments: Any) -> Any:
        """Functions, and what cannot be copied, are left for `take_kept_objects`."""
        left = {
            id(one): one for one in leaves_of(arguments) if callable(one) or why_uncopyable(one)
        }
        self._copier.keep(left.values())
        copies = self._copier.copy(arguments)
        for key in left:
            del self._copier.memo[key]
        return copies

    def take_kept_objects(self, env: ForwardingWrapper, others: Sequence[Any] = ()) -> None:
        """Replace by copies the objects that the env shares with its maker.

        Args:
            others: More objects that every env may be handed, though the maker does not hold them.
        """
        _separate_members(env)
        # An object that the maker has given away, as by popping it from a list, is not shared.
        remaining = within_reach_of(self._sources, self._beyond)
        given = {key: value for key, value in self._existing.items() if key in remaining}
        plain = _plain_data_in(given)
        self._copier.keep(plain.values())
        given = {key: value for key, value in given.items() if key not in plain}
        given |= reachable(others, map(id, layers_of(env)))
        if all(type(value) is tuple for value in given.values()):
            return
        own = reachable([env], given)
        if ready_made := [layer for layer in layers_of(env) if id(layer) in given]:
            problem = "An env maker returned the same object twice. It must build a new one."
            _lend(ready_made[-1], env, own, problem)
            self._copier.keep(ready_made)
        shared = {id(x): x for holder in own.values() for x in parts_of(holder) if id(x) in given}
        stale = _holding_for_good(own, shared)
        self._copier.keep(value for key, value in own.items() if key not in stale)
        self._lend_uncopyable(
            [x for key, x in shared.items() if key not in self._copier.memo], env, own
        )
        places = [
            (value, assign)
            for holder in own.values()
            for value, assign in _places_in(holder)
            if id(value) in shared or id(value) in stale
        ]
        copies = self._copier.copy([value for value, _ in places])
        for (_, assign), copy in zip(places, copies, strict=True):
            assign(copy)

    def _lend_uncopyable(self, values: list[Any], env: ForwardingWrapper, own: ById) -> None:
        if why_uncopyable(values, own.values()) is None:
            return
        for value in values:
            if (cause := why_uncopyable(value, own.values())) is not None:
                problem = (
                    f"Several envs would share one {type(value).__name__}, which cannot be copied "
                    f"({cause}). Create it inside the env, or inside the function that makes the "
                    "env. If there can be only one, set Experiment.parallel_actors = 1 and "
                    "Experiment.env_mode = 'sync'."
                )
                _lend(value, env, own, problem)
                self._copier.keep([value])


def _plain_data_in(objects: ById) -> ById:
    """Return the containers and variables that hold no object of a class, and belong to none."""
    instances = [one for one in objects.values() if not isinstance(one, _NO_SIMULATORS)]
    parts_of_instances = reachable(instances)
    return {
        key: one
        for key, one in objects.items()
        if isinstance(one, _HOLDERS)
        and key not in parts_of_instances
        and all(isinstance(x, _HOLDERS) or is_table(x) for x in reachable([one]).values())
        and not (isinstance(one, types.CellType) and any(map(is_table, parts_of(one))))
    }


def _separate_members(env: ForwardingWrapper) -> None:
    """The members of a vector env have makers of their own, which may share objects too."""
    vector = env.unwrapped
    if not isinstance(vector, SyncVectorEnv):
        return
    if len({id(member.unwrapped) for member in vector.envs}) < len(vector.envs):
        raise ConfigError("A vector env holds the same object twice. Build a new env for each row.")
    layers = [layer for member in vector.envs for layer in layers_of(member)]
    borrowers = [ForwardingWrapper(member) for member in vector.envs]
    for maker, borrower in zip(vector.env_fns, borrowers, strict=False):
        Belongings([maker], layers).take_kept_objects(borrower)


def _lend(value: Any, env: ForwardingWrapper, own: ById, problem: str) -> None:
    borrower = _borrowers.get(id(value))
    if borrower is not None and borrower.is_open and id(borrower) not in own:
        raise AlreadyInUseError(problem)
    # A forked worker has memory of its own, but its sockets and pipes are those of every other.
    if multiprocessing.current_process().name.startswith(WORKER_NAME):
        handles = socket.socket | Connection | io.IOBase
        if any(isinstance(part, handles) for part in reachable([value]).values()):
            raise AlreadyInUseError(problem)
    _borrowers[id(value)], env.is_open = env, True


def _holding_for_good(own: ById, shared: ById) -> set[int]:
    """Return the ids of the env's objects that hold a shared one, and can only be made anew."""
    fixed = [one for one in own.values() if isinstance(one, _UNCHANGEABLE) or is_table(one)]
    stale: set[int] = set()
    while found := {
        id(one)
        for one in fixed
        if id(one) not in stale and any(id(x) in shared or id(x) in stale for x in parts_of(one))
    }:
        stale |= found
    return stale


def _places_in(holder: Any) -> Iterator[tuple[Any, Callable[[Any], None]]]:
    """Yield each object in `holder` that can be replaced, with the function that replaces it."""
    if isinstance(holder, _UNCHANGEABLE) or not (parts := parts_of(holder)):
        return
    if isinstance(holder, types.CellType):
        yield parts[0], functools.partial(setattr, holder, "cell_contents")
    if isinstance(holder, set):
        yield from ((item, functools.partial(_swap, holder, item)) for item in holder)
    for container in (holder, getattr(holder, "__dict__", None)):
        if isinstance(container, dict | list | deque):
            for key, item in (
                container.items() if isinstance(container, dict) else enumerate(container)
            ):
                if type(item) not in ATOMS:
                    yield item, functools.partial(container.__setitem__, key)
    for cls in type(holder).__mro__:
        for slot in vars(cls).values() if "__slots__" in vars(cls) else ():
            if inspect.ismemberdescriptor(slot) and hasattr(holder, slot.__name__):
                yield slot.__get__(holder), functools.partial(slot.__set__, holder)


def _swap(items: set[Any], old: Any, new: Any) -> None:
    items.discard(old)
    items.add(new)
