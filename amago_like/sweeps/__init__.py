"""Trains many runs from one command, over a grid or by a search."""

__all__: list[str] = []
