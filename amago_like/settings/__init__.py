"""Settings: registration with gin, config files, checks of values, and the record of a run."""

from amago_like.settings import config_files as config_files
from amago_like.settings.checks import (
    Count,
    CountOrInf,
    Fraction,
    NonNegative,
    Positive,
    Rate,
    Share,
    Size,
    SizeOrInf,
)
from amago_like.settings.gin_state import configurable

__all__ = [
    "Count",
    "CountOrInf",
    "Fraction",
    "NonNegative",
    "Positive",
    "Rate",
    "Share",
    "Size",
    "SizeOrInf",
    "configurable",
]
