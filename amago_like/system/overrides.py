"""Finds which of the library's methods a user has replaced, since a fast path would skip them."""

import functools

# Every subclass may have these without behaving differently.
_HARMLESS = {"__init__", "__dict__", "__weakref__", "__repr__", "extra_repr", "describe"}


def overrides(subject: object, parent: type, *names: str) -> list[str]:
    """Return those of `names` that a subclass of `parent`, or an instance, has replaced.

    Without `names`, it looks at all of the parent's methods and properties but its constructor.
    An empty subclass overrides nothing.
    """
    cls = subject if isinstance(subject, type) else type(subject)
    on_instance = () if subject is cls else vars(subject)
    if not names:
        patched = [name for name in on_instance if callable(getattr(parent, name, None))]
        return [*_redefined(cls, parent), *patched]
    return [
        name
        for name in names
        if name in on_instance or getattr(cls, name, None) is not getattr(parent, name)
    ]


@functools.cache
def _redefined(cls: type, parent: type) -> tuple[str, ...]:
    return tuple(
        name
        for subclass in cls.__mro__
        if subclass not in parent.__mro__
        for name, value in vars(subclass).items()
        if name not in _HARMLESS and hasattr(value, "__get__") and hasattr(parent, name)
    )
