"""Gives each env its own copy of whatever its maker hands to every env that it makes."""

import functools
import inspect
import io
import multiprocessing
import socket
import sysconfig
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from multiprocessing.connection import Connection
from typing import Any

from gymnasium.vector import SyncVectorEnv

from amago_like.envs.wrappers.forwarding import ForwardingWrapper, layers_of
from amago_like.errors import ConfigError
from amago_like.settings.bytecode import function_in, named_by, paths_in
from amago_like.settings.copies import (
    CHANNELS,
    ById,
    Copier,
    is_shared,
    leaves_of,
    module_of,
    parts_of,
    reachable,
    replace_parts,
    walk,
)
from amago_like.settings.tables import is_instance, is_table

__all__: list[str] = []

WORKER_NAME = "env-worker"
_IMMUTABLE = (
    *(tuple, frozenset, functools.partial),
    *(types.FunctionType, types.MethodType, types.BuiltinMethodType),
)
_CONTAINERS = (list, dict, set, deque, tuple, types.CellType)
_FRAMEWORKS = {"amago_like", "builtins", "gymnasium"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# The env that uses an object that cannot be copied, by the id of that object.
_sole_users: weakref.WeakValueDictionary[int, ForwardingWrapper] = weakref.WeakValueDictionary()
# The envs, and the copies made for them, that a maker may still refer to.
_earlier_envs: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class AlreadyInUseError(ConfigError):
    """An env needs an object that another env uses, and that cannot be copied."""


def _by_id(values: Iterable[Any]) -> ById:
    return {id(value): value for value in values}


def within_reach_of(makers: Sequence[Any], stop_at: Iterable[int] = ()) -> ById:
    """Return the objects that these makers hold or name, and so could hand to an env.

    Args:
        stop_at: The ids of objects that are neither returned nor entered.
    """
    found: ById = {}
    waiting = list(makers)
    while new := walk(waiting, [*found, *stop_at]):
        found |= new
        waiting = []
        for function in filter(None, map(_function_of, filter(callable, new.values()))):
            waiting += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            if not _is_in_a_library(function):
                waiting += named_by(function)
    return found


def _function_of(value: Any) -> types.FunctionType | None:
    """Return the Python code that runs when a function, or an object like one, is called."""
    return function_in(value) or function_in(type(value).__call__)


def _package_of(code: Any) -> str:
    return module_of(code).partition(".")[0]


def _is_in_a_library(function: types.FunctionType) -> bool:
    file = function.__code__.co_filename
    is_ours = _package_of(function) == "amago_like"
    return is_ours or "site-packages" in file or file.startswith(_STANDARD_LIBRARY)


def _constants_of(objects: Collection[Any], makers: Iterable[Any]) -> list[Any]:
    """Return the objects that these classes, or those of these objects, may compare by identity.

    They are class attributes, globals that methods use whole, as in `self.mode is HARD`, and the
    keys and members of both. What the functions among `makers` name does not count.
    """
    seen = {id(function_in(one)) for one in makers if callable(one)}
    waiting: list[Any] = [*set(map(type, objects)), *filter(inspect.isclass, objects)]
    # Of the installed packages, only those that define an env are searched.
    packages = {_package_of(kind) for kind in waiting if hasattr(kind, "step")} - _FRAMEWORKS
    constants: list[Any] = []
    while waiting:
        value = waiting.pop()
        value = function_in(value) or value
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, type):
            if _package_of(value) not in _FRAMEWORKS:
                waiting += [*value.__bases__, *vars(value).values()]
        elif inspect.isfunction(value):
            if _package_of(value) in packages or not _is_in_a_library(value):
                waiting += [path[-1] for path in paths_in(value)]
        elif isinstance(value, dict | list | tuple | set | frozenset):
            constants.extend(value)
        else:
            constants.append(value)
    return [one for one in constants if not (isinstance(one, _CONTAINERS) or is_table(one))]


def _is_network(value: object) -> bool:
    return is_instance(value, "torch.nn", "Module")


