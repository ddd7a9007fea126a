"""The settings that a sweep varies, as the user writes them."""

import ast
import math
from typing import NamedTuple

from amago_like.errors import ConfigError

__all__: list[str] = []

_RANGES = ("uniform", "loguniform", "int")


class Axis(NamedTuple):
    """`choices` are gin's text. Without them, it is a range of this `kind`."""

    key: str
    choices: tuple[str, ...] = ()
    kind: str = ""
    bounds: tuple[float, ...] = ()


def parse_axis(flag: str, text: str) -> Axis:
    key, _, values = (part.strip() for part in text.partition("="))
    forms = "[x, y]" + (
        ", uniform(low, high), loguniform(low, high) or int(low, high)" * (flag == "--search")
    )
    refusal = ConfigError(f"{flag} {text!r} must be Class.setting = {forms}.")
    try:  # a minus stands in for gin's marks, so that the positions stay
        node = ast.parse(values.replace("@", "-").replace("%", "-"), mode="eval").body
        if isinstance(node, ast.List) and node.elts:
            choices = (ast.get_source_segment(values, one) or "" for one in node.elts)
            return Axis(key, tuple(dict.fromkeys(choices)))
        if flag != "--search" or not isinstance(node, ast.Call):
            raise refusal
        kind, (low, high) = ast.unparse(node.func), map(ast.literal_eval, node.args)
        floor = 0 if kind == "loguniform" else -math.inf
        whole = kind != "int" or type(low) is type(high) is int
        if kind not in _RANGES or not (floor < low < high < math.inf and whole):
            raise refusal
    except (SyntaxError, ValueError, TypeError):
        raise refusal from None
    return Axis(key, kind=kind, bounds=(low, high))
