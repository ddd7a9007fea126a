"""Trains many runs from one command, over a grid or by a search."""