class Belongings:
    """Makes one env the sole owner of its state.

    Arguments are copied before the env is built. A closure or a bound method is called as it is,
    since it may count its envs or deal out ports. What the env has kept of it is copied afterwards,
    apart from what scripts share on purpose: plain lists and dicts, queues and networks.

    Args:
        sources: The maker, and whatever else may hand objects to the env.
        members: The layers of all members of a vector env, if the env is one of them.
    """

    def __init__(self, sources: Sequence[Any], members: Sequence[Any] = ()) -> None:
        self._sources, self._copier = sources, Copier()
        self._earlier, self._members = dict(_earlier_envs), _by_id(members)
        self._existing = within_reach_of(sources, self._earlier | self._members)

    def copy_arguments(self, arguments: Any) -> Any:
        """Copy them, but leave functions and what cannot be copied to `take_kept_objects`."""
        leaves = list(leaves_of(arguments))
        existing = self._existing.values()
        self._copier.keep(_constants_of(existing, makers=existing) if leaves else ())
        self._copier.keep(one for one in leaves if isinstance(one, CHANNELS))
        uncopied = [one for one in leaves if id(one) not in self._copier.memo]
        left = _by_id(one for one in uncopied if callable(one) and not _is_network(one))
        self._copier.keep(left.values())
        left |= _by_id(one for one, _ in self._copier.copy_all([arguments], may_keep=leaves))
        copies = self._copier.copy_of(arguments)
        for key in left:
            del self._copier.memo[key]
        return copies

    def take_kept_objects(self, env: ForwardingWrapper, others: Sequence[Any] = ()) -> None:
        """Replace by copies the objects that the env shares with its maker.

        Args:
            others: More objects that every env may be handed, though the maker does not hold them.
        """
        _separate_members(env)
        layers = _by_id(layers_of(env))
        other_envs = self._earlier | {k: one for k, one in self._members.items() if k not in layers}
        # An object that the maker has given away, as by popping it from a list, is not shared.
        remaining = within_reach_of(self._sources, other_envs | self._members)
        given = {key: value for key, value in self._existing.items() if key in remaining}
        self._copier.keep(_shared_on_purpose(given))
        others = [one for one in others if not isinstance(one, CHANNELS)]
        from_gin = reachable(others, layers | other_envs)
        copies = self._replace_by_copies(env, given | from_gin | other_envs, other_envs)
        if from_gin or remaining.keys() - given.keys():
            # The maker may now refer to this env, so the next env's copies must not follow it here.
            for one in (*layers.values(), *copies.values()):
                if id(one) not in given and id(one) not in from_gin and type(one).__weakrefoffset__:
                    _earlier_envs[id(one)] = one

    def _replace_by_copies(self, env: ForwardingWrapper, given: ById, other_envs: ById) -> ById:
        """Replace the objects of `given` that the env holds. Return the copies, by the old ids."""
        copier = self._copier
        own = walk([env], given)
        if ready_made := [layer for layer in layers_of(env) if id(layer) in given]:
            problem = "An env maker returned the same object twice. It must build a new one."
            _reserve(ready_made[-1], env, own, problem)
            copier.keep(ready_made)
        shared = _by_id(x for x in parts_of(*own.values()) if id(x) in given)
        copier.keep(filter(is_shared, shared.values()))
        if any(copier.memo.get(key) is not one for key, one in shared.items()):
            held = own | walk(shared.values(), copier.memo)
            copier.keep(_constants_of(held.values(), makers=given.values()))
        shared = {key: one for key, one in shared.items() if copier.memo.get(key) is not one}
        if not shared:
            return {}
        # An immutable object of the env's, such as a tuple, is rebuilt if it holds a shared one.
        immutable = [one for one in own.values() if isinstance(one, _IMMUTABLE) or is_table(one)]
        rebuilt = _holders_of(shared, immutable)
        copier.keep(value for key, value in own.items() if key not in rebuilt)
        for value in shared.values() if other_envs else ():
            if other_envs.keys() & walk([value], copier.memo).keys():
                raise AlreadyInUseError(
                    f"Several envs register themselves with one {type(value).__name__}, so a copy "
                    "of it would call the other envs. Create it inside the function that makes the "
                    "env, or give it in env_kwargs, which are copied before an env is built."
                )
        replaced = shared | rebuilt
        for value, cause in copier.copy_all(list(replaced.values()), list(shared.values())):
            problem = (
                f"Several envs would share one {type(value).__name__}, which cannot be copied "
                f"({cause}). Create it inside the env, or inside the function that makes the "
                "env. If there can be only one, set Experiment.parallel_actors = 1 and "
                "Experiment.env_mode = 'sync'."
            )
            _reserve(value, env, own, problem)
        copies = {key: copier.copy_of(value) for key, value in replaced.items()}
        for holder in own.values():
            if not isinstance(holder, _IMMUTABLE) and copies.keys() & map(id, parts_of(holder)):
                replace_parts(holder, lambda part: copies.get(id(part), part))
        return copies


