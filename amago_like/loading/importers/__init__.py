"""Data from elsewhere, and tools for stored data."""

__all__: list[str] = []
