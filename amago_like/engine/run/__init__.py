"""One run: its options, role, folder, counters and epoch loop."""

__all__: list[str] = []
