"""One run: its options, role, folder, counters, and the phases of its epochs."""

__all__: list[str] = []
