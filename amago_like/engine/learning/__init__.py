"""From batches to optimizer steps."""
