"""From batches to optimizer steps."""

__all__: list[str] = []
