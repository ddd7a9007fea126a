"""Reads gin as people type and save it, and names the cause where it cannot be read."""

import math
import re
import unicodedata
from pathlib import Path

import charset_normalizer

from amago_like.errors import ConfigError

# What editors and shells write. Among more code pages, a few accents would be guessed wrongly.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_TEXT_OR_COMMENT = re.compile(
    r"""(
        \#[^\n]*
        | '{3} (?:\\.|[^\\])*? '{3} | "{3} (?:\\.|[^\\])*? "{3}
        | ' (?:\\.|[^\\'\n])* ' | " (?:\\.|[^\\"\n])* "
    )""",
    re.VERBOSE | re.DOTALL,
)
_CONSTANTS = {"true": "True", "false": "False", "none": "None", "null": "None"}
_CONSTANT = re.compile(rf"[=,:(\[]\s*({'|'.join(_CONSTANTS)})\s*(?:$|[,)\]}}])", re.IGNORECASE)
_GROUPED_VALUE = re.compile(r"=\s*(-?[1-9]\d{0,2}(?:[,. '’]\d{3})+)\s*$")
_DECIMAL_COMMA = re.compile(r"=\s*(-?\d+,\d+(?:[eE][-+]?\d+)?)\s*$")
_SPLIT_NUMBER = re.compile(r"(?<![\w.])\d+(?:,\d{3})*,0\d+(?:,\d{3})*")


def read_text(path: Path) -> str:
    """Return a config file's text, whichever common encoding and line endings it has."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    text = decode(content, str(path))
    return normalise(re.sub(r"\r\n?", "\n", text))


def decode(content: bytes, where: str) -> str:
    """Return the text in the first of `_ENCODINGS` that fits.

    The library's own ranking is made for prose: in a short config, it takes UTF-8's "µs" for "Âµs".
    """
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    match = min(matches, key=lambda one: _ENCODINGS.index(one.encoding), default=None)
    if match is None or "\0" in str(match):
        raise ConfigError(
            f"{where} is not text in UTF-8, Windows-1252, or UTF-16 with a byte order mark. "
            "Save it as UTF-8."
        )
    return str(match)


def normalise(text: str) -> str:
    """Replace the look-alikes that pasting brings. Text in quotes and comments stay as they are."""
    parts = _TEXT_OR_COMMENT.split(text)
    parts[::2] = ["".join(map(_plain_form, code)) for code in parts[::2]]
    return "".join(parts)


def _plain_form(character: str) -> str:
    if character == "\N{MINUS SIGN}":
        return "-"
    category = unicodedata.category(character)
    if category == "Zs":  # the no-break space, and every other width of space
        return " "
    return "" if category == "Cf" else character  # those of no width, such as a byte order mark


def _code_of(text: str) -> str:
    """Return the same lines without their comments, and with nothing between their quotes."""

    def blank(match: re.Match[str]) -> str:
        return "" if match[0].startswith("#") else "''" + "\n" * match[0].count("\n")

    return _TEXT_OR_COMMENT.sub(blank, text)


def place_in(text: str, where: str, line: object) -> str:
    """Name a line of a text for an error. A text of one line needs no number."""
    return f"{where}, line {line}" if "\n" in text else where


def refuse_split_numbers(text: str, where: str) -> None:
    """Refuse a number such as 10,000 in a list, where gin would silently read two numbers."""
    for index, line in enumerate(_code_of(text).split("\n")):
        if match := _SPLIT_NUMBER.search(line):
            place, typed = place_in(text, where, index + 1), text.split("\n")[index].strip()
            raise ConfigError(f"{place}: cannot read '{typed}': {_comma_advice(match[0])}")


def _comma_advice(number: str) -> str:
    forms = []
    if re.fullmatch(r"-?[1-9]\d{0,2}(\D\d{3})+", number):
        forms.append(re.sub(r"[^-\d]", "", number))
    is_round = bool(forms) and number.endswith("0")  # a fraction would not end in a zero
    if re.fullmatch(r"-?\d+,[^,.]+", number) and not is_round:
        forms.append(number.replace(",", "."))
    example = f" Write {' or '.join(forms)}." if forms else ""
    return f"{number} has a decimal comma or a separator of thousands, which gin lacks.{example}"


def cause_in(line: str) -> str | None:
    """Name the mistake in a line that gin could not parse, if it is a common one."""
    code = _code_of(line)
    if match := _GROUPED_VALUE.search(code) or _DECIMAL_COMMA.search(code):
        return _comma_advice(match[1])
    for match in _CONSTANT.finditer(code):
        spelling = _CONSTANTS[match[1].lower()]
        if match[1] != spelling:
            return f"gin writes {match[1]} as {spelling}."
    return None
