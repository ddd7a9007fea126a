"""Deep copies of the objects that users give as settings, such as a simulator for an env."""

import copy
import enum
import gc
import inspect
import io
import logging
import os
import random
import threading
import types
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from amago_like.settings.tables import copy_tables, is_instance, is_table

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
)
_GLOBAL_GENERATORS = (random.random.__self__, np.random.normal.__self__)  # type: ignore[attr-defined]
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def is_closure(value: object) -> bool:
    return (
        inspect.isfunction(value) and "<locals>" in value.__qualname__ and bool(value.__closure__)
    )


def _is_shared(value: Any) -> bool:
    """Whether a copy of its holder keeps this very object, since it has no state of an env's."""
    kind = type(value)
    if kind in _CONTAINERS:
        return False
    if kind is object or issubclass(kind, _SHARED_TYPES) or kind.__module__ in _SHARED_MODULES:
        return True
    if kind is types.FunctionType:
        return not is_closure(value)
    if kind is types.BuiltinMethodType:
        return value.__self__ is None or _is_shared(value.__self__)
    if issubclass(kind, io.IOBase):
        return value.closed or not value.readable()  # a log, which nothing is read back from
    if str(kind.__module__).startswith("h5py.") and hasattr(kind, "file"):
        return not value or value.file.mode == "r"
    return kind is random.SystemRandom or any(value is one for one in _GLOBAL_GENERATORS)


def _is_gins(value: object) -> bool:
    """Whether it is a reference, which gin evaluates when it is copied."""
    return type(value).__module__ == "gin.config"


def parts_of(value: Any) -> list[Any]:
    """Return the objects that `value` holds directly, apart from numbers and text."""
    if type(value) in _CONTAINERS and ATOMS.issuperset(map(type, gc.get_referents(value))):
        return []  # quickly, for a long list of prices
    if _is_shared(value) or _is_gins(value):
        return []
    if is_table(value):
        is_view = isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray)
        return [value.base] if is_view and value.flags.writeable else []
    if inspect.isfunction(value):
        return list(value.__closure__ or ())
    if isinstance(value, types.GeneratorType | types.FrameType | types.TracebackType):
        return []  # these lead to whole modules
    parts = value.ravel().tolist() if type(value) is np.ndarray else gc.get_referents(value)
    return [part for part in parts if type(part) not in ATOMS]


def _walk(roots: Iterable[Any], beyond: Iterable[int] = ()) -> Iterator[Any]:
    seen, waiting = set(beyond), [root for root in roots if type(root) not in ATOMS]
    while waiting:
        value = waiting.pop()
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            waiting += parts_of(value)


def reachable(roots: Iterable[Any], beyond: Iterable[int] = ()) -> ById:
    """Return, by id, all that the roots hold at any depth and that a copy would not share.

    Args:
        beyond: The ids of objects that are neither returned nor entered.
    """
    return {id(value): value for value in _walk(roots, beyond) if not _is_shared(value)}


def leaves_of(value: Any) -> Iterator[Any]:
    """Yield whatever is in nested dicts, lists and tuples, apart from numbers and text."""
    if type(value) in _CONTAINERS:
        for item in parts_of(value):
            yield from leaves_of(item)
    elif type(value) not in ATOMS:
        yield value


