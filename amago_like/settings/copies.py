"""Deep copies of the objects that users give as settings, such as a simulator for an env."""

import copy
import enum
import gc
import io
import logging
import os
import queue
import random
import threading
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from amago_like.settings.tables import copy_tables, is_instance, is_table

ById = dict[int, Any]
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_CONTAINERS = frozenset({dict, list, tuple})
# Objects of these types and modules cannot be changed, or exist in order to be shared.
_SHARED_TYPES = (
    *(type, types.ModuleType, types.MappingProxyType, enum.Enum, os.PathLike, random.SystemRandom),
    *(np.dtype, np.ufunc, np.number, weakref.ref, *weakref.ProxyTypes),
    *(logging.Logger, logging.Handler, type(threading.Lock()), type(threading.RLock())),
)
_SHARED_MODULES = (
    *("multiprocessing.managers", "multiprocessing.queues", "multiprocessing.sharedctypes"),
    *("multiprocessing.synchronize", "numpy.lib._npyio", "numpy.lib.npyio", "pyarrow.lib"),
    *("tempfile", "tqdm.std"),
)
# As settings these carry messages. Inside a simulator they are its own, like its queue of events.
_CHANNELS = (
    *(queue.Queue, queue.SimpleQueue, threading.local),
    *(threading.Event, threading.Condition, threading.Semaphore, threading.Barrier),
)
# What these hold leads to whole modules.
_NOT_ENTERED = (types.FunctionType, types.BuiltinMethodType, types.GeneratorType, types.FrameType)


def _module_of(kind: type) -> str:
    return str(getattr(kind, "__module__", ""))  # the classes of some C libraries have none


def _is_shared(value: Any) -> bool:
    """Return whether a copy of its holder should keep this very object."""
    kind = type(value)
    if kind in _CONTAINERS:
        return False
    if kind is object or issubclass(kind, _SHARED_TYPES):
        return True
    if issubclass(kind, io.IOBase):  # a log may be shared, but a reader has a position
        return value.closed or not value.readable() or str(getattr(value, "mode", "r"))[0] in "wax"
    if _module_of(kind).startswith("h5py.") and hasattr(kind, "file"):
        return not value or value.file.mode == "r"
    return any(_module_of(cls) in _SHARED_MODULES for cls in kind.__mro__)


def leaves_of(value: Any) -> Iterator[Any]:
    """Yield whatever is in nested dicts, lists and tuples, apart from numbers and text."""
    level = [value]
    while level:
        yield from (one for one in level if type(one) not in _CONTAINERS | _ATOMS)
        level = gc.get_referents(*[one for one in level if type(one) in _CONTAINERS])


def parts_of(roots: Iterable[Any]) -> ById:
    """Return, by id, the roots and all that they hold. Functions and tables are not entered."""
    found: ById = {}
    level = list(roots)
    while level:
        new = {id(one): one for one in level if type(one) not in _ATOMS and id(one) not in found}
        found |= new
        level = []
        for one in new.values():
            if type(one) in _CONTAINERS:
                level += gc.get_referents(one)
            elif not (isinstance(one, _NOT_ENTERED) or _is_shared(one) or is_table(one)):
                level += one.ravel().tolist() if type(one) is np.ndarray else gc.get_referents(one)
    return found


def _require_copyable(kind: type) -> None:
    """Refuse the classes whose objects `copy.deepcopy` would copy wrongly, without an error."""
    if any(cls.__name__ == "EzPickle" for cls in kind.__mro__):  # of either gym
        raise TypeError(f"a copy of a {kind.__name__} loses what was set on it")
    has_finalizer = isinstance(getattr(kind, "__del__", None), types.FunctionType)
    says_how_to_copy = hasattr(kind, "__deepcopy__") or hasattr(kind, "__setstate__")
    if issubclass(kind, threading.Thread) or (has_finalizer and not says_how_to_copy):
        raise TypeError(f"a {kind.__name__} stands for something outside Python's objects")


