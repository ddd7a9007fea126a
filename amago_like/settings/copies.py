"""Deep copies of the objects that users give as settings, such as a simulator for an env."""

import copy
import ctypes
import enum
import gc
import inspect
import io
import logging
import operator
import os
import queue
import random
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from amago_like.settings.bytecode import function_in, named_by
from amago_like.settings.tables import (
    cache_by_class,
    copy_tables,
    is_instance,
    is_table,
    may_be_table,
)

__all__: list[str] = []

ById = dict[int, Any]
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_CONTAINERS = frozenset({dict, list, tuple})
_SHARED_TYPES = (
    *(type, types.ModuleType, types.CodeType, types.MappingProxyType, enum.Enum, os.PathLike),
    *(np.dtype, np.ufunc, np.number, weakref.ref, *weakref.ProxyTypes),
    *(logging.Logger, logging.Handler),
    *(type(threading.Lock()), type(threading.RLock())),
)
# Their objects cannot be changed, or exist in order to be shared.
_SHARED_MODULES = (
    *("multiprocessing.managers", "multiprocessing.queues", "multiprocessing.sharedctypes"),
    *("multiprocessing.synchronize", "numpy.lib._npyio", "numpy.lib.npyio", "pyarrow.lib"),
    *("tempfile", "tqdm.std"),
)
# These carry messages, unless they are parts of a simulator, as its queue of events is.
CHANNELS = (
    *(queue.Queue, queue.SimpleQueue, threading.local),
    *(threading.Event, threading.Condition, threading.Semaphore, threading.Barrier),
)
_COPY_HOOKS = ("__deepcopy__", "__setstate__", "__reduce__", "__reduce_ex__")
_GLOBAL_GENERATORS = (random.random.__self__, np.random.normal.__self__)  # type: ignore[attr-defined]
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def module_of(code: object) -> str:
    """Return the name of the module that defines it, which some classes of C libraries lack."""
    return str(getattr(code, "__module__", ""))


def is_closure(value: object) -> bool:
    return (
        inspect.isfunction(value) and "<locals>" in value.__qualname__ and bool(value.__closure__)
    )


@cache_by_class
def _sharing_rule(kind: type) -> bool | Callable[[Any], bool]:
    """Return whether a class's objects are shared, or the function that tells for each one."""
    is_listed = any(module_of(cls) in _SHARED_MODULES for cls in kind.__mro__)
    if is_listed or kind in (object, random.SystemRandom) or issubclass(kind, _SHARED_TYPES):
        return True
    if kind is types.FunctionType:
        return lambda function: not is_closure(function)
    if kind is types.BuiltinMethodType:
        return lambda method: method.__self__ is None or is_shared(method.__self__)
    if issubclass(kind, io.IOBase):
        return _is_log
    if module_of(kind).startswith("h5py.") and hasattr(kind, "file"):
        return lambda node: not node or node.file.mode == "r"
    if issubclass(kind, _GENERATORS):
        return lambda generator: generator in _GLOBAL_GENERATORS
    return False


def _is_log(file: Any) -> bool:
    return file.closed or not file.readable() or str(getattr(file, "mode", "r"))[0] in "wax"


def is_shared(value: Any) -> bool:
    """Whether a copy of its holder keeps this very object, since it has no state of an env's."""
    rule = type(value) not in _CONTAINERS and _sharing_rule(type(value))
    return rule if isinstance(rule, bool) else rule(value)


def _is_gins(value: object) -> bool:
    """Whether it is a reference, which gin evaluates when it is copied."""
    return module_of(type(value)) == "gin.config"


@cache_by_class
def _holds_its_referents(kind: type) -> bool:
    """Whether the garbage collector's view of a class's objects is all there is to know."""
    leads_to_modules = issubclass(kind, types.GeneratorType | types.FrameType | types.TracebackType)
    is_special = leads_to_modules or may_be_table(kind) or module_of(kind) == "gin.config"
    return not is_special and _sharing_rule(kind) is False


def _special_parts_of(value: Any) -> list[Any]:
    kind = type(value)
    if is_shared(value) or not (may_be_table(kind) or _sharing_rule(kind)):
        return []
    if is_table(value):
        is_view = isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray)
        return [value.base] if is_view and value.flags.writeable else []
    if inspect.isfunction(value):
        return list(value.__closure__ or ())
    return value.ravel().tolist() if kind is np.ndarray else gc.get_referents(value)


def parts_of(*values: Any) -> list[Any]:
    """Return the objects that these values hold directly, apart from numbers and text."""
    special = {kind for kind in set(map(type, values)) if not _holds_its_referents(kind)}
    parts = gc.get_referents(*[one for one in values if type(one) not in special])
    for value in (one for one in values if type(one) in special) if special else ():
        parts += _special_parts_of(value)
    return [part for part in parts if type(part) not in ATOMS]


