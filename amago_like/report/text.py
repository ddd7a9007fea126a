"""Names and numbers as a report shows them."""

__all__: list[str] = []


def printable(text: str) -> str:
    """A name may hold control characters, or bytes that were never UTF-8."""
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text)


def shortened(text: str, length: int) -> str:
    """Cut in the middle, since the names of runs tend to differ at their ends."""
    half = (length - 1) // 2
    return printable(text if len(text) <= length else f"{text[:half]}…{text[-half:]}")


def figure(value: float, digits: int = 4) -> str:
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e15 else f"{value:.{digits}g}"


def compact(value: float) -> str:
    """For the ticks of an axis: 250k, 1.5M."""
    for size, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12:
            return f"{value / size:g}{unit}"
    return f"{value:g}"
