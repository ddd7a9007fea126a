"""Checks settings against their annotations, so that each range is stated once."""

import collections.abc
import difflib
import functools
import inspect
import math
import numbers
import os
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol, Union, get_args, get_origin

import numpy as np

from amago_like.errors import ConfigError

__all__: list[str] = []


@dataclass(frozen=True)
class Range:
    words: str
    holds: Callable[[float], bool]


Count = Annotated[int, Range("a whole number, 0 or more", lambda x: x >= 0)]
Size = Annotated[int, Range("a whole number, 1 or more", lambda x: x >= 1)]
CountOrInf = Annotated[float, Range("a number, 0 or more", lambda x: x >= 0)]
SizeOrInf = Annotated[float, Range("a number, 1 or more", lambda x: x >= 1)]
Positive = Annotated[float, Range("a number above 0", lambda x: 0 < x < math.inf)]
NonNegative = Annotated[float, Range("a number, 0 or more", lambda x: 0 <= x < math.inf)]
Rate = Annotated[float, Range("a number above 0, up to 1", lambda x: 0 < x <= 1)]
Share = Annotated[float, Range("a number above 0 and below 1", lambda x: 0 < x < 1)]
Fraction = Annotated[float, Range("a number from 0 to 1", lambda x: 0 <= x <= 1)]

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


class _MismatchError(Exception):
    """Its message describes what was expected."""


def _convert(value: Any, hint: Any) -> Any:
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin in (Union, types.UnionType):
        return _convert_to_any_of(value, arguments)
    if origin is Annotated:
        allowed = arguments[1]
        try:
            value = _convert(value, arguments[0])
        except _MismatchError:
            raise _MismatchError(allowed.words) from None
        fits, words = allowed.holds(value), allowed.words
    elif origin is Literal:
        fits, words = value in arguments, "one of " + ", ".join(map(repr, arguments))
    elif origin in (int, float):
        fits = isinstance(value, numbers.Real) and not isinstance(value, bool)
        fits = fits and not math.isnan(value) and (origin is float or float(value).is_integer())
        # Scripts write counts as 1e6, and layer sizes as NumPy integers.
        value, words = (int(value) if fits and origin is int else value), _WORDS[origin]
    elif origin is bool:
        fits, words = isinstance(value, int | np.bool_) and value in (0, 1), _WORDS[bool]
    elif origin is type:
        parent = arguments[0] if arguments else object
        fits = issubclass(value, parent) if isinstance(value, type) else callable(value)
        words = f"a subclass of {parent.__name__} (@Name in gin)"
    elif origin is collections.abc.Sequence:
        if not isinstance(value, list | tuple | range | np.ndarray):
            raise _MismatchError("a list")
        try:
            return [_convert(item, arguments[0]) for item in value]
        except _MismatchError as mismatch:
            raise _MismatchError(f"a list, each item {mismatch}") from None
    elif origin in _WORDS:
        fits, words = isinstance(value, origin), _WORDS[origin]
    elif isinstance(origin, type) and origin.__module__.startswith("amago_like."):
        fits = Protocol in origin.__bases__ or isinstance(value, origin)  # mypy checks those
        words = f"a {origin.__name__} (@Name() in gin)"
    else:
        return value
    if not fits:
        raise _MismatchError(words)
    return value


def _convert_to_any_of(value: Any, hints: tuple[Any, ...]) -> Any:
    expected = []
    for hint in hints:
        try:
            return _convert(value, hint)
        except _MismatchError as mismatch:
            expected.append(str(mismatch))
    raise _MismatchError(", or ".join(expected))


def checked(name: str, value: Any, hint: Any) -> Any:
    """Return `value` as the type that `hint` asks for, or raise a ConfigError that names it."""
    try:
        return _convert(value, hint)
    except _MismatchError as mismatch:
        raise ConfigError(f"{name} is {value!r}, but must be {mismatch}.") from None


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
        if missing := [name for name in required[len(args) :] if name not in kwargs]:
            raise ConfigError(f"{owner}.{missing[0]} has no default, and must be set.")
        named = zip(hints, args, strict=False)
        known = [checked(f"{owner}.{name}", value, hints[name]) for name, value in named]
        for name, value in kwargs.items():
            kwargs[name] = checked(f"{owner}.{name}", value, hints.get(name))
        return function(*known, *args[len(known) :], **kwargs)

    wrapper.__signature__ = signature  # type: ignore[attr-defined]  # gin reads this
    return wrapper


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or nothing."""
    by_lower_case = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[near[0]]}'?" if near else ""