def walk(roots: Iterable[Any], stop_at: Iterable[int] = ()) -> ById:
    """Return, by id, the roots and all that they hold at any depth, apart from numbers and text.

    Args:
        stop_at: The ids of objects that are neither returned nor entered.
    """
    found: ById = {}
    stops, level = set(stop_at), [root for root in roots if type(root) not in ATOMS]
    while new := {key: x for x in level if (key := id(x)) not in found and key not in stops}:
        found |= new
        level = parts_of(*new.values())
    return found


def reachable(roots: Iterable[Any], stop_at: Iterable[int] = ()) -> ById:
    """Return those objects of `walk` that a copy would not share."""
    return {key: value for key, value in walk(roots, stop_at).items() if not is_shared(value)}


def leaves_of(value: Any) -> Iterator[Any]:
    """Yield whatever is in nested dicts, lists and tuples, apart from numbers and text."""
    level = [] if type(value) in ATOMS else [value]
    while level:
        yield from (one for one in level if type(one) not in _CONTAINERS)
        level = parts_of(*[one for one in level if type(one) in _CONTAINERS])


def replace_parts(holder: Any, replacement_of: Callable[[Any], Any]) -> None:
    """Replace, in place, a mutable object's keys, items and attributes."""
    if isinstance(holder, types.CellType):
        for content in gc.get_referents(holder):  # an empty cell has none
            holder.cell_contents = replacement_of(content)
    for container in (holder, getattr(holder, "__dict__", None)):
        if isinstance(container, dict):
            if ATOMS.issuperset(map(type, gc.get_referents(container))):
                continue
            keys = list(map(replacement_of, container))
            values = list(map(replacement_of, container.values()))
            if any(map(operator.is_not, keys, container)):
                container.clear()
            for key, value in zip(keys, values, strict=True):
                if key not in container or container[key] is not value:
                    container[key] = value
        elif isinstance(container, list | deque | set):
            items = list(map(replacement_of, container))
            if any(map(operator.is_not, items, container)):
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(items)
    for cls in type(holder).__mro__:
        for slot in vars(cls).values() if "__slots__" in vars(cls) else ():
            if inspect.ismemberdescriptor(slot) and hasattr(holder, slot.__name__):
                slot.__set__(holder, replacement_of(slot.__get__(holder)))


class Copier:
    """`copy.deepcopy`, with what that does not do for a simulator.

    Tables share their memory until they are written to. Closures and bound methods refer to the
    copies. An object is copied once, however many calls meet it.

    Args:
        reseeds: Give random generators streams of their own, so that envs draw different episodes.

    Attributes:
        memo: The copies so far, by the ids of their originals. An object that is entered as its
            own copy is kept.
    """

    def __init__(self, reseeds: bool = True) -> None:
        self.memo: ById = {}
        self._reseeds = reseeds
        self._originals: list[Any] = []  # kept alive, so that their ids stay theirs

    def keep(self, values: Iterable[Any]) -> None:
        for value in values:
            self.memo.setdefault(id(value), value)

    def copy_all(self, values: list[Any], may_keep: list[Any]) -> list[tuple[Any, str]]:
        """Put a copy of each value in `memo`.

        Args:
            may_keep: Those of the values, or of their parts, to keep if they cannot be copied.

        Returns:
            The objects that were kept for that reason, each with the cause.
        """
        if self._try_copy(values) is None:
            return []
        uncopyable = [(one, why) for one in may_keep if (why := self._try_copy([one], undo=True))]
        self.keep(one for one, _ in uncopyable)
        self._copy(values)
        return uncopyable

    def _try_copy(self, values: list[Any], undo: bool = False) -> str | None:
        """Return what went wrong, if anything did. A failure leaves `memo` as it was."""
        known, cause = len(self.memo), None
        try:
            self._copy(values)
        except Exception as error:  # noqa: BLE001  (each library refuses with an error of its own)
            cause = f"{type(error).__name__}: {error}"
        while (undo or cause) and len(self.memo) > known:
            self.memo.popitem()
        return cause

    def _copy(self, values: list[Any]) -> None:
        parts = list(walk(values, self.memo).values())
        self._originals += parts
        objects = [part for part in parts if type(part) not in _CONTAINERS]
        self.keep(filter(is_shared, objects))
        self.memo |= copy_tables(filter(is_table, objects))
        for part in parts:
            if type(part) in (dict, list) and ATOMS.issuperset(map(type, gc.get_referents(part))):
                self.memo[id(part)] = part.copy()  # many times as fast as a deep copy
        parts = [part for part in objects if id(part) not in self.memo]
        kinds = set(map(type, parts))
        custom = set(filter(_says_how_to_copy, kinds))
        in_custom = reachable((part for part in parts if type(part) in custom), self.memo)
        parts_by_default = [part for part in parts if id(part) not in in_custom]
        for kind in set(map(type, parts_by_default)):
            _refuse_if_uncopyable(kind)
        # These start as shallow copies and are filled in last, so a long chain needs no recursion.
        ordinary = set(filter(_is_ordinary, kinds))
        shallow = {id(one): copy.copy(one) for one in parts_by_default if type(one) in ordinary}
        for part in parts:
            if type(part) is types.CellType:
                shallow[id(part)] = types.CellType(*gc.get_referents(part))
        self.memo |= shallow
        for part in parts:
            if inspect.isfunction(part):
                self.memo[id(part)] = self._with_copied_cells(part)
            elif self._reseeds and _is_generator(part):
                self.memo[id(part)] = _with_new_stream(part)
        for part in parts:
            if type(part) is types.BuiltinMethodType:
                self.memo[id(part)] = getattr(self.copy_of(part.__self__), part.__name__)
        for value in values:
            self.copy_of(value)
        for unfilled in shallow.values():
            replace_parts(unfilled, self.copy_of)

    def copy_of(self, value: Any) -> Any:
        """Return a deep copy of `value` that uses the copies made so far."""
        return value if type(value) in ATOMS else copy.deepcopy(value, self.memo)

    def _with_copied_cells(self, function: Any) -> types.FunctionType:
        cells = tuple(self.memo[id(cell)] for cell in function.__closure__)
        made = types.FunctionType(
            function.__code__, function.__globals__, function.__name__, function.__defaults__, cells
        )
        made.__kwdefaults__ = function.__kwdefaults__
        vars(made).update(vars(function))
        return made


