"""What keeps AMAGO's scripts, released programs and stored files working."""

__all__: list[str] = []