def _shared_on_purpose(given: ById) -> list[Any]:
    """Return the networks, and the queues and plain data that are no part of a simulator."""
    objects = [one for one in given.values() if not isinstance(one, _CONTAINERS)]
    networks = walk(filter(_is_network, objects))
    channels = walk(one for one in objects if isinstance(one, CHANNELS))
    stateless = networks | channels | _by_id(filter(is_table, objects))
    stateful = _by_id(one for one in objects if id(one) not in stateless and not is_shared(one))
    simulators = [one for one in stateful.values() if not isinstance(one, _IMMUTABLE)]
    in_simulators = walk(simulators, networks)
    loose = {key: one for key, one in given.items() if key not in in_simulators}
    containers = [one for one in loose.values() if isinstance(one, _CONTAINERS)]
    holding_state = _holders_of(stateful, containers)
    plain = [one for one in containers if id(one) not in holding_state and not _names_a_table(one)]
    return [*networks.values(), *(channels[key] for key in channels.keys() & loose.keys()), *plain]


def _names_a_table(value: Any) -> bool:
    return isinstance(value, types.CellType) and any(map(is_table, parts_of(value)))


def _holders_of(ids: Iterable[int], candidates: list[Any]) -> ById:
    """Return the candidates that hold one of these objects, directly or through one another."""
    found: ById = {}
    waiting, holders = list(ids), defaultdict(list)
    for candidate in candidates if waiting else ():
        for part in parts_of(candidate):
            holders[id(part)].append(candidate)
    while waiting:
        new = _by_id(holders.pop(waiting.pop(), ()))
        found |= new
        waiting += new
    return found


def _separate_members(env: ForwardingWrapper) -> None:
    """The members of a vector env have makers of their own, which may share objects too."""
    vector = env.unwrapped
    if not isinstance(vector, SyncVectorEnv):
        return
    if len({id(member.unwrapped) for member in vector.envs}) < len(vector.envs):
        raise ConfigError("A vector env holds the same object twice. Build a new env for each row.")
    layers = [layer for member in vector.envs for layer in layers_of(member)]
    members = [ForwardingWrapper(member) for member in vector.envs]
    for maker, member in zip(vector.env_fns, members, strict=False):
        Belongings([maker], layers).take_kept_objects(member)


def _reserve(value: Any, env: ForwardingWrapper, own: ById, problem: str) -> None:
    """Make `env` the only user of `value` until it closes, or raise `problem` if another one is."""
    user = _sole_users.get(id(value))
    if user is not None and user.is_open and id(user) not in own:
        raise AlreadyInUseError(problem)
    # A forked worker has memory of its own, but its sockets and pipes are those of every other.
    if multiprocessing.current_process().name.startswith(WORKER_NAME):
        handles = socket.socket | Connection | io.IOBase
        if any(isinstance(part, handles) for part in reachable([value]).values()):
            raise AlreadyInUseError(problem)
    _sole_users[id(value)], env.is_open = env, True
