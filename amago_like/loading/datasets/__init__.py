"""The datasets that an `Experiment` trains on."""

__all__: list[str] = []
