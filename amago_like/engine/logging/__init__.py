"""Writes a run's metrics, its console output and its summary.json."""
