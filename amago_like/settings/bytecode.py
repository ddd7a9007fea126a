"""Reads, without running it, which objects a function's code refers to."""

import dis
import functools
import gc
import inspect
import types
from collections.abc import Iterator
from typing import Any

__all__: list[str] = []


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield the code of a function, and that of the functions that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


@functools.lru_cache(maxsize=1 << 14)
def _dotted_names_in(code: types.CodeType) -> list[tuple[str, list[str]]]:
    """Return each name such as `a.b.c`, with the operation that loads its first part."""
    found, names = [], []
    for step in (step for own in codes_in(code) for step in dis.get_instructions(own)):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            names.append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            names = [step.argval]
            if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
                found.append((step.opname, names))
    return found


def paths_in(function: Any) -> Iterator[list[Any]]:
    """Yield `[a, a.b, a.b.c]` for each outer variable that a function reads as `a.b.c`."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    enclosing = {name: value for name, cell in cells for value in gc.get_referents(cell)}
    for operation, (first, *attributes) in _dotted_names_in(function.__code__):
        path = [(function.__globals__ if operation == "LOAD_GLOBAL" else enclosing).get(first)]
        for name in attributes:
            path.append(inspect.getattr_static(path[-1], name, None))
        yield path


def named_by(function: Any) -> list[Any]:
    """Return the outer variables that a function reads, and the attributes it reads of them."""
    return [value for path in paths_in(function) for value in path]


def function_in(value: Any) -> types.FunctionType | None:
    """Return the Python function that `value` is, or that it wraps as a property or method."""
    if isinstance(value, property):
        value = value.fget
    elif isinstance(value, staticmethod | classmethod | types.MethodType):
        value = value.__func__
    if inspect.isfunction(value):
        value = inspect.unwrap(value)
    return value if inspect.isfunction(value) else None
