"""Resumes a run, and goes through its epochs. This calls `Experiment`'s hooks, from its layer."""