def _is_generator(value: object) -> bool:
    return isinstance(value, _GENERATORS) or is_instance(value, "torch", "Generator")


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


def _refuse_if_uncopyable(kind: type) -> None:
    """Refuse the classes whose objects `copy.deepcopy` would copy wrongly, without an error."""
    if _is_built_anew(kind):
        raise TypeError(f"a copy of a {kind.__name__} loses what was set on it")
    if issubclass(kind, threading.Thread) or _frees_a_handle(kind):
        raise TypeError(f"a {kind.__name__} stands for something outside Python's objects")


def _frees_a_handle(kind: type) -> bool:
    """Whether its `__del__` calls a library, as one does that disconnects from a physics server."""
    if (finalizer := function_in(getattr(kind, "__del__", None))) is None:
        return False
    methods = [function_in(getattr(kind, name, None)) for name in finalizer.__code__.co_names]
    named = [one for method in filter(None, [finalizer, *methods]) for one in named_by(method)]
    libraries = types.ModuleType | types.BuiltinFunctionType | ctypes.CDLL
    return any(isinstance(one, libraries) and one is not logging for one in named)


def _is_built_anew(kind: type) -> bool:
    return any(cls.__name__ == "EzPickle" for cls in kind.__mro__)  # of either gym


def _says_how_to_copy(kind: type) -> bool:
    methods = (getattr(kind, name, None) for name in _COPY_HOOKS)
    return any(map(inspect.isfunction, methods)) and not _is_built_anew(kind)


def _is_ordinary(kind: Any) -> bool:
    """Whether a class's objects are no more than their attributes and items."""
    special = (*_COPY_HOOKS, "__copy__", "__getstate__", "__del__")
    return (
        kind.__new__ in (object.__new__, dict.__new__)
        and kind.__hash__ in (object.__hash__, None)
        and all(getattr(kind, name, None) is getattr(object, name, None) for name in special)
    )


def copy_setting(value: Any) -> Any:
    """`copy.deepcopy`, as gin applies it to the bound arguments of every call.

    Tables share their memory until they are written to. An object that cannot be copied is handed
    on as it is, and so is one that a closure would go on referring to.
    """
    objects = [one for one in leaves_of(value) if not (_is_gins(one) or is_shared(one))]
    if not objects:
        return copy.deepcopy(value)
    closures = {key: one for key, one in walk(objects).items() if is_closure(one)}
    captured = reachable(closures.values()).keys()
    copier = Copier(reseeds=False)
    copier.keep(closures.values())
    copier.keep(one for one in objects if isinstance(one, CHANNELS))
    copier.keep(one for one in objects if captured and captured & reachable([one], closures).keys())
    copier.copy_all(objects, may_keep=objects)
    copier.keep(filter(is_shared, leaves_of(value)))
    return copier.copy_of(value)
