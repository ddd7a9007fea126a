"""One run: its options, role, folder, counters, and the phases of its epochs."""
