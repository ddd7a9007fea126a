"""The measurements behind `amago-like bench`."""
