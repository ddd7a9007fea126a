"""Checks settings against their annotations with pydantic, and says in words what was expected."""

import collections.abc
import dataclasses
import difflib
import functools
import inspect
import math
import os
import types
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, Protocol, Union, get_args, get_origin

import numpy as np
from annotated_types import Interval

from amago_like.errors import ConfigError

Count = Annotated[int, Interval(ge=0), "a whole number, 0 or more"]
Size = Annotated[int, Interval(ge=1), "a whole number, 1 or more"]
CountOrInf = Annotated[float, Interval(ge=0), "a number, 0 or more"]
SizeOrInf = Annotated[float, Interval(ge=1), "a number, 1 or more"]
Positive = Annotated[float, Interval(gt=0, lt=math.inf), "a number above 0"]
NonNegative = Annotated[float, Interval(ge=0, lt=math.inf), "a number, 0 or more"]
Rate = Annotated[float, Interval(gt=0, le=1), "a number above 0, up to 1"]
Share = Annotated[float, Interval(gt=0, lt=1), "a number above 0 and below 1"]
Fraction = Annotated[float, Interval(ge=0, le=1), "a number from 0 to 1"]

_WORDS = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    dict: "a dict",
    type(None): "None",
    os.PathLike: "a path",
    collections.abc.Callable: "a class or function (@Name in gin)",
}


@functools.cache
def _describe(hint: Any) -> str | None:
    """Say what an annotation allows. None means that it is not the annotation of a setting."""
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin in (Union, types.UnionType):
        choices = [_describe(choice) for choice in arguments]
        return None if None in choices else ", or ".join(map(str, choices))
    if origin is Annotated:
        return arguments[-1]
    if origin is Literal:
        return "one of " + ", ".join(map(repr, arguments))
    if origin is type and arguments:
        return f"a subclass of {arguments[0].__name__} (@Name in gin)"
    if origin is collections.abc.Sequence:
        item = _describe(arguments[0])
        return item and f"a list, each item {item}"
    if isinstance(origin, type) and origin.__module__.startswith("amago_like."):
        # The library passes records and protocols itself, and mypy checks those.
        is_record = dataclasses.is_dataclass(origin) or issubclass(origin, tuple)
        if not is_record and Protocol not in origin.__bases__:
            return f"a {origin.__name__} (@Name() in gin)"
    return _WORDS.get(origin)


@functools.cache
def _validator(hint: Any) -> Callable[[object], bool]:
    import pydantic  # here, so that `--help` does not wait for it

    # In its lax mode, pydantic would read `grad_clip = False` as a limit of 0.
    config = pydantic.ConfigDict(strict=True, arbitrary_types_allowed=True)
    return pydantic.TypeAdapter(hint, config=config).validator.isinstance_python


def _plain(value: Any, whole: bool) -> Any:
    """Convert NumPy's numbers and any sequence to Python's. With `whole`, 1e6 becomes an int."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return [_plain(item, whole) for item in value]
    if whole and isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def checked(name: str, value: Any, hint: Any) -> Any:
    """Return `value` as the type that `hint` asks for, or raise a ConfigError that names it."""
    expected = _describe(hint)
    if expected is None:
        return value
    takes_class = any(get_origin(choice) is type for choice in (hint, *get_args(hint)))
    if takes_class and callable(value) and not isinstance(value, type):
        return value  # a partial or a function may stand in for the class
    readings = [_plain(value, whole=False), _plain(value, whole=True)]
    if isinstance(value, int) and value in (0, 1):
        readings.append(bool(value))
    for reading in readings:
        is_nan = isinstance(reading, float) and math.isnan(reading)
        if not is_nan and _validator(hint)(reading):
            return reading
    raise ConfigError(f"{name} is {value!r}, but must be {expected}.")


def check_arguments(owner: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that its arguments are checked against its annotations."""
    signature = inspect.signature(function)
    hints = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    required = [
        name
        for name, parameter in signature.parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for name in required[len(args) :]:
            if name not in kwargs:
                raise ConfigError(f"{owner}.{name} has no default, and must be set.")
        named = zip(hints, args, strict=False)
        known = [checked(f"{owner}.{name}", value, hints[name]) for name, value in named]
        for name, value in kwargs.items():
            kwargs[name] = checked(f"{owner}.{name}", value, hints.get(name))
        return function(*known, *args[len(known) :], **kwargs)

    wrapper.__signature__ = signature  # type: ignore[attr-defined]  # gin reads this
    return wrapper


def nearest(word: str, known: Iterable[str]) -> str | None:
    """Return the known word that `word` is probably a misspelling of."""
    by_lower_case = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return by_lower_case[near[0]] if near else None


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence that names the nearest known word, or "" if none is near."""
    near = nearest(word, known)
    return f" Did you mean '{near}'?" if near else ""
