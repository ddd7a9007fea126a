"""Settings: gin registration, checks of types and ranges, and hand-over to other processes."""

from amago_like.compat.names import keep_released_modules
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

keep_released_modules(__name__)
