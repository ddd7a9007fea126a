"""Wrappers around one env."""

__all__: list[str] = []
