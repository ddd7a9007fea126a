"""Formats names and numbers for tables and charts."""

import math
import textwrap

from amago_like.system.intervals import Interval


def printable(text: str) -> str:
    """Replace control characters, and bytes that were never UTF-8."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text)


def shortened(text: str, length: int) -> str:
    """Cut a long name in the middle, since the names of runs tend to differ at their ends."""
    half = (length - 1) // 2
    return printable(text if len(text) <= length else f"{text[:half]}…{text[-half:]}")


def wrapped(text: str, width: int) -> str:
    """Break a name into lines for a chart. Only one that would take over four lines is cut."""
    return textwrap.fill(shortened(text, 4 * width), width, break_on_hyphens=False)


def describe_interval(mean: float, interval: Interval) -> str:
    """Return "± 0.5", or "[0.2, 1]" for an interval whose middle is not the mean."""
    low, high = interval
    if math.isclose(mean - low, high - mean, rel_tol=1e-6):
        return f"± {figure(high - mean, digits=3)}"
    return f"[{figure(low)}, {figure(high)}]"


def figure(value: float, digits: int = 4) -> str:
    """Format a number with `digits` significant digits, or in full from a thousand up."""
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e15 else f"{value:.{digits}g}"


def compact(value: float) -> str:
    """Format the tick of an axis, as in 250k or 1.5M."""
    for size, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12:
            return f"{value / size:g}{unit}"
    return f"{value:g}"
