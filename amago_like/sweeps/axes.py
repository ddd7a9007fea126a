"""Parses the settings that a sweep varies."""

import ast
import math
from typing import NamedTuple

from amago_like.errors import ConfigError

_RANGES = ("uniform", "loguniform", "int")


class Axis(NamedTuple):
    """A setting that is varied, over `choices` in gin's syntax or over a range of some `kind`."""

    key: str
    choices: tuple[str, ...] = ()
    kind: str = ""
    bounds: tuple[float, ...] = ()


def parse_axis(flag: str, text: str) -> Axis:
    """Parse the argument of --grid or --search."""
    key, _, values = (part.strip() for part in text.partition("="))
    forms = "[x, y]"
    if flag == "--search":
        forms += ", uniform(low, high), loguniform(low, high) or int(low, high)"
    refusal = ConfigError(f"{flag} {text!r} must be Class.setting = {forms}.")
    try:
        # Python cannot parse gin's @ and %. A minus in their place keeps every position the same.
        node = ast.parse(values.replace("@", "-").replace("%", "-"), mode="eval").body
        if isinstance(node, ast.List) and node.elts:
            choices = (ast.get_source_segment(values, one) or "" for one in node.elts)
            return Axis(key, tuple(dict.fromkeys(choices)))
        if flag != "--search" or not isinstance(node, ast.Call):
            raise refusal
        kind = ast.unparse(node.func)
        low, high = map(ast.literal_eval, node.args)
        floor = 0 if kind == "loguniform" else -math.inf
        whole = kind != "int" or type(low) is type(high) is int
        if kind not in _RANGES or not (floor < low < high < math.inf and whole):
            raise refusal
    except (SyntaxError, ValueError, TypeError):
        raise refusal from None
    return Axis(key, kind=kind, bounds=(low, high))