class Copier:
    """`copy.deepcopy`, with what that does not do for a simulator.

    Tables share their memory until they are written to. Closures and bound methods refer to the
    copies. Random generators get streams of their own, or all envs would draw the same episodes.
    An object is copied once, however many calls meet it.

    Attributes:
        memo: The copies so far, by the ids of their originals. An object that is entered as its
            own copy is kept.
    """

    def __init__(self) -> None:
        self.memo: ById = {}
        self._originals: list[Any] = []  # kept alive, so that their ids stay theirs

    def keep(self, values: Iterable[Any]) -> None:
        for value in values:
            self.memo.setdefault(id(value), value)

    def copy(self, value: Any) -> Any:
        parts = list(_walk([value], self.memo))
        self._originals += parts
        self.keep(filter(_is_shared, parts))
        parts = [part for part in parts if id(part) not in self.memo]
        self.memo |= copy_tables(filter(is_table, parts))
        cells = [part for part in parts if type(part) is types.CellType]
        self.memo |= {id(cell): types.CellType() for cell in cells}
        for part in parts:
            if type(part) in (dict, list):
                if not parts_of(part):
                    self.memo[id(part)] = part.copy()  # many times as fast as a deep copy
            elif inspect.isfunction(part):
                self.memo[id(part)] = self._with_copied_cells(part)
            elif isinstance(part, _GENERATORS) or is_instance(part, "torch", "Generator"):
                self.memo[id(part)] = _with_new_stream(part)
        for part in parts:
            if type(part) is types.BuiltinMethodType:
                self.memo[id(part)] = getattr(
                    copy.deepcopy(part.__self__, self.memo), part.__name__
                )
        result = copy.deepcopy(value, self.memo)
        for cell in cells:
            for content in gc.get_referents(cell):  # an empty cell has none
                self.memo[id(cell)].cell_contents = copy.deepcopy(content, self.memo)
        return result

    def _with_copied_cells(self, function: Any) -> types.FunctionType:
        cells = tuple(self.memo[id(cell)] for cell in function.__closure__)
        made = types.FunctionType(
            function.__code__, function.__globals__, function.__name__, function.__defaults__, cells
        )
        made.__kwdefaults__ = function.__kwdefaults__
        vars(made).update(vars(function))
        return made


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


def why_uncopyable(value: Any, beyond: Iterable[Any] = ()) -> str | None:
    """Return what keeps `value` from having a copy that is independent of it, if anything does.

    Args:
        beyond: Objects that it may hold, and that its copy would keep.
    """
    memo = {id(one): one for one in beyond}
    parts = list(_walk([value], memo))
    if _CONTAINERS.issuperset(map(type, parts)):
        return None
    copies_itself = reachable(filter(_says_how_to_copy, parts), memo)
    for part in parts:
        kind = type(part)
        if _is_shared(part) or is_table(part) or _is_gins(part) or kind is types.CellType:
            memo[id(part)] = part
        elif id(part) in copies_itself:
            continue
        elif _is_built_anew(part):
            return f"a copy of a {kind.__name__} is built anew, and loses what was set on it"
        elif isinstance(part, threading.Thread) or inspect.isfunction(getattr(kind, "__del__", 0)):
            return f"a {kind.__name__} stands for something outside Python's objects"
    try:
        copy.deepcopy([value, *(one.cell_contents for one in parts if _is_filled_cell(one))], memo)
    except Exception as error:  # noqa: BLE001  (each library refuses with an error of its own)
        return f"{type(error).__name__}: {error}"
    return None


def _is_built_anew(value: object) -> bool:
    return any(cls.__name__ == "EzPickle" for cls in type(value).__mro__)  # of either gym


def _says_how_to_copy(value: object) -> bool:
    methods = (getattr(type(value), name, None) for name in ("__deepcopy__", "__setstate__"))
    return any(map(inspect.isfunction, methods)) and not _is_built_anew(value)


def _is_filled_cell(value: object) -> bool:
    with suppress(ValueError):
        return isinstance(value, types.CellType) and value.cell_contents is not None
    return False


def copy_setting(value: Any) -> Any:
    """`copy.deepcopy`, as gin applies it to the bound arguments of every call.

    Tables share their memory until they are written to. An object that cannot be copied is handed
    on as it is, and so is one that a closure would go on referring to.
    """
    objects = [one for one in leaves_of(value) if not (_is_gins(one) or _is_shared(one))]
    if not objects:
        return copy.deepcopy(value)
    closures = {id(one): one for one in _walk(objects) if is_closure(one)}
    captured = reachable(closures.values()).keys()
    memo = {}
    for one in objects:
        if captured & reachable([one], closures).keys() or why_uncopyable(one):
            memo[id(one)] = one
    parts = list(_walk(leaves_of(value), memo))
    memo |= {id(part): part for part in parts if _is_shared(part)}
    return copy.deepcopy(value, memo | copy_tables(filter(is_table, parts)))
