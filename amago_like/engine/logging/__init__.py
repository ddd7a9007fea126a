"""Metrics, the console and summary.json."""

__all__: list[str] = []
