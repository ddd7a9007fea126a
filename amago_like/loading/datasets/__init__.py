"""The datasets that an `Experiment` trains on."""