def _copy_together(objects: list[Any], reseed: bool) -> ById:
    """Return a memo for `copy.deepcopy` that has a copy of each of the objects."""
    parts = parts_of(objects)
    others = [one for one in parts.values() if type(one) not in _CONTAINERS]
    memo = {id(one): one for one in others if _is_shared(one)}
    for kind in {type(one) for one in others if id(one) not in memo}:
        _require_copyable(kind)
    memo |= copy_tables(filter(is_table, others))
    if reseed:
        memo |= {id(one): _with_new_stream(one) for one in others if _is_generator(one)}
    # `deepcopy` keeps functions, which would go on using the originals of what is copied.
    unfilled = []
    for function in (one for one in others if isinstance(one, types.FunctionType)):
        cells = list(function.__closure__ or ())
        for index, cell in enumerate(cells):
            for content in gc.get_referents(cell):  # an empty cell has none
                if id(content) in parts and not _is_shared(content):
                    cells[index] = types.CellType()
                    unfilled.append((cells[index], content))
                    memo[id(function)] = _with_cells(function, cells)
    for method in (one for one in others if isinstance(one, types.BuiltinMethodType)):
        if id(method.__self__) in parts:
            memo[id(method)] = getattr(copy.deepcopy(method.__self__, memo), method.__name__)
    for cell, content in unfilled:
        cell.cell_contents = copy.deepcopy(content, memo)
    copy.deepcopy(objects, memo)
    return memo


def _with_cells(function: types.FunctionType, cells: list[Any]) -> types.FunctionType:
    code, name, defaults = function.__code__, function.__name__, function.__defaults__
    made = types.FunctionType(code, function.__globals__, name, defaults, tuple(cells))
    made.__kwdefaults__ = function.__kwdefaults__
    vars(made).update(vars(function))
    return made


def _is_generator(value: object) -> bool:
    kinds = (np.random.Generator, np.random.RandomState, random.Random)
    is_generator = isinstance(value, kinds) or is_instance(value, "torch", "Generator")
    return is_generator and not _is_shared(value)


def _with_new_stream(generator: Any) -> Any:
    """The seed comes from NumPy's global generator, which the run's seed has set."""
    seed = int(np.random.randint(2**31))
    if isinstance(generator, np.random.Generator):
        return np.random.Generator(type(generator.bit_generator)(seed))
    if is_instance(generator, "torch", "Generator"):
        return type(generator)(generator.device).manual_seed(seed)
    made = copy.deepcopy(generator)
    made.seed(seed)
    return made


def _why_uncopyable(value: Any) -> str | None:
    try:
        _copy_together([value], reseed=False)
    except Exception as error:  # noqa: BLE001  (each library refuses with an error of its own)
        return f"{type(error).__name__}: {error}"
    return None


def copy_arguments(value: Any, reseed: bool) -> tuple[Any, list[tuple[Any, str]]]:
    """Deep-copy nested arguments. Large tables share their memory until they are written to.

    Args:
        reseed: Give each random generator a stream of its own.

    Returns:
        The copy, and the objects that it keeps because they cannot be copied, each with the cause.
    """
    # gin evaluates its references when they are copied, which must happen only once.
    leaves = [one for one in leaves_of(value) if _module_of(type(one)) != "gin.config"]
    objects = [one for one in leaves if not isinstance(one, _CHANNELS)]
    if not leaves:
        return copy.deepcopy(value), []
    uncopyable = []
    try:
        memo = _copy_together(objects, reseed)
    except Exception:  # noqa: BLE001  (the causes are found one by one)
        causes = [(one, _why_uncopyable(one)) for one in objects]
        uncopyable = [(one, cause) for one, cause in causes if cause]
        memo = _copy_together([one for one, cause in causes if not cause], reseed)
    kept = {id(one): one for one in leaves}
    return copy.deepcopy(value, kept | memo), uncopyable


def copy_setting(value: Any) -> Any:
    """Copy a bound value, as gin does at each call. What cannot be copied is handed on as it is."""
    return copy_arguments(value, reseed=False)[0]
