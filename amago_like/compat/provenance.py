"""A released name that the library no longer uses. See `nets.capabilities`."""

__all__ = ["is_ours"]


def is_ours(module: object) -> bool:
    """Whether the class is this library's or torch's, as opposed to a user's subclass."""
    return type(module).__module__.partition(".")[0] in ("amago_like", "torch")
