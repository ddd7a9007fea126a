"""The measurements behind `amago-like bench`."""

__all__: list[str] = []
