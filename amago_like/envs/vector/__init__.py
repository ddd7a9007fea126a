"""Stepping and recording many envs at once."""

__all__: list[str] = []
